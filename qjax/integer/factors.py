"""Portable factors for layers with few bits, whose sums are hardly longer than their outputs.

The factors 1/2, 1/6 and 1/10 lie far apart, and so do whole numbers. But runtimes round only once
from 1/2 up, so there any fraction with an odd divisor is portable too: it makes no ties.
"""

import jax
import jax.numpy as jnp

from qjax.integer import portable
from qjax.numerics.exact import divide
from qjax.tracing.constants import fence

ODD_DIVISOR = 63


def choose(
    wanted: jax.Array, bound: jax.Array, max_factor: int, may_clip: bool
) -> tuple[jax.Array, jax.Array]:
    """A factor, as (numerator, divisor), whose inverse is near `wanted` and at most `bound`.

    The inverse passes `wanted` only if the largest weights `may_clip`.
    """
    limit = jnp.minimum(wanted, bound)
    divisor = portable.FOR_WEIGHTS.at_most(limit)
    if may_clip:
        finer = portable.FOR_WEIGHTS.after(divisor)
        nearer = fence(limit * limit) > (divisor * finer).astype(jnp.float32)
        divisor = jnp.where(nearer & (finer.astype(jnp.float32) <= bound), finer, divisor)
    if max_factor < 1:
        return jnp.ones_like(divisor), divisor
    numerator = jnp.clip(jnp.ceil(divide(ODD_DIVISOR, limit)), 1, max_factor * ODD_DIVISOR)
    return (
        jnp.where(limit < 2, numerator.astype(jnp.int32), 1),
        jnp.where(limit < 2, ODD_DIVISOR, divisor),
    )


def bias_code(bias: jax.Array, numerator: jax.Array, rectified: bool) -> jax.Array:
    """Positive ties round up, so before a ReLU a bias that is rounded down changes no result."""
    return jnp.where(rectified & (numerator == 1), jnp.floor(bias), jnp.rint(bias))
