"""Order statistics of floats, computed on integer keys that sort as the floats do."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.numerics.exact import EXPONENT_MASK, from_bits, to_bits

Pair = tuple[jax.Array, jax.Array]

_INFINITIES = np.int32(EXPONENT_MASK), np.int32(~EXPONENT_MASK)  # The keys of +inf and -inf.
_ROWS_AT_ONCE = 16
_LARGE = 2**16


def cpu_min_max(x: jax.Array, where: jax.Array, axes: tuple[int, ...]) -> Pair:
    """The masked minimum and maximum of float32, in the form that XLA's CPU backend runs fastest.

    It vectorizes one reduction of two integer operands, and fuses it with its input. The same
    over floats, or as two reductions, takes 3 to 15 times as long.
    """
    keys = _flip(to_bits(x))
    pair = jnp.where(where, keys, _INFINITIES[0]), jnp.where(where, keys, _INFINITIES[1])
    is_large = isinstance(x.size, int) and x.size >= _LARGE  # An exported size may be symbolic.
    if x.ndim - 1 not in axes and is_large and not any(jax.typeof(x).sharding.spec):
        for axis in axes:
            pair = _shorten_columns(pair, axis)
    low, high = _extremes(pair, axes)
    return from_bits(_flip(low)), from_bits(_flip(high))


def sorted_neighbours(
    x: jax.Array, where: jax.Array, rank: jax.Array, axes: tuple[int, ...]
) -> Pair:
    """The values at `rank` and `rank + 1` in sorted order, among those in `where`.

    Found bit by bit, in 32 counting passes: that needs no sort, and no gather across devices.
    """
    keys = jnp.where(where, _flip(to_bits(x)), _INFINITIES[0])

    def count_below(limits: Pair) -> Pair:
        below = [(keys < jnp.expand_dims(limit, axes)).astype(jnp.int32) for limit in limits]
        zero = np.int32(0)
        return lax.reduce(tuple(below), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)

    def settle_bit(i: jax.Array, found: Pair) -> Pair:
        bit = jnp.int32(1) << (31 - i).astype(jnp.int32)  # The top bit wraps -2^31 round to 0.
        trial = found[0] + bit, found[1] + bit
        first, second = count_below(trial)
        return jnp.where(first <= rank, trial[0], found[0]), jnp.where(
            second <= rank + 1, trial[1], found[1]
        )

    start = jnp.full_like(rank, -(2**31))
    first, second = lax.fori_loop(0, 32, settle_bit, (start, start))
    return from_bits(_flip(first)), from_bits(_flip(second))


def _flip(bits: jax.Array) -> jax.Array:
    """Float bits to keys, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _extremes(pair: Pair, axes: tuple[int, ...]) -> Pair:
    return lax.reduce(
        pair, _INFINITIES, lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), axes
    )


def _shorten_columns(pair: Pair, axis: int) -> Pair:
    """A long column costs a cache miss per element; short ones are reduced many at a time."""
    while (length := pair[0].shape[axis]) >= 4 * _ROWS_AT_ONCE:
        before, after = pair[0].shape[:axis], pair[0].shape[axis + 1 :]
        whole = length - length % _ROWS_AT_ONCE
        low, high = (
            lax.slice_in_dim(keys, 0, whole, axis=axis).reshape(*before, -1, _ROWS_AT_ONCE, *after)
            for keys in pair
        )
        low, high = _extremes((low, high), (axis + 1,))
        if whole < length:  # Padding instead would keep the reduction from vectorizing.
            low, high = (
                lax.concatenate([short, lax.slice_in_dim(keys, whole, length, axis=axis)], axis)
                for short, keys in zip((low, high), pair, strict=True)
            )
        pair = low, high
    return pair
