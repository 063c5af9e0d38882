"""From ranges to scales and zero points."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax.numerics import ranges
from qjax.numerics.checks import as_real
from qjax.numerics.exact import HUGE, TINY, Divide, ceil_power_of_two, divide, floor_power_of_two
from qjax.numerics.formats import FORMATS, MX_FORMATS
from qjax.numerics.grid import ends, snap
from qjax.numerics.groups import Groups
from qjax.numerics.spec import Spec

_E4M3 = FORMATS["e4m3"]
_SMALLEST_E4M3 = 2.0**-9
# The search tries these fractions of the min-max range: down to 1/16 coarsely, then finely.
_COARSE_FACTORS = 2.0 ** -(np.arange(17, dtype=np.float32) / 4)
_FINE_FACTORS = 2.0 ** -(np.arange(-5, 6, dtype=np.float32) / 24)


@jax.jit
def scale_and_zero_point(
    low: ArrayLike, high: ArrayLike, spec: Spec
) -> tuple[jax.Array, jax.Array]:
    """The float32 scales and int32 zero points that cover ranges, elementwise.

    Each range is first widened to hold 0, which then has an exact code. A range that is empty or
    all zero gets the scale 1.
    """
    low, high = _around_zero(low, high)
    tensor = tensor_scale_of(low, high, spec) if spec.has_tensor_scale else None
    return cover(low, high, tensor, spec, divide)


def cover(
    low: jax.Array, high: jax.Array, tensor: jax.Array | None, spec: Spec, divide: Divide
) -> tuple[jax.Array, jax.Array]:
    """`scale_and_zero_point` for finite ranges that hold 0, given NVFP4's `tensor` scale."""
    scale = _scale(low, high, spec, divide)
    if tensor is not None:
        relative = jnp.clip(divide(scale, tensor), _SMALLEST_E4M3, _E4M3.max)
        # The bound never binds. It keeps the product from fusing into a division by it.
        scale = jnp.maximum(_E4M3.round(relative, jnp.rint) * tensor, TINY)
    if spec.symmetric:
        return scale, jnp.zeros_like(scale, jnp.int32)
    lowest, highest = ends(spec, None)
    return scale, jnp.clip(lowest + jnp.rint(divide(-low, scale)), lowest, highest).astype(
        jnp.int32
    )


def tensor_scale_of(low: jax.Array, high: jax.Array, spec: Spec) -> jax.Array:
    """The factor that puts the largest block scale of an NVFP4 tensor on the top of E4M3."""
    largest = jnp.max(jnp.maximum(-low, high), initial=0)
    return jnp.maximum(divide(largest, _E4M3.max * spec.qmax), TINY / _SMALLEST_E4M3)


@functools.partial(jax.jit, static_argnames="keep_masks")
def find_range(x: jax.Array, spec: Spec, *, keep_masks: bool = False) -> ranges.Range:
    """The range of each group of `x` by `spec.range_method`, in the shape of its scales.

    NaN and infinities never count. Mask values such as -1e30 count only with `keep_masks`.
    """

    def find(x: jax.Array, axes: tuple[int, ...]) -> ranges.Range:
        where = jnp.isfinite(x) if keep_masks else ranges.usable(x)
        if spec.range_method == "percentile":
            return ranges.percentile(x, spec.percentile, axes, where=where)
        if spec.range_method == "absmax":
            return ranges.abs_max(x, axes, where=where)
        full = ranges.min_max(x, axes, where=where)
        if spec.range_method == "mse":
            return _least_squares(jnp.where(where, x, 0), full, spec, axes)
        return full

    # A search is slow to compile, and beside it a copy costs little.
    return Groups(spec, x.shape).reduce(find, lax.stop_gradient(as_real(x)), pad=spec.clips)


def own_range(x: jax.Array, spec: Spec) -> ranges.Range:
    """The range that `x` is quantized in when no scale is given. Every finite value counts."""
    if by_magnitude(spec):  # One reduction in place of two.
        spec = dataclasses.replace(spec, range_method="absmax")
    return find_range(x, spec, keep_masks=True)


def by_magnitude(spec: Spec) -> bool:
    """Whether a group's largest magnitude alone decides its scale."""
    balanced = spec.symmetric and spec.qmin == -spec.qmax
    return spec.range_method == "absmax" or (spec.range_method == "minmax" and balanced)


def _around_zero(low: ArrayLike, high: ArrayLike) -> ranges.Range:
    low, high = jnp.asarray(low, jnp.float32), jnp.asarray(high, jnp.float32)
    return jnp.clip(low, -HUGE, 0), jnp.clip(high, 0, HUGE)


def _scale(low: jax.Array, high: jax.Array, spec: Spec, divide: Divide) -> jax.Array:
    if spec.format in MX_FORMATS:
        # OCP Microscaling rounds down, so the largest values of a block may saturate.
        top_binade = 2.0 ** math.floor(math.log2(spec.qmax))
        scale = floor_power_of_two(jnp.maximum(-low, high)) / top_binade
    elif not spec.symmetric:
        # In halves, since high - low can overflow.
        scale = divide(high / 2 - low / 2, (spec.qmax - spec.qmin) / 2)
    elif spec.qmin == -spec.qmax:
        scale = divide(jnp.maximum(-low, high), float(spec.qmax))
    else:
        scale = divide(high, float(spec.qmax))
        scale = jnp.maximum(scale, divide(low, float(spec.qmin))) if spec.qmin else scale
    scale = jnp.maximum(scale, TINY)
    if spec.power_of_two:
        scale = jnp.minimum(ceil_power_of_two(scale), 2.0**127)
    return jnp.where((low == 0) & (high == 0), 1, scale)


def _least_squares(
    x: jax.Array, full: ranges.Range, spec: Spec, axes: tuple[int, ...]
) -> ranges.Range:
    """Shrink each range to where rounding plus clipping gives the least squared error."""
    x = x.astype(jnp.float32)
    unit = jnp.expand_dims(jnp.maximum(jnp.maximum(-full[0], full[1]), TINY), axes)

    def error(factors: ranges.Range) -> jax.Array:
        found = scale_and_zero_point(full[0] * factors[0], full[1] * factors[1], spec)
        scale, zero_point = (jnp.expand_dims(part.astype(jnp.float32), axes) for part in found)
        rounded = snap(x / scale, spec, None if spec.symmetric else zero_point) * scale
        return jnp.sum(jnp.square((rounded - x) / unit), axes)  # In units that cannot overflow.

    def search(start: ranges.Range, steps: np.ndarray, moves: tuple[int, int]) -> ranges.Range:
        def keep_better(best: tuple, step: jax.Array) -> tuple[tuple, None]:
            low, high = (
                jnp.minimum(f * step**move, 1) for f, move in zip(start, moves, strict=True)
            )
            trial = (error((low, high)), low, high)
            return jax.tree.map(functools.partial(jnp.where, trial[0] < best[0]), trial, best), None

        return lax.scan(keep_better, (jnp.full_like(start[0], np.inf), *start), jnp.asarray(steps))[
            0
        ][1:]

    factors = (jnp.ones_like(full[0]), jnp.ones_like(full[1]))
    factors = search(factors, _COARSE_FACTORS, (1, 1))
    if spec.symmetric:
        factors = search(factors, _FINE_FACTORS, (1, 1))
    else:  # Each end also moves alone, both ways, since the tails can differ.
        steps = np.concatenate([_COARSE_FACTORS, 1 / _COARSE_FACTORS[1:]])
        for moves in ((1, 0), (0, 1)):
            factors = search(search(factors, steps, moves), _FINE_FACTORS, moves)
    return full[0] * factors[0], full[1] * factors[1]
