"""One call of a model under a recipe for XLA."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from qjax.numerics import QArray, quantize
from qjax.numerics.ranges import flipped, or_else
from qjax.recipe import Recipe, Rule
from qjax.recipe.rules import GradientFormat
from qjax.tracing import nesting
from qjax.xla import products
from qjax.xla.observations import Observations
from qjax.xla.rewriting import Results, Rewriter
from qjax.xla.roundings import (
    STATIC,
    Rounding,
    by_suffix,
    observed_at,
    range_shape,
    roundings_of,
    scales_at,
)
from qjax.xla.sites import Site
from qjax.xla.survey import ACTIVATION, Origin, survey

# Takes a site, its operands as they came and as they were rounded, its result in float and as it
# came out, and the static scales of its roundings. Returns arrays that add up over repeats.
Probe = Callable[[Site, list[Any], list[Any], jax.Array, jax.Array, list[dict[str, Any]]], Any]


class XlaEngine:
    """Attributes:
    sites: every product of the program, in order.
    rules: for each, the one that it follows, if any.
    roundings: for each, how its operands are quantized. Empty if it stays float.
    range_shapes: of the stored ranges, by name. They end in (low, high).
    range_kinds: for each of those, `STATIC`, `HISTORY` or `FITTED`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: Sequence[Any],
        inputs: Sequence[Any],
        leaf_paths: Sequence[str],
        weights: frozenset[int],
        recipe: Recipe,
    ) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(list(state), list(inputs))
        origins = [
            Origin(frozenset([leaf])) if leaf in weights else ACTIVATION
            for leaf in range(len(state))
        ]
        self.body = survey(closed, origins + [ACTIVATION] * len(inputs), leaf_paths)
        self.tree = jax.tree.structure(shapes)
        self.sites = list(self.body.all_sites())
        self.rules = _rules_for(self.sites, recipe)
        self.roundings: dict[Site, list[Rounding]] = {}
        self.gradients: dict[Site, GradientFormat | None] = {}
        self.range_shapes: dict[str, tuple[int, ...]] = {}
        self.range_kinds: dict[str, str] = {}
        variants: dict[str, list[Any]] = {}
        for site, rule in self.rules.items():
            self.roundings[site] = roundings_of(site, rule) if rule else []
            self.gradients[site] = rule.gradients if rule and site.kind != "embedding" else None
            stored = {
                k: range_shape(site, own) for k, own in by_suffix(self.roundings[site]).items()
            }
            # Uses of one layer share their state only if it has the same form.
            forms = variants.setdefault(site.name, [])
            if (form := (site.kind, site.stack, stored)) not in forms:
                forms.append(form)
            site.name += f"#{forms.index(form) + 1}" if forms.index(form) else ""
            self.range_shapes |= {site.name + k: site.stack + shape for k, shape in stored.items()}
            self.range_kinds |= {site.name + kind: kind for kind in stored}

    def ranges_of(self, site: Site, ranges: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Those of a site, by suffix. Indexed by its place in `site.stack`, they are `stored`."""
        names = {suffix: site.name + suffix for suffix in by_suffix(self.roundings[site])}
        return {suffix: ranges[name] for suffix, name in names.items() if name in ranges}

    def quantized(
        self, site: Site, position: int, x: jax.Array, stored: Mapping[str, jax.Array]
    ) -> QArray:
        """One operand, as eval mode quantizes it."""
        (rounding,) = (r for r in self.roundings[site] if r.position == position)
        return quantize(x, rounding.spec, **scales_at(self.roundings[site], rounding, x, stored))

    def at_site(
        self,
        site: Site,
        equation: core.JaxprEqn,
        xs: Sequence[Any],
        stored: Mapping[str, jax.Array],
        gate: jax.Array | None = None,
        seed: jax.Array | None = None,
    ) -> tuple[jax.Array, list[dict[str, jax.Array]]]:
        """One product, and the scales from stored ranges."""
        roundings, gradients = self.roundings[site], self.gradients[site]
        scales = [scales_at(roundings, r, xs[r.position], stored) for r in roundings]
        return products.product(equation, xs, roundings, scales, gate, gradients, seed), scales

    def run(
        self,
        state: Sequence[Any],
        inputs: Sequence[Any],
        known: Mapping[str, jax.Array] | None,
        *,
        complete: bool = True,
        gates: Mapping[str, jax.Array] | None = None,
        probe: Probe | None = None,
        seed: jax.Array | None = None,
    ) -> tuple[Any, dict[str, jax.Array], dict[str, Any]]:
        """The function's result, the ranges that it saw, and what `probe` found.

        Args:
          known: the stored ranges. Without them, everything runs in float.
          complete: whether no static range is empty. An empty one gives way to the data's own.
          gates: by layer, in the shape of its stack, whether it is quantized in this run.
          seed: a uint32 that varies the stochastic rounding of gradients.
        """

        def replace(site: Site, equation: core.JaxprEqn, xs: list[Any], given: Any) -> Results:
            seen = observed_at(self.roundings[site], xs)
            observed = Observations({site.name + k: flipped(x) for k, x in seen.items()}, {})
            if known is None or not self.roundings[site]:
                return nesting.bind(equation, xs), observed
            stored, gate = given
            if STATIC in stored and not complete:
                stored = stored | {STATIC: or_else(stored[STATIC], seen[STATIC])}
            y, scales = self.at_site(site, equation, xs, stored, gate, seed)
            if probe:
                (in_float,) = nesting.bind(equation, xs)
                rounded = products.round_operands(xs, self.roundings[site], scales, gate)
                observed.sums[site.name] = probe(site, xs, rounded, in_float, y, scales)
            return [y], observed

        given = {
            s.name: (self.ranges_of(s, known or {}), None if gates is None else gates[s.name])
            for s in self.sites
            if self.roundings[s]
        }
        results, observed = Rewriter(replace).run(self.body, given, *state, *inputs)
        seen = {name: flipped(ends) for name, ends in observed.maxima.items()}
        return jax.tree.unflatten(self.tree, results), seen, observed.sums


def _rules_for(sites: Sequence[Site], recipe: Recipe) -> dict[Site, Rule | None]:
    """A lookup that no rule matches may follow the dense layer that shares its table."""
    rules = {s: None if s.obstacle else recipe.rule_for(s.name, s.kind) for s in sites}
    heads = {s.leaves: r for s, r in rules.items() if s.kind == "dense" and r and r.takes_tied}
    lookups = (s for s in sites if s.kind == "embedding" and not (s.obstacle or rules[s]))
    return rules | {site: heads.get(site.leaves) for site in lookups}
