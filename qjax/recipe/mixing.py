"""Mixed precision: spending a budget of bytes on the layers whose rounding costs most.

The errors of different layers are nearly independent, so their energies at the output add up, and
the choice is a knapsack problem.
"""

import glob
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qjax.errors import RecipeError
from qjax.recipe import Format, Recipe, Rule
from qjax.recipe.rules import TIED

# A converted model for XLA gives each code 2, 4 or 8 bits, so other widths would save nothing.
_XLA_BITS = (2, 4, 8)
_DEFAULT_BITS = {"integer": (2, 3, 4, 5, 6, 8), "xla": _XLA_BITS}
_PARTIAL_CHOICES = 4096


class Cost(NamedTuple):
    size: int  # In bytes.
    noise: float  # The squared error of the model's output.


class Trial(NamedTuple):
    """What one recipe does to a model."""

    whole: Cost
    layers: Mapping[str, Cost]  # By path, each layer with weights when no other is quantized.
    kinds: Mapping[str, str]  # Of everything that a rule can match, by name.
    input_bits: Mapping[str, int]  # In an integer model, what each op reads.


def path_of(layer: str) -> str:
    """Rules cannot tell the uses of one layer apart."""
    return layer.partition("#")[0]


def mix(
    base: Recipe,
    max_bytes: int,
    formats: Sequence[str] | None,
    attempt: Callable[[Recipe, bool], Trial],
) -> Recipe:
    """`base` with a format for each layer's weights. `attempt` measures a recipe, or by layer."""
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real) or not max_bytes > 0:
        raise ValueError(f"max_bytes must be a positive number; got {max_bytes!r}.")
    if formats is None:
        formats = [f"int{bits}" for bits in _DEFAULT_BITS[base.target]]
    if isinstance(formats, str) or not formats:
        raise ValueError(f"formats must list some, as in ['int4', 'int8']; got {formats!r}.")
    for format in formats if base.target == "xla" else ():
        if Format(format=format).width.bits not in _XLA_BITS:
            raise ValueError(f"XLA stores codes of 2, 4 or 8 bits, so {format} has no true size.")
    uniform = [_with_rules(base, [_with_weights(base, r, f) for r in base.rules]) for f in formats]
    trials = [attempt(recipe, True) for recipe in uniform]
    if not (paths := list(trials[0].layers)):
        raise RecipeError("The recipe quantizes no weights, so there is nothing to choose.")

    sizes, noise = np.array([[t.layers[path] for t in trials] for path in paths]).transpose(2, 0, 1)
    rest = trials[0].whole.size - sizes[:, 0].sum()
    if (least := int(rest + sizes.min(1).sum())) > max_bytes:
        raise ValueError(
            f"max_bytes is {max_bytes}, but with these formats the model takes at least {least}."
        )
    if not np.isfinite(noise).any(1).all():
        raise ValueError("The quantized model's output holds NaN or infinity. Check the weights.")
    picks = knapsack(sizes, noise, min(max_bytes - rest, sizes.max(1).sum()))
    mixed = _by_layer(base, {p: formats[i] for p, i in zip(paths, picks, strict=True)}, trials[0])

    # The sum is an estimate, so a uniform recipe that fits still gets its chance.
    entries = zip([*trials, attempt(mixed, False)], [*uniform, mixed], strict=True)
    fitting = [(trial.whole, recipe) for trial, recipe in entries if trial.whole.size <= max_bytes]
    if not fitting:
        raise ValueError(f"Layers share weights, and no choice was found within {max_bytes} bytes.")
    return min(fitting, key=lambda entry: entry[0].noise)[1]


def knapsack(sizes: np.ndarray, noise: np.ndarray, budget: float) -> list[int]:
    """For each row, a column, so that the sizes fit the budget with the least noise."""
    extra, spare = sizes - sizes.min(1, keepdims=True), budget - sizes.min(1).sum()
    spent, error, history = np.zeros(1), np.zeros(1), []
    for more, worse in zip(extra, np.minimum(noise, 1e200), strict=True):
        spent, error = np.add.outer(spent, more).ravel(), np.add.outer(error, worse).ravel()
        kept = np.lexsort((error, spent))
        kept = kept[spent[kept] <= spare]
        best_so_far = np.minimum.accumulate(error[kept])
        kept = kept[np.append(True, best_so_far[1:] < best_so_far[:-1])]
        if len(kept) > _PARTIAL_CHOICES:
            kept = kept[np.linspace(0, len(kept) - 1, _PARTIAL_CHOICES).round().astype(int)]
        spent, error = spent[kept], error[kept]
        history.append(kept)
    position, picks = len(spent) - 1, []
    for kept in reversed(history):
        position, column = divmod(int(kept[position]), sizes.shape[1])
        picks.append(column)
    return picks[::-1]


def _by_layer(base: Recipe, chosen: Mapping[str, str], trial: Trial) -> Recipe:
    """A rule for each chosen layer, and then those of `base` that still apply."""
    rules: dict[tuple[str, str], dict[str, Any]] = {}
    own = {(path_of(name), kind) for name, kind in trial.kinds.items() if path_of(name) in chosen}
    remaining = set()
    for name, kind in trial.kinds.items():
        path, rule = path_of(name), base.rule_for(name, kind)
        if kind == "embedding" and rule is None and base.target == "xla":
            continue  # It stays without a rule, in float or following a tied head.
        parts = path.split("/")
        # A rule also takes what lies under its path, which then needs a rule of its own.
        if not any(("/".join(parts[: i + 1]), kind) in own for i in range(len(parts))):
            remaining.add(id(rule))
            continue
        fields = _with_weights(base, rule or Rule(), chosen.get(path))
        bits = trial.input_bits.get(name)
        if bits and rule and rule.activations and rule.activations.width.bits != bits:
            fields["activations"] = {"format": f"int{bits}"}  # A first layer, which was spared.
        formats = {key: value for key, value in fields.items() if key not in ("match", "ops")}
        ops = [kind, TIED] if kind == "dense" and rule and rule.takes_tied else [kind]
        rules.setdefault((path, kind), {"match": glob.escape(path), "ops": ops, **formats})
    deepest_first = sorted(rules, key=lambda key: -key[0].count("/"))
    others = [_with_weights(base, rule, None) for rule in base.rules if id(rule) in remaining]
    return _with_rules(base, [rules[key] for key in deepest_first] + others)


def _with_weights(base: Recipe, rule: Rule, format: str | None) -> dict[str, Any]:
    fields = rule.model_dump(exclude_unset=True)
    if format and (rule.weights or base.target == "integer"):
        fields["weights"] = fields.get("weights", {}) | {"format": format}
        if base.target == "integer" and format == "int8":  # It has no use for the lowest code.
            fields["weights"].pop("narrow", None)
    return fields


def _with_rules(base: Recipe, rules: Sequence[Mapping[str, Any]]) -> Recipe:
    return Recipe(**base.model_dump(exclude_unset=True) | {"rules": rules})
