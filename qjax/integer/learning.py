"""The arithmetic of learned step sizes: where they start, and their gradients.

Esser et al., "Learned Step Size Quantization" (2020). A learned range is a calibrated one times
2^stretch, so no update can turn it over, and weight decay pulls it towards the calibrated one.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.kernels.sharding import is_local
from qjax.numerics import ranges
from qjax.numerics.exact import MANTISSA_BITS, TINY, from_bits
from qjax.tracing.constants import fence

# Octaves for each unit of a parameter. Adam then moves a step about as fast as it does a weight.
_OCTAVES = 4
_MAX_STRETCH = 16
_FAR_OFF = 3
# The ranges that are tried, as shares of the extremes.
_SHARES = 2.0 ** -(np.arange(40, dtype=np.float32) / 8)
_SEARCH_SAMPLE, _FOLLOWING_SAMPLE = 2**16, 2**12


def stretch_of(parameter: jax.Array) -> jax.Array:
    return parameter.astype(jnp.float32) * _OCTAVES


def stretched(x: jax.Array, stretch: jax.Array) -> jax.Array:
    """`x * 2^stretch`, linear between octaves: unlike `exp2`, that has the same bits anywhere."""
    stretch = jnp.clip(lax.stop_gradient(stretch), -_MAX_STRETCH, _MAX_STRETCH)
    offset = jnp.rint(stretch * 2.0**MANTISSA_BITS).astype(jnp.int32)
    return fence(x * from_bits((127 << MANTISSA_BITS) + offset))


@functools.partial(jax.jit, static_argnums=1)
def activation_range(y: jax.Array, bits: int) -> jax.Array:
    """The (low, high) with the least squared error."""
    some, extremes = sample(y, _SEARCH_SAMPLE), jnp.stack(ranges.min_max(y))
    ends = jnp.stack([jnp.minimum(extremes[0], 0), jnp.maximum(extremes[1], 0)])
    best = _least_squares(some, ends, bits)
    return jnp.where(extremes[0] <= extremes[1], best, extremes)


@functools.partial(jax.jit, static_argnums=2)
def weight_range(columns: jax.Array, largest: jax.Array, ends: tuple[int, int]) -> jax.Array:
    """For each column, the (low, high) within `largest` that has the least squared error.

    `ends` are the lowest and the top code. The top code stands for `high`.
    """
    unit = columns * jnp.where(largest > TINY, ends[1] / largest, 0)[None]

    def error(share: jax.Array) -> jax.Array:
        rounded = jnp.clip(jnp.rint(unit / share), *ends) * share
        return jnp.square(rounded - unit).sum(0)

    shares = jnp.asarray(_SHARES)
    limit = largest * shares[jnp.argmin(lax.map(error, shares), 0)]
    return jnp.stack([-limit, limit], -1)


@jax.jit
def range_to_follow(y: jax.Array, stored: jax.Array, stretch: jax.Array) -> jax.Array:
    """`stored`, unless the data is far from it, as when a new model's batch norms start to work."""
    some = sample(y, _FOLLOWING_SAMPLE)
    sides = jnp.maximum(-some, 0), jnp.maximum(some, 0)
    # Twice the mean of a side, weighted by size, is near the best end for bell and Laplace shapes.
    wanted = jnp.stack([2 * jnp.sum(s * s) / jnp.maximum(jnp.sum(s), 1e-30) for s in sides])
    extremes = jnp.abs(jnp.stack(ranges.min_max(y)))
    current = jnp.abs(stretched(stored, stretch))
    far_off = (current * _FAR_OFF < wanted) | (current > extremes * _FAR_OFF)
    return jnp.where(far_off, stretched(wanted * jnp.array([-1.0, 1.0]), -stretch), stored)


def weight_limit(largest: jax.Array, stored: jax.Array, stretch: jax.Array) -> jax.Array:
    """By channel, the weight that the top code stands for. Weights may have started as zeros."""
    return jnp.clip(
        stretched(jnp.where(stored > 0, stored, largest), stretch), largest / 16, largest
    )


def activation_surrogate(
    y: jax.Array,
    rounded: jax.Array,
    low: jax.Array,
    high: jax.Array,
    scale: jax.Array,
    stretch: jax.Array,
) -> jax.Array:
    """What has the derivatives of `rounded`. `y` saturates outside `low` and `high`."""
    lower, upper = stretch
    share = (high - scale / 2) / (high - low - scale)
    inside = y + lax.stop_gradient(rounded - y) * (upper * share + lower * (1 - share))
    return jnp.where(y > high, rounded * upper, jnp.where(y >= low, inside, rounded * lower))


def weight_surrogate(
    weights: jax.Array, codes: jax.Array, rate: jax.Array, ends: tuple[int, int], stretch: jax.Array
) -> jax.Array:
    """What has the derivatives of `codes / rate`. `rate` and `stretch` are by channel."""
    rate, stretch = (lax.expand_dims(x, range(weights.ndim - 1)) for x in (rate, stretch))
    rounded = codes.astype(jnp.float32) * jnp.where(jnp.abs(rate) > 1e-30, 1 / rate, 0)
    inside = weights + lax.stop_gradient(rounded - weights) * stretch
    is_inside = jnp.abs(weights * rate - sum(ends) / 2) <= (ends[1] - ends[0] + 1) / 2
    return jnp.where(is_inside, inside, rounded * stretch)


def sample(y: jax.Array, count: int) -> jax.Array:
    """About `count` values from all along each axis. Those that hold no data become zeros."""
    if y.size > count and is_local(jax.typeof(y)):
        stride = next(n for n in itertools.count(y.size // count) if math.gcd(n, y.size) == 1)
        y = y.ravel()[::stride]
    return jnp.where(ranges.usable(y), lax.stop_gradient(y), 0)


def _least_squares(y: jax.Array, ends: jax.Array, bits: int) -> jax.Array:
    """Shrinks both ends together, and then each alone, since the tails can differ."""
    unit, steps = jnp.maximum(jnp.abs(ends).max(), TINY), 2**bits - 1
    y, ends, shares = y / unit, ends / unit, jnp.asarray(_SHARES)

    def error(candidate: jax.Array) -> jax.Array:
        scale = jnp.maximum((candidate[1] - candidate[0]) / steps, TINY)
        lowest = jnp.rint(candidate[0] / scale)
        return jnp.square(jnp.clip(jnp.rint(y / scale), lowest, lowest + steps) * scale - y).sum()

    def improve(best: jax.Array, moves: jax.Array) -> tuple[jax.Array, None]:
        candidates = jnp.where(moves[None], shares[:, None] * ends[None], best[None])
        return candidates[jnp.argmin(lax.map(error, candidates))], None

    return lax.scan(improve, ends, jnp.array([[1, 1], [1, 0], [0, 1]], bool))[0] * unit
