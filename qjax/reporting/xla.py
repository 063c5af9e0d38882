"""What a recipe for XLA does to each product of a model."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax.numerics import Spec, quantize
from qjax.recipe import Format, Recipe
from qjax.reporting.records import Findings, FloatOp, Layer, Tensor
from qjax.reporting.sizes import Parameters, scale_bits, stored_bits
from qjax.reporting.statistics import Gates, LayerSums, energies, only_if, tensor_sums
from qjax.wrapping.engines import Ranges
from qjax.xla.engine import XlaEngine
from qjax.xla.roundings import FITTED, STATIC, Rounding, by_suffix
from qjax.xla.sites import Site


class GatedXla:
    def __init__(
        self, engine: XlaEngine, recipe: Recipe, parameters: Parameters, complete: bool
    ) -> None:
        self._engine, self._complete = engine, complete
        uses: dict[str, list[Site]] = collections.defaultdict(list)
        for site in engine.sites:
            if engine.roundings[site]:
                uses[site.name].append(site)
        self.stacks = {name: sites[0].stack for name, sites in uses.items()}
        storage = _Storage(engine, parameters)
        layers = tuple(
            Layer(
                name,
                sites[0].kind,
                tuple(_tensor(sites[0], r) for r in engine.roundings[sites[0]]),
                *storage.claim(sites),
                gradients=_gradients(engine.gradients[sites[0]]),
            )
            for name, sites in uses.items()
        )
        float_ops = dict.fromkeys(
            FloatOp(site.name, site.kind, _reason(site, recipe))
            for site in engine.sites
            if not engine.roundings[site]
        )
        after = sum(layer.bytes_after for layer in layers) + storage.left_in_float()
        self.findings = Findings(layers, tuple(float_ops), parameters.total, after)

    def run(
        self, state: Sequence[Any], inputs: Sequence[Any], ranges: Ranges, gates: Gates, probe: Any
    ) -> tuple[Any, dict[str, LayerSums]]:
        def look(site: Site, xs: list, rounded: list, in_float: Any, y: Any, scales: list) -> Any:
            tensors = {
                _role(site, r): (jnp.asarray(xs[r.position]), rounded[r.position], r.spec, given)
                for r, given in zip(self._engine.roundings[site], scales, strict=True)
            }
            return _sums_if(probe, in_float, y, tensors)

        (output, _), _, sums = self._engine.run(
            state, inputs, ranges, complete=self._complete, gates=gates, probe=look
        )
        return output, sums


class _Storage:
    """A weight is stored once for each form in which products take it, float being one."""

    def __init__(self, engine: XlaEngine, parameters: Parameters) -> None:
        self._engine, self._parameters = engine, parameters
        self._forms: set[tuple[int, str, int]] = set()
        fitted = {s.leaves for s, own in engine.roundings.items() if FITTED in by_suffix(own)}
        self._in_float = {
            leaf
            for site in engine.sites
            # A fitted table is on its grid, so a lookup can read the codes.
            if not (site.kind == "embedding" and site.leaves in fitted)
            for operand in site.operands
            if all(r.position != operand.position for r in engine.roundings[site])
            for leaf in operand.leaves
        }
        self._coded: set[int] = set()

    def claim(self, sites: Sequence[Site]) -> tuple[int, int]:
        """The bytes before and after of the uses of one layer, less those of earlier layers."""
        after, leaves = 0, {leaf for site in sites for leaf in site.leaves}
        for site in sites:
            for rounding in self._engine.roundings[site]:
                operand = site.operands[rounding.position]
                after += sum(self._codes(x, rounding.spec, operand.shape) for x in operand.leaves)
                if rounding.suffix == STATIC and site is sites[0]:
                    count = math.prod(site.stack + rounding.range_shape(operand.shape)[:-1])
                    after += math.ceil(scale_bits(rounding.spec, count) / 8)
        kept = leaves & self._in_float - self._coded
        self._coded |= leaves
        after += sum(self._parameters.bytes[leaf] for leaf in kept)
        return self._parameters.claim(leaves), after

    def left_in_float(self) -> int:
        """The bytes of the parameters that no quantized layer uses."""
        return self._parameters.claim(self._parameters.bytes)

    def _codes(self, leaf: int, spec: Spec, shape: tuple[int, ...]) -> int:
        # The operand may be a part of the leaf, such as one layer of a stack.
        bits = stored_bits(spec, shape) * self._parameters.sizes[leaf] // max(math.prod(shape), 1)
        is_new = (form := (leaf, spec.format, bits)) not in self._forms
        self._forms.add(form)
        return math.ceil(bits / 8) if is_new else 0


def _sums(in_float: jax.Array, y: jax.Array, tensors: dict[str, Any]) -> LayerSums:
    sums = {}
    for role, (x, rounded, spec, given) in tensors.items():
        q = quantize(x, spec, **given)
        sums[role] = tensor_sums(x, rounded, spec, q.scale, q.zero_point)
    return LayerSums(energies(in_float, y), sums)


# Jitted so that equal layers are traced once.
_sums_if = jax.jit(lambda probe, *operands: only_if(probe, _sums, *operands))


def _role(site: Site, rounding: Rounding) -> str:
    if site.leaves:
        return "weights" if site.operands[rounding.position].leaves else "input"
    return ("input", "second input")[rounding.position]


def _tensor(site: Site, rounding: Rounding) -> Tensor:
    spec, features = rounding.spec, rounding.features_per_range
    block: Any = spec.block_size or (features if features and features > 1 else None)
    granularity = "block" if block else "tensor" if spec.axis is None else "channel"
    return Tensor(_role(site, rounding), spec.format, granularity, block, rounding.suffix == STATIC)


def _gradients(format: Format | None) -> Tensor | None:
    if format is None:
        return None
    block: Any = format.spec(-1, format.block_size).block_size
    return Tensor("gradients", format.format, format.by, block)


def _reason(site: Site, recipe: Recipe) -> str:
    if site.obstacle:
        return site.obstacle
    if (rule := recipe.rule_for(site.name, site.kind)) is None:
        return "no rule of the recipe matches it"
    which = f"rules[{recipe.rules.index(rule)}] (match: {rule.match!r})"
    if rule.weights:
        return f"it has no weights, and {which} quantizes only weights"
    if rule.activations:
        return f"it only looks up weights, and {which} quantizes only activations"
    return f"{which} leaves it in float"
