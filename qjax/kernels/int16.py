"""Exact sums of products of int16 codes. They pass int32, so they are taken a byte at a time."""

import jax
import jax.numpy as jnp

from qjax.kernels import int8
from qjax.kernels.sharding import gathered

MAX_TERMS = 2**14  # Of a product of two activations.


def batched_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """int8 [A, B, M, K] by [A, B, K, N], in int32."""
    a, b = gathered(a, 2), gathered(b, 2)
    if jax.typeof(a).sharding.spec[:2] != jax.typeof(b).sharding.spec[:2]:
        a, b = gathered(a), gathered(b)
    return jax.vmap(jax.vmap(int8.matmul))(a, b)


def joined(highs: jax.Array, lows: jax.Array, offset: jax.Array) -> jax.Array:
    """`256 * highs + lows + offset`, saturated near the ends of int32."""
    highs += (lows >> 8) + (offset >> 8)
    return (jnp.clip(highs, 2 - 2**23, 2**23 - 3) << 8) + (lows & 255) + (offset & 255)


def shifted_product(acc: jax.Array, short: jax.Array, shift: jax.Array) -> jax.Array:
    """`(acc * short + 2^(shift - 1)) >> shift`, for int32 by int16 and a shift from 17 to 48."""
    high = (acc >> 16) * short + (((acc & 0xFFFF) * short) >> 16)
    return ((high >> (shift - 17)) + 1) >> 1


def shifted_matmul(a: jax.Array, b: jax.Array, shift: jax.Array) -> jax.Array:
    """`(a @ b + 2^(shift - 1)) >> shift` for a shift in 1..32. It is exact within int16."""
    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    # The bytes stand for the codes less 128, and this many 128s make up for that.
    missing = a.sum(3, jnp.int32, keepdims=True) + b.sum(2, jnp.int32, keepdims=True)
    missing -= 128 * a.shape[3]
    low = batched_matmul(a_low, b_low) + ((missing & 1) << 7)
    middle = batched_matmul(a_high, b_low) + batched_matmul(a_low, b_high) + (low >> 8)
    carried = (middle & 255) + ((missing >> 1) & 255)
    high = batched_matmul(a_high, b_high) + (middle >> 8) + (missing >> 9) + (carried >> 8)
    rest = ((carried & 255) << 8) | (low & 255)

    # The sum is high * 2^16 + rest. Bits below the one that rounds can go first.
    early = shift - 1 - jnp.minimum(shift - 1, 14)
    dropped = jnp.minimum(early, 16)
    limit = 1 << (14 + dropped)
    total = (jnp.clip(high, ~limit, limit) << (16 - dropped)) + (rest >> dropped)
    return ((total >> (shift - 1 - dropped)) + 1) >> 1


def split(codes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two int8 with `codes = 256 * high + low + 128`."""
    return (codes >> 8).astype(jnp.int8), ((codes & 255) - 128).astype(jnp.int8)
