"""Sums of outer products. They are symmetric, so only the upper part is computed."""

import itertools

import jax
import jax.numpy as jnp

_STRIP = 384


def added(total: jax.Array | None, rows: jax.Array, others: jax.Array) -> jax.Array:
    """`total + rows.mT @ others`, on and above the diagonal."""
    size = rows.shape[-1]
    if total is None:
        total = jnp.zeros((*rows.shape[:-2], size, size), jnp.float32)
    count = min(-(-size // _STRIP), 6)
    for start, end in itertools.pairwise(size * step // count for step in range(count + 1)):
        strip = rows[..., start:end].mT @ others[..., start:]
        total = total.at[..., start:end, start:].set(total[..., start:end, start:] + strip)
    return total


def whole(upper: jax.Array) -> jax.Array:
    return jnp.triu(upper) + jnp.triu(upper, 1).mT
