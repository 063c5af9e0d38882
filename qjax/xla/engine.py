"""One call of a model under a recipe for XLA."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from qjax.recipe import Recipe
from qjax.tracing import nesting
from qjax.xla import products
from qjax.xla.observations import Observations
from qjax.xla.products import Rounding
from qjax.xla.rewriting import Results, Rewriter
from qjax.xla.sites import Site
from qjax.xla.survey import ACTIVATION, Origin, survey

# Takes a site, its operands as they came and as they were rounded, its result in float and as it
# came out, and the static scales of its roundings. Returns arrays that add up over repeats.
Probe = Callable[[Site, list[Any], list[Any], jax.Array, jax.Array, list[dict[str, Any]]], Any]


class XlaEngine:
    """Attributes:
    sites: every product of the program, in order.
    roundings: for each, how its operands are quantized. Empty if it stays float.
    range_shapes: of the static ranges, by layer. They end in an axis for (low, high).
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
        self._body = survey(closed, origins + [ACTIVATION] * len(inputs), leaf_paths)
        self._tree = jax.tree.structure(shapes)
        self.sites = list(self._body.all_sites())
        self.roundings = {site: _roundings(site, recipe) for site in self.sites}
        self.range_shapes: dict[str, tuple[int, ...]] = {}
        variants: dict[str, list[Any]] = {}
        for site in self.sites:
            shape = _range_shape(site, self.roundings[site])
            # Uses of one layer share their state only if it has the same form.
            forms = variants.setdefault(site.name, [])
            if (form := (site.kind, site.stack, shape)) not in forms:
                forms.append(form)
            site.name += f"#{forms.index(form) + 1}" if forms.index(form) else ""
            if shape:
                self.range_shapes[site.name] = site.stack + shape

    def run(
        self,
        state: Sequence[Any],
        inputs: Sequence[Any],
        known: Mapping[str, jax.Array] | None,
        *,
        complete: bool = True,
        gates: Mapping[str, jax.Array] | None = None,
        probe: Probe | None = None,
    ) -> tuple[Any, dict[str, jax.Array], dict[str, Any]]:
        """The function's result, the ranges that it saw, and what `probe` found.

        Args:
          known: the static ranges. Without them, everything runs in float.
          complete: whether none of them is empty. An empty one gives way to the data's own.
          gates: by layer, in the shape of its stack, whether it is quantized in this run.
        """

        def replace(site: Site, equation: core.JaxprEqn, xs: list[Any], given: Any) -> Results:
            roundings, observed = self.roundings[site], Observations({}, {})
            static = [r for r in roundings if r.features_per_range is not None]
            seen = [products.observe(r, xs[r.position]) for r in static]
            if seen:
                observed.maxima[site.name] = _flipped(jnp.stack(seen) if len(seen) > 1 else seen[0])
            if known is None or not roundings:
                return nesting.bind(equation, xs), observed
            stored, gate = given
            limits = dict(zip(static, stored if len(seen) > 1 else [stored], strict=False))
            for rounding, own in zip(() if complete else static, seen, strict=False):
                limit = limits[rounding]
                limits[rounding] = jnp.where(limit[..., :1] <= limit[..., 1:], limit, own)
            scales = [
                products.static_scales(r, xs[r.position], limits[r]) if r in limits else {}
                for r in roundings
            ]
            y, rounded = products.product(equation, xs, roundings, scales, gate)
            if probe:
                (in_float,) = nesting.bind(equation, xs)
                observed.sums[site.name] = probe(site, xs, rounded, in_float, y, scales)
            return [y], observed

        given = {
            site.name: ((known or {}).get(site.name), None if gates is None else gates[site.name])
            for site in self.sites
            if self.roundings[site]
        }
        results, observed = Rewriter(replace).run(self._body, given, *state, *inputs)
        seen = {name: _flipped(ends) for name, ends in observed.maxima.items()}
        return jax.tree.unflatten(self._tree, results), seen, observed.sums


def _roundings(site: Site, recipe: Recipe) -> list[Rounding]:
    if site.obstacle or not (rule := recipe.rule_for(site.name, site.kind)):
        return []
    by_feature = any(operand.leaves for operand in site.operands)
    return [
        products.rounding_for(format, operand, by_feature)
        for operand in site.operands
        if (format := rule.weights if operand.leaves else rule.activations)
    ]


def _range_shape(site: Site, roundings: Sequence[Rounding]) -> tuple[int, ...]:
    static = [r for r in roundings if r.features_per_range is not None]
    shapes = [r.range_shape(site.operands[r.position].shape) for r in static]
    return (len(shapes), *shapes[0]) if len(shapes) > 1 else next(iter(shapes), ())


def _flipped(ends: jax.Array) -> jax.Array:
    """Between (low, high) and (-low, high), whose union is a maximum."""
    return jnp.stack([-ends[..., 0], ends[..., 1]], -1)
