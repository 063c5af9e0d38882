"""Float32 steps that give the same bits eagerly, under `jit` and on every backend."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

# XLA's CPU backend flushes anything smaller to zero, so no scale may be smaller.
TINY = float(np.finfo(np.float32).tiny)
HUGE = float(np.finfo(np.float32).max)
EXPONENT_MASK = 0x7F800000
MANTISSA_BITS = 23

Divide = Callable[[ArrayLike, ArrayLike], jax.Array]


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def floor_power_of_two(x: jax.Array) -> jax.Array:
    """The largest power of two that is at most |x|."""
    return from_bits(to_bits(x) & EXPONENT_MASK)


def ceil_power_of_two(x: jax.Array) -> jax.Array:
    """The smallest power of two that is at least x, for x > 0."""
    return from_bits((to_bits(x) + (2**MANTISSA_BITS - 1)) & EXPONENT_MASK)


def invert_power_of_two(x: jax.Array) -> jax.Array:
    """`1 / x` for a power of two from 2^-126 to 2^126."""
    return from_bits((254 << MANTISSA_BITS) - to_bits(x))


def divide_by_power_of_two(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`divide`, for a `y` that `invert_power_of_two` takes."""
    return jnp.asarray(x, jnp.float32) * invert_power_of_two(jnp.asarray(y, jnp.float32))


def round_away(x: jax.Array) -> jax.Array:
    """Round to nearest, ties away from zero."""
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


@jax.jit
def divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """The float32 quotient `x / y` as IEEE 754 defines it.

    A bare `/` is not that: XLA multiplies by the reciprocal of a constant or broadcast divisor,
    merges chained divisions, and divides approximately on a GPU. Each moves values across ties.
    """
    x, y = jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32)
    return lax.platform_dependent(x, y, cpu=_opaque_divide, default=refined_divide)


def _opaque_divide(x: jax.Array, y: jax.Array) -> jax.Array:
    # The selects change no result. They hide both operands from XLA's rewrite patterns.
    return jnp.where(jnp.isnan(y), y, x) / jnp.where(jnp.isnan(x), x, y)


def settled(x: jax.Array) -> jax.Array:
    """`x`, computed once. XLA's CPU backend would repeat its cheap steps for every element that it
    is broadcast to, through a barrier too, but does not repeat a division."""
    return lax.platform_dependent(
        x, cpu=lambda x: x / jnp.where(jnp.isnan(x), x, 1), default=lambda x: x
    )


def refined_divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`divide` off the CPU: a Newton step, with Dekker's exact product for the remainder."""
    x, y = jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32)
    inverse = 1 / y
    product = x * inverse
    # The bound makes the product round: fused into the sums below, it would have two values.
    estimate = lax.min(product, np.float32(HUGE))
    (q_high, q_low), (y_high, y_low) = _split(estimate), _split(y)
    excess = q_high * y_high - x + q_high * y_low + q_low * y_high + q_low * y_low
    refined = estimate - excess * inverse  # In this order, -0 keeps its sign.
    return lax.select(refined > -np.inf, refined, product)  # An overflow leaves NaN or -inf.


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two parts of 12 significant bits each, so that float32 holds any product of parts."""
    high = from_bits(to_bits(x) & -(2**12))
    return high, x - high


@jax.custom_jvp
def straight_through(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Exactly `value`, with the derivatives of `surrogate`."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[1]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def map_gradient(function: Callable[..., jax.Array], x: jax.Array, *settings: Any) -> jax.Array:
    """`x` itself. On the way back, its gradient becomes `function(gradient, *settings)`."""
    return x


map_gradient.defvjp(
    lambda function, x, *settings: (x, settings),
    lambda function, settings, gradient: (function(gradient, *settings), *[None] * len(settings)),
)
