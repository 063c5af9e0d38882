"""One call of a model whose quantized weights are packed, or are about to be."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from qjax.errors import NotCalibratedError
from qjax.kernels.weights.matrix import Matrix
from qjax.numerics.exact import straight_through
from qjax.recipe import Recipe
from qjax.serving import moves, products
from qjax.serving.uses import PICK, find_uses
from qjax.serving.views import Scanned, View, whole
from qjax.serving.weight import Form, PackedWeight, form_of, is_packed
from qjax.tracing import nesting
from qjax.xla.dots import codes_to_keep
from qjax.xla.engine import XlaEngine
from qjax.xla.observations import Observations
from qjax.xla.products import round_operand
from qjax.xla.rewriting import Results, Rewriter
from qjax.xla.roundings import FITTED, scales_at
from qjax.xla.sites import Site

Ranges = Mapping[str, jax.Array]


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
        arrays = self._arguments[: len(state)]
        self.xla = XlaEngine(function, arrays, inputs, leaf_paths, weights, recipe)
        for site in self.xla.sites:
            if site.leaves and site.leaves <= added:
                self.xla.roundings[site] = []
        shapes = {leaf: np.shape(arrays[leaf]) for leaf in weights if np.size(arrays[leaf])}
        self.uses, self._results = find_uses(self.xla.body, shapes)

    def results(self) -> Any:
        """The function's result, with its leaf for each array that is one, and -1 for others."""

        def leaf(view: View | None) -> int:
            shape = np.shape(self._arguments[view.leaf]) if view else ()
            return view.leaf if view and view == View(view.leaf, whole(shape)) else -1

        return jax.tree.unflatten(self.xla.tree, map(leaf, self._results))

    def form_at(self, site: Site) -> Form | None:
        """How the site quantizes its weight, if that can be done beforehand."""
        use = self.uses.by_site.get(site)
        own = next(
            (r for r in self.xla.roundings[site] if use and r.position == use.position), None
        )
        if not (use and own):
            return None
        if use.view.gathered and (own.spec.axis is None or own.spec.has_tensor_scale or own.suffix):
            return None  # The scales would depend on what is gathered.
        rule: Any = self.xla.rules[site]
        length = site.operands[use.position].shape[use.roles.summed[-1]]
        # A lookup and a head that share a table do not share fitted ranges.
        marks = use.view.casts + (site.kind,) * (own.suffix == FITTED)
        return form_of(use.axes, rule.weights, length, marks, rule.activations)

    def run(self, ranges: Ranges) -> Any:
        picks: dict[Any, Any] = {}

        def replace(site: Site, equation: core.JaxprEqn, xs: list[Any], given: Any) -> Results:
            nothing = Observations({}, {})
            if site.kind == PICK:
                picks[site] = moves.picked_indices(equation, xs)
                return nesting.bind(equation, xs), nothing
            (stored, layer), m = given, self._matrix_at(site)
            for rounding in self.xla.roundings[site]:
                needed = rounding.suffix is not None and not (m and rounding.suffix == FITTED)
                if needed and rounding.suffix not in stored:
                    raise NotCalibratedError(f"range for {site.name!r}")
            if m:
                picks.update({Scanned(depth): index for depth, index in enumerate(layer)})
                indices = [picks.get(p.index, p.index) for p in self.uses.by_site[site].view.picks]
                return [self._from_codes(site, equation, m, indices, xs, stored)], nothing
            if self.xla.roundings[site]:
                return [self.xla.at_site(site, equation, xs, stored)[0]], nothing
            return nesting.bind(equation, xs), nothing

        given: dict[str, Any] = {}
        for site in self.xla.sites:
            stored, _ = given.setdefault(site.name, ({}, list(np.indices(site.stack, np.int32))))
            stored |= self.xla.ranges_of(site, ranges)
        results, _ = Rewriter(replace).run(self.xla.body, given, *self._arguments)
        return jax.tree.unflatten(self.xla.tree, results)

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
        if weight.values is None and not fitting:
            warnings.warn(
                f"{site.name!r} sums over other axes of {weight.path!r} than it was packed for, so "
                "each call dequantizes it whole and may round it again. Convert the model itself, "
                "with an example of this call.",
                stacklevel=2,
            )
        return next(iter(fitting.values()), None) if weight.values is None else None

    def _from_codes(
        self, site: Site, equation: core.JaxprEqn, m: Matrix, indices: list, xs: list, stored: Any
    ) -> jax.Array:
        use, roundings, rounded = self.uses.by_site[site], self.xla.roundings[site], list(xs)
        own = next((r for r in roundings if r.position != use.position), None)
        if own is None:
            return products.compute(equation, use, m, indices, xs)
        x = xs[own.position]
        given = scales_at(roundings, own, x, stored)
        rounded[own.position] = round_operand(x, own.spec, given)
        y = products.compute(equation, use, m, indices, rounded)
        if not products.suits_codes(equation, use, m, own.spec):
            return y
        rounded[own.position] = codes_to_keep(x, own.spec, given)
        return straight_through(products.compute(equation, use, m, indices, rounded), y)


def _in_float(x: Any) -> Any:
    if not isinstance(x, PackedWeight):
        return x
    return x.dequantize() if x.values is None else x.values
