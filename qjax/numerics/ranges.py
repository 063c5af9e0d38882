"""Ranges of data: (low, high) pairs of float32 arrays. The empty range is (+inf, -inf)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax.numerics.checks import as_real
from qjax.numerics.order import cpu_min_max, sorted_neighbours

Range = tuple[jax.Array, jax.Array]
Axes = int | tuple[int, ...] | None

EMPTY = (np.inf, -np.inf)
# Attention masks are written as -1e30, -3e38 or the dtype's minimum. This leaves room for -1e30
# rounded to bfloat16.
MASK_MAGNITUDE = 9e29
# On a CPU a plain reduction first copies the masked array. Up to these sizes it is faster anyway:
# along rows, and down columns.
_SMALL, _FITS_CACHE = 2**14, 2**21


def usable(x: jax.Array) -> jax.Array:
    """Where `x` holds data: not NaN, not infinite, and not a mask value."""
    limit = float(jnp.finfo(x.dtype).max) if x.dtype == jnp.float16 else MASK_MAGNITUDE
    return jnp.abs(x.astype(jnp.float32)) < limit


@functools.partial(jax.jit, static_argnames="axis")
def min_max(x: ArrayLike, axis: Axes = None, *, where: jax.Array | None = None) -> Range:
    """The range of `x` along `axis`, which is reduced as in `jnp.min`. It has no gradient.

    Only the elements in `where` count; by default the `usable` ones.
    """
    x, where, axes = _prepare(x, where, axis)

    def plain() -> Range:
        low = jnp.min(x, axes, initial=np.inf, where=where)
        return low, jnp.max(x, axes, initial=-np.inf, where=where)

    return lax.platform_dependent(cpu=lambda: cpu_min_max(x, where, axes), default=plain)


@functools.partial(jax.jit, static_argnames="axis")
def abs_max(x: ArrayLike, axis: Axes = None, *, where: jax.Array | None = None) -> Range:
    """The smallest range around zero, (-a, a), that holds `min_max`."""
    x, where, axes = _prepare(x, where, axis)

    def plain(x: jax.Array) -> jax.Array:
        return jnp.max(jnp.abs(x), axes, initial=-np.inf, where=where)

    def on_cpu(x: jax.Array) -> jax.Array:
        if isinstance(x.size, int) and x.size <= (_SMALL if x.ndim - 1 in axes else _FITS_CACHE):
            return plain(jnp.where(jnp.isnan(x), np.inf, x))  # The CPU's maximum may drop a NaN.
        low, high = cpu_min_max(x, where, axes)
        return jnp.maximum(-low, high)

    largest = lax.platform_dependent(x, cpu=on_cpu, default=plain)
    return -largest, largest


@functools.partial(jax.jit, static_argnames=("percent", "axis"))
def percentile(
    x: ArrayLike, percent: float, axis: Axes = None, *, where: jax.Array | None = None
) -> Range:
    """The range from percentile `100 - percent` to `percent`, interpolated as NumPy does."""
    if not 50 < percent <= 100:
        raise ValueError(f"percent must be above 50 and at most 100; got {percent}.")
    x, where, axes = _prepare(x, where, axis)
    count = jnp.sum(where, axes, dtype=jnp.int32)
    position = (count - 1).astype(jnp.float32) * (1 - percent / 100)
    rank = position.astype(jnp.int32)

    def from_below(values: jax.Array) -> jax.Array:
        first, second = sorted_neighbours(values, where, rank, axes)
        share = position - rank.astype(jnp.float32)
        return jnp.where(share > 0, first * (1 - share) + second * share, first)

    return jnp.where(count > 0, from_below(x), np.inf), jnp.where(
        count > 0, -from_below(-x), -np.inf
    )


@jax.jit
def moving_average(current: Range, batch: Range, momentum: ArrayLike = 0.99) -> Range:
    """`current` moved towards `batch` by `1 - momentum`, elementwise.

    An empty `current` becomes `batch`, and an empty `batch` changes nothing.
    """
    started, seen = current[0] <= current[1], batch[0] <= batch[1]
    low, high = (
        jnp.where(seen, jnp.where(started, old + (1 - momentum) * (new - old), new), old)
        for old, new in zip(current, batch, strict=True)
    )
    return low, high


def is_set(stored: Any) -> Any:
    """Of ranges whose last axis is (low, high), in NumPy or JAX: which are not empty."""
    return stored[..., 0] <= stored[..., 1]


def or_else(stored: jax.Array, other: jax.Array) -> jax.Array:
    """Of such ranges: `stored`, and `other` where that is empty."""
    return jnp.where(is_set(stored)[..., None], stored, other)


def flipped(stored: jax.Array) -> jax.Array:
    """Between (low, high) and (-low, high), in which form a union is a maximum."""
    return stored * np.array([-1, 1], np.float32).reshape(*[1] * (stored.ndim - 1), 2)


def _prepare(
    x: ArrayLike, where: jax.Array | None, axis: Axes
) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    x = lax.stop_gradient(as_real(x))
    axes = range(x.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    return x.astype(jnp.float32), usable(x) if where is None else where, tuple(sorted(axes))
