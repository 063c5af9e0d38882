"""Ranges of data: (low, high) pairs of float32 arrays. The empty range is (+inf, -inf)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax.numerics.exact import EXPONENT_MASK, from_bits, to_bits

Range = tuple[jax.Array, jax.Array]
Axes = int | tuple[int, ...] | None

EMPTY = (np.inf, -np.inf)
# Attention masks are written as -1e30, -3e38 or the dtype's minimum. This leaves room for -1e30
# rounded to bfloat16.
MASK_MAGNITUDE = 9e29

_EMPTY_KEYS = np.int32(EXPONENT_MASK), np.int32(~EXPONENT_MASK)
_ROWS_AT_ONCE = 16
_LARGE = 2**16


def usable(x: jax.Array) -> jax.Array:
    """Where `x` holds data: not NaN, not infinite, and not a mask value."""
    limit = min(MASK_MAGNITUDE, float(jnp.finfo(x.dtype).max))
    return jnp.abs(x.astype(jnp.float32)) < limit


@functools.partial(jax.jit, static_argnames="axis")
def min_max(x: ArrayLike, axis: Axes = None, *, where: jax.Array | None = None) -> Range:
    """The range of `x` along `axis`, which is reduced as in `jnp.min`. It has no gradient.

    Only the elements in `where` count; by default the `usable` ones.
    """
    x = lax.stop_gradient(jnp.asarray(x))
    where = usable(x) if where is None else where
    # On the CPU one reduction of two integer operands is vectorized and fused with its input.
    # The same over floats, or as two reductions, takes 4 to 15 times as long.
    keys = _ordered(to_bits(x.astype(jnp.float32)))
    pair = jnp.where(where, keys, _EMPTY_KEYS[0]), jnp.where(where, keys, _EMPTY_KEYS[1])
    axes = _axes(axis, x.ndim)
    direct, staged = (functools.partial(fn, axes=axes) for fn in (_extremes, _extremes_by_rows))
    by_rows = x.ndim - 1 not in axes and x.size >= _LARGE and not any(jax.typeof(x).sharding.spec)
    low, high = (
        lax.platform_dependent(pair, cpu=staged, default=direct) if by_rows else direct(pair)
    )
    return from_bits(_ordered(low)), from_bits(_ordered(high))


def abs_max(x: ArrayLike, axis: Axes = None, *, where: jax.Array | None = None) -> Range:
    """The smallest range around zero, (-a, a), that holds `min_max`."""
    low, high = min_max(x, axis, where=where)
    largest = jnp.maximum(-low, high)
    return -largest, largest


@functools.partial(jax.jit, static_argnames=("percent", "axis"))
def percentile(
    x: ArrayLike, percent: float, axis: Axes = None, *, where: jax.Array | None = None
) -> Range:
    """The range from percentile `100 - percent` to `percent`, interpolated as NumPy does."""
    if not 50 < percent <= 100:
        raise ValueError(f"percent must be above 50 and at most 100; got {percent}.")
    x = lax.stop_gradient(jnp.asarray(x))
    where = usable(x) if where is None else where
    axes = _axes(axis, x.ndim)
    x = x.astype(jnp.float32)
    count = jnp.sum(where, axes, dtype=jnp.int32)
    position = (count - 1).astype(jnp.float32) * (1 - percent / 100)
    rank = position.astype(jnp.int32)

    def from_below(values: jax.Array) -> jax.Array:
        keys = jnp.where(where, _ordered(to_bits(values)), EXPONENT_MASK)
        first, second = (from_bits(_ordered(key)) for key in _neighbours(keys, rank, axes))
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


def _ordered(bits: jax.Array) -> jax.Array:
    """Float bits to integers that sort as the floats do, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _extremes(pair: Range, axes: tuple[int, ...]) -> Range:
    return lax.reduce(
        pair, _EMPTY_KEYS, lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), axes
    )


def _extremes_by_rows(pair: Range, axes: tuple[int, ...]) -> Range:
    """The CPU walks a long column with a cache miss per element, but vectorizes across short ones."""
    for axis in axes:
        while (length := pair[0].shape[axis]) >= 4 * _ROWS_AT_ONCE:
            before, after = pair[0].shape[:axis], pair[0].shape[axis + 1 :]
            widths = [(0, -length % _ROWS_AT_ONCE * (i == axis), 0) for i in range(pair[0].ndim)]
            low, high = (
                lax.pad(keys, empty, widths).reshape(*before, -1, _ROWS_AT_ONCE, *after)
                for keys, empty in zip(pair, _EMPTY_KEYS, strict=True)
            )
            pair = _extremes((low, high), (axis + 1,))
    return _extremes(pair, axes)


def _neighbours(keys: jax.Array, rank: jax.Array, axes: tuple[int, ...]) -> Range:
    """The keys at `rank` and `rank + 1` in sorted order.

    Found bit by bit, in 32 counting passes: that needs no sort, copy or gather across devices.
    """

    def count_below(limits: Range) -> Range:
        below = [(keys < jnp.expand_dims(limit, axes)).astype(jnp.int32) for limit in limits]
        zero = np.int32(0)
        return lax.reduce(tuple(below), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)

    def settle_bit(i: jax.Array, found: Range) -> Range:
        bit = jnp.int32(1) << (31 - i).astype(
            jnp.int32
        )  # Adding the top bit wraps from -2^31 to 0.
        first, second = count_below((found[0] + bit, found[1] + bit))
        return found[0] + jnp.where(first <= rank, bit, 0), found[1] + jnp.where(
            second <= rank + 1, bit, 0
        )

    start = jnp.full_like(rank, -(2**31))
    return lax.fori_loop(0, 32, settle_bit, (start, start))


def _axes(axis: Axes, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    return tuple(sorted(np.lib.array_utils.normalize_axis_tuple(axis, rank)))
