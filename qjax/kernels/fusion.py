"""Keeping XLA's CPU backend from fusing what is better computed once.

It takes integer arithmetic for free, and repeats any length of it in each reader: in gathers and
transposes too, where it runs without vectors.
"""

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata


@jax.jit
def materialized(x: jax.Array) -> jax.Array:
    """`x`, written to memory. JAX 0.10 fuses through a barrier, but not through a call."""
    return lax.platform_dependent(x, cpu=_through_a_call, default=lambda same: same)


def _through_a_call(x: jax.Array) -> jax.Array:
    with set_xla_metadata(inlineable="false"):
        return _same(x)


@jax.jit
def _same(x: jax.Array) -> jax.Array:
    return x
