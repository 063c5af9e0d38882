"""The arithmetic of learned step sizes: where they start, and their gradients.

Esser et al., "Learned Step Size Quantization" (2020). A learned range is a calibrated one times
2^stretch, so no update can turn it over, and weight decay pulls it towards the calibrated one.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from qjax.numerics import Spec, ranges
from qjax.numerics.exact import MANTISSA_BITS, from_bits
from qjax.numerics.scales import find_range
from qjax.tracing.constants import fence

# Octaves for each unit of a parameter. Adam then moves a step about as fast as it does a weight.
_OCTAVES = 8
_MAX_STRETCH = 16
_FAR_OFF = 3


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
    return jnp.stack(find_range(y, Spec(f"int{bits}", symmetric=False, range_method="mse")))


@functools.partial(jax.jit, static_argnums=1)
def weight_range(weights: jax.Array, top_code: int) -> jax.Array:
    """The (low, high) with the least squared error, for each index of the last axis."""
    spec = Spec(f"int{top_code.bit_length() + 1}", axis=-1, range_method="mse")
    low, high = find_range(weights, spec)
    limit = jnp.maximum(-low, high).ravel()
    return jnp.stack([-limit, limit], -1)


@jax.jit
def range_to_follow(y: jax.Array, stored: jax.Array, stretch: jax.Array) -> jax.Array:
    """`stored`, unless the data is far from it, as when a new model's batch norms start to work."""
    y = jnp.where(ranges.usable(y), lax.stop_gradient(y), 0)
    sides = jnp.maximum(-y, 0), jnp.maximum(y, 0)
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
    weights: jax.Array, codes: jax.Array, rate: jax.Array, top_code: int, stretch: jax.Array
) -> jax.Array:
    """What has the derivatives of `codes / rate`. `rate` and `stretch` are by channel."""
    rate, stretch = (lax.expand_dims(x, range(weights.ndim - 1)) for x in (rate, stretch))
    rounded = codes.astype(jnp.float32) * jnp.where(jnp.abs(rate) > 1e-30, 1 / rate, 0)
    inside = weights + lax.stop_gradient(rounded - weights) * stretch
    return jnp.where(jnp.abs(weights * rate) <= top_code + 0.5, inside, rounded * stretch)
