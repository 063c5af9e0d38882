"""One call of a model whose quantized weights are packed, or are about to be."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from qjax.errors import NotCalibratedError
from qjax.kernels.weights.matrix import Matrix
from qjax.numerics import QArray, fake_quant, quantize
from qjax.recipe import Recipe
from qjax.serving import moves, products
from qjax.serving.uses import PICK, find_uses
from qjax.serving.views import Scanned, View, whole
from qjax.serving.weight import Form, PackedWeight, form_of, is_packed
from qjax.tracing import nesting
from qjax.xla import products as xp
from qjax.xla.engine import XlaEngine
from qjax.xla.observations import Observations
from qjax.xla.rewriting import Results, Rewriter
from qjax.xla.sites import Site

Ranges = Mapping[str, jax.Array]


class _Xla(XlaEngine):
    body = property(lambda self: self._body)
    tree = property(lambda self: self._tree)

    def scales(self, site, r, x, ranges):
        static = [r for r in self.roundings[site] if r.features_per_range is not None]
        if r not in static:
            return {}
        return xp.static_scales(r, x, ranges[static.index(r)] if len(static) > 1 else ranges)

    def quantized(self, site, position, x, ranges):
        r = next(r for r in self.roundings[site] if r.position == position)
        return quantize(x, r.spec, **self.scales(site, r, x, ranges))

    def at_site(self, site, equation, xs, ranges):
        rs = self.roundings[site]
        scales = [self.scales(site, r, xs[r.position], ranges) for r in rs]
        return xp.product(equation, xs, rs, scales, None)[0]


class ServingEngine:
    """The model is traced with each packed weight dequantized. Its products then take the codes
    instead, which leaves the float weight dead code, unless something else needs it.

    Args:
      state: it may hold a `PackedWeight` in place of an array.
      added: the leaves that the model got after it was converted. Their layers stay float.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: Sequence[Any],
        inputs: Sequence[Any],
        leaf_paths: Sequence[str],
        weights: frozenset[int],
        recipe: Recipe,
        added: frozenset[int] = frozenset(),
    ) -> None:
        self._packed = {leaf: x for leaf, x in enumerate(state) if is_packed(x)}
        self._arguments = [*map(_in_float, state), *inputs]
        self._recipe, arrays = recipe, self._arguments[: len(state)]
        self.xla = _Xla(function, arrays, inputs, leaf_paths, weights, recipe)
        for site in self.xla.sites:
            if (leaves := _leaves(site)) and leaves <= added:
                self.xla.roundings[site] = []
        shapes = {leaf: np.shape(arrays[leaf]) for leaf in weights if np.size(arrays[leaf])}
        self.uses, self._results = find_uses(self.xla.body, shapes)

    def results(self) -> Any:
        """The function's result, with its leaf for each array that is one, and -1 for others."""

        def leaf(view: View | None) -> int:
            shape = np.shape(self._arguments[view.leaf]) if view else ()
            return view.leaf if view and view == View(view.leaf, whole(shape)) else -1

        return self.xla.tree.unflatten(map(leaf, self._results))

    def form_at(self, site: Site) -> Form | None:
        """How the site quantizes its weight, if that can be done beforehand."""
        use, roundings = self.uses.by_site.get(site), self.xla.roundings[site]
        spec = next((r.spec for r in roundings if use and r.position == use.position), None)
        if not (use and spec) or (
            use.view.gathered and (spec.axis is None or spec.format == "nvfp4")
        ):
            return None  # With one scale for all that it gathers, the codes depend on the inputs.
        rule: Any = self._recipe.rule_for(site.name, site.kind)
        length = site.operands[use.position].shape[use.roles.summed[-1]]
        return form_of(use.axes, rule.weights, length, use.view.casts, rule.activations)

    def quantized(
        self, site: Site, position: int, x: jax.Array, ranges: Ranges, layer: tuple[int, ...]
    ) -> QArray:
        """An operand as the wrapped model quantizes it, at one place in the site's scans."""
        own = ranges[site.name][layer] if site.name in ranges else None
        return self.xla.quantized(site, position, x, own)

    def run(self, ranges: Ranges) -> Any:
        picks: dict[Site, Any] = {}

        def replace(site: Site, equation: core.JaxprEqn, xs: list[Any], given: Any) -> Results:
            if site.kind == PICK:
                picks[site] = moves.picked_indices(equation, xs)
            elif (m := self._matrix_at(site)) is not None:
                use, (own, layer) = self.uses.by_site[site], given
                picks.update({Scanned(depth): i for depth, i in enumerate(layer)})  # type: ignore[misc]
                indices = [picks.get(pick.index, pick.index) for pick in use.view.picks]
                return [self._from_codes(site, equation, m, indices, xs, own)], Observations({}, {})
            elif self.xla.roundings[site]:
                return [self.xla.at_site(site, equation, xs, given[0])], Observations({}, {})
            return nesting.bind(equation, xs), Observations({}, {})

        for site in self.xla.sites:
            if self.xla.roundings[site] and site.name in self.xla.range_shapes.keys() - ranges:
                raise NotCalibratedError(f"range for {site.name!r}")
        given = {
            s.name: (ranges.get(s.name), list(np.indices(s.stack, np.int32)))
            for s in self.xla.sites
        }
        results, _ = Rewriter(replace).run(self.xla.body, given, *self._arguments)
        return self.xla.tree.unflatten(results)

    def _matrix_at(self, site: Site) -> Matrix | None:
        use = self.uses.by_site.get(site)
        if not (use and use.view.leaf in self._packed):
            return None
        weight, wanted = self._packed[use.view.leaf], self.form_at(site)
        fitting = {
            form.rounding: m
            for form, m in zip(weight.forms, weight.matrices, strict=True)
            if form.axes == use.axes
        }
        if wanted and wanted.rounding in fitting:
            return fitting[wanted.rounding]
        return next(iter(fitting.values()), None) if weight.values is None else None

    def _from_codes(
        self, site: Site, equation: core.JaxprEqn, m: Matrix, indices: list, xs: list, ranges: Any
    ) -> jax.Array:
        use, xs = self.uses.by_site[site], list(xs)
        for rounding in self.xla.roundings[site]:
            if (position := rounding.position) != use.position:
                q = self.xla.quantized(site, position, lax.stop_gradient(xs[position]), ranges)
                xs[position] = _rounded(xs[position], q, rounding.features_per_range is not None)
        return products.compute(equation, use, m, indices, xs)


def _rounded(x: jax.Array, q: QArray, static: bool) -> jax.Array:
    if not static:
        return fake_quant(x, q.spec)
    return fake_quant(
        x, q.spec, scale=q.scale, zero_point=None if q.spec.symmetric else q.zero_point
    )


def _in_float(x: Any) -> Any:
    if not isinstance(x, PackedWeight):
        return x
    return x.dequantize() if x.values is None else x.values


def _leaves(site: Site) -> frozenset[int]:
    return frozenset().union(*(operand.leaves for operand in site.operands))
