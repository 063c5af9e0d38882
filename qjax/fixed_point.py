"""Multiplying int32 accumulators by a real factor in integer arithmetic, as runtimes do.

The factor is `multiplier / 2**shift`, as in TOSA. LiteRT's exponent is `31 - shift`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax.numerics.checks import check_choice

__all__ = ["multiplier_and_shift", "requantize"]

ROUNDINGS = ("double", "double_up", "single")
MIN_SHIFT, MAX_SHIFT = 2, 62


def multiplier_and_shift(factor: np.typing.ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The int32 multipliers in [2^30, 2^31) and shifts for real factors, in float64 on the host.

    A factor under 2^-32 takes every int32 to 0, and gets the multiplier 0.
    """
    factor = np.asarray(factor, np.float64)
    fraction, exponent = np.frexp(factor)
    multiplier = np.floor(fraction * 2**31 + 0.5)
    carried = multiplier == 2**31
    multiplier, shift = np.where(carried, 2**30, multiplier), 31 - exponent - carried
    valid = np.isfinite(factor) & (factor >= 0) & (shift >= MIN_SHIFT)
    if not valid.all():
        raise ValueError(
            f"A factor must be at least 0 and below 2**29; got {factor[~valid].flat[0]}."
        )
    vanishes = shift > MAX_SHIFT
    return (
        np.where(vanishes, 0, multiplier).astype(np.int32),
        np.where(vanishes, 31, shift).astype(np.int32),
    )


def requantize(
    acc: ArrayLike, multiplier: ArrayLike, shift: ArrayLike, rounding: str = "double"
) -> jax.Array:
    """`acc * multiplier / 2**shift` as int32, with no int64. The arguments broadcast.

    Args:
      acc: integers. A result that does not fit int32 saturates.
      multiplier: in 0..2^31-1.
      shift: in 2..62.
      rounding: "single" rounds once, ties up (TOSA SINGLE_ROUND). For shifts above 31 the others
        round first to 31 bits, ties up, and then again: ties away from zero for "double" (LiteRT's
        reference kernels, tflite-micro, TOSA DOUBLE_ROUND), ties up for "double_up" (LiteRT's
        optimized kernels).
    """
    check_choice("rounding", rounding, ROUNDINGS)
    return _requantize(
        _as_int32("acc", acc, -(2**31), 2**31 - 1),
        _as_int32("multiplier", multiplier, 0, 2**31 - 1),
        _as_int32("shift", shift, MIN_SHIFT, MAX_SHIFT),
        rounding,
    )


def _as_int32(what: str, values: ArrayLike, low: int, high: int) -> jax.Array | np.ndarray:
    """Values on the host are checked against the limits; a JAX array may be traced."""
    values = values if isinstance(values, jax.Array) else np.asarray(values)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"{what} must hold integers; got {values.dtype}.")
    if isinstance(values, np.ndarray) and (bad := values[(values < low) | (values > high)]).size:
        raise ValueError(f"{what} must be in {low}..{high}; got {bad[0]}.")
    return values if values.dtype == np.int32 else values.astype(np.int32)


@functools.partial(jax.jit, static_argnames="rounding")
def _requantize(
    acc: jax.Array, multiplier: jax.Array, shift: jax.Array, rounding: str
) -> jax.Array:
    acc, multiplier = jnp.broadcast_arrays(acc, multiplier)
    high, low = _high_word(acc, multiplier), acc * multiplier  # The words of the 64-bit product.

    # A shift of 32 or more leaves only the high word. Rounding twice is the same as rounding
    # once after moving the product by 2^30, which can carry into that word or borrow from it.
    top_bits = lax.shift_right_logical(low, np.int32(30))
    if rounding != "single":
        top_bits += jnp.where(acc < 0, -1, 1) if rounding == "double" else 1
    right = jnp.maximum(shift - 32, 0)
    half = jnp.where(right > 0, (1 << right) >> 1, 0)
    narrow = (high + half + ((top_bits + jnp.where(right > 0, 0, 2)) >> 2)) >> right

    # A smaller shift takes bits from both words, and every rounding is the single one.
    within = jnp.minimum(shift, 31)
    low, within_each = jnp.broadcast_arrays(low, within)
    floor = (high << (32 - within)) | lax.shift_right_logical(low, within_each)
    wide = floor + jnp.where(floor == 2**31 - 1, 0, (low >> (within - 1)) & 1)
    fits = (high >> (within - 1)) == (high >> 31)
    return jnp.where(shift > 31, narrow, jnp.where(fits, wide, (high >> 31) ^ (2**31 - 1)))


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """`(a * b) >> 32` for b >= 0, from 16-bit halves. `lax.mulhi` fails to shard in JAX 0.10."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + lax.shift_right_logical(a_low * b_low, np.int32(16))
    return a_high * b_high + (middle >> 16) + (((middle & 0xFFFF) + a_low * b_high) >> 16)
