"""Replacing the parameters that a model quantizes by their codes."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.kernels.weights import layouts
from qjax.kernels.weights.matrix import Matrix
from qjax.serving import placement, views
from qjax.serving.engine import ServingEngine
from qjax.serving.uses import Use
from qjax.serving.weight import Form, PackedWeight
from qjax.xla.roundings import FITTED
from qjax.xla.sites import Site

Ranges = Mapping[str, jax.Array]


def pack_state(
    engines: Sequence[ServingEngine],
    state: Sequence[Any],
    paths: Sequence[str],
    ranges: Ranges,
    adapters: Collection[int] = (),
) -> tuple[dict[int, PackedWeight], Ranges]:
    """By leaf, what the calls that `engines` describe quantize; and the ranges that are still
    needed. `adapters` stay trainable."""
    spent, needed = set(), set()
    found: dict[int, dict[Form, tuple[ServingEngine, Site]]] = {}
    in_float: set[int] = set()
    unrounded: dict[int, set[tuple[views.Walk, ...]]] = {}  # The axes of uses that have no format.
    changing = set().union(*(engine.uses.changing for engine in engines))
    for engine in engines:
        in_float |= engine.uses.others.keys()
        for site in engine.xla.sites:
            use, form = engine.uses.by_site.get(site), engine.form_at(site)
            if use and form and use.view.leaf not in (*changing, *adapters):
                found.setdefault(use.view.leaf, {}).setdefault(form, (engine, site))
                spent.add(site.name + FITTED)
                continue
            needed.add(site.name + FITTED)
            if use:
                unrounded.setdefault(use.view.leaf, set()).add(use.axes)
                in_float |= {use.view.leaf} if engine.xla.roundings[site] else set()
            _warn_if_quantized(engine, site, adapters)

    def packed(leaf: int, forms: dict[Form, tuple[ServingEngine, Site]]) -> PackedWeight:
        x, sharding = state[leaf], placement.sharding_of(state[leaf])
        if not jnp.isfinite(x).all():
            raise ValueError(f"{paths[leaf]!r} holds NaN or infinite values, which have no codes.")
        matrices = []
        for form, (engine, site) in forms.items():
            arrays = jax.tree.map(placement.left_to_xla, (x, engine.xla.ranges_of(site, ranges)))
            with placement.automatic(sharding):
                m = _matrices(engine, site, *arrays)
            matrices.append(placement.placed(m, form, x.shape, sharding))
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
        weight = PackedWeight(tuple(matrices), None, tuple(forms), paths[leaf], x.shape, dtype)
        if leaf in in_float or (leaf in unrounded and not _stands_for(weight, x, unrounded[leaf])):
            return dataclasses.replace(weight, values=jnp.array(x))
        return weight

    kept = {name: x for name, x in ranges.items() if name in needed or name not in spent}
    return {leaf: packed(leaf, forms) for leaf, forms in found.items()}, kept


def _stands_for(weight: PackedWeight, x: jax.Array, uses: set[tuple[views.Walk, ...]]) -> bool:
    """Whether these uses can read the codes in place of `x`, as a lookup can after GPTQ."""
    return uses == {weight.forms[0].axes} and bool(jnp.array_equal(weight.dequantize(), x))


def _matrices(engine: ServingEngine, site: Site, parameter: jax.Array, stored: Ranges) -> Matrix:
    """Layer by layer, each from the very operand that the wrapped model quantizes."""
    use = engine.uses.by_site[site]
    picks = use.view.picks
    operands = views.arranged(parameter, (*(pick.walk for pick in picks), *use.view.axes))
    stack = operands.shape[: len(picks)]

    def matrix(index: tuple[int, ...]) -> Matrix:
        x = operands[index]
        for dtype in (*use.view.casts, site.operands[use.position].dtype):
            x = x.astype(dtype)
        layer = _layer(site, use, index)
        q = engine.xla.quantized(site, use.position, x, {k: r[layer] for k, r in stored.items()})
        return layouts.compact(q, use.own_batch, use.roles.summed)

    layers = [matrix(index) for index in np.ndindex(stack)]
    if not stack:
        return layers[0]
    return jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*stack, *xs[0].shape), *layers)


def _layer(site: Site, use: Use, index: tuple[int, ...]) -> tuple[int, ...]:
    """The place in the site's scans at which the picks have these values."""
    scans = {pick.index: i for pick, i in zip(use.view.picks, index, strict=True)}
    return tuple(scans.get(views.Scanned(depth), 0) for depth in range(len(site.stack)))


def _warn_if_quantized(engine: ServingEngine, site: Site, adapters: Collection[int]) -> None:
    for rounding in engine.xla.roundings[site]:
        leaves = site.operands[rounding.position].leaves
        if leaves and leaves.isdisjoint(adapters):
            through = min(filter(None, map(engine.uses.others.get, leaves)), default=None)
            reason = f"passes through `{through}`" if through else "is no fixed parameter"
            warnings.warn(
                f"The weight of {site.name!r} {reason}, so it stays float in memory and is "
                "quantized in each call.",
                stacklevel=6,
            )
