"""Requantization factors that every runtime rounds alike. docs/bit-exactness.md derives them.

With the factor `(1 + nudge) / n` and n even, `acc / n` is either a tie, which the nudge breaks away
from zero, or at least `1 / n` from one, which no runtime's error can bridge.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from qjax.numerics.exact import divide

_LAST_TIE = 255.5  # Beyond this many steps from the zero point, every result saturates.
_FLOAT32_ERROR = 2.0**-24
MAX_NUMERATOR = 127


@dataclasses.dataclass(frozen=True)
class Divisors:
    """The portable n for a nudge, if float32 scales miss the factor by up to `slack` roundings."""

    nudge: float
    slack: int

    @functools.cached_property
    def all(self) -> np.ndarray:
        n = np.arange(2, 2**14, 2)
        error = _LAST_TIE * (self.nudge + self.slack * _FLOAT32_ERROR)
        # Double rounding first rounds to a multiple of 1 / 2^k, where 2^k < n <= 2^(k+1). The
        # neighbour of a tie must not land on it. For n = 2 there is no second rounding.
        half_first_step = 2.0 ** -np.ceil(np.log2(n))
        return n[(n == 2) | (1 / n - error > half_first_step)]

    @functools.cached_property
    def _by_half(self) -> np.ndarray:
        limits = np.arange(2, self.all[-1] + 1, 2)
        return self.all[np.searchsorted(self.all, limits, "right") - 1].astype(np.int32)

    def at_most(self, limit: jax.Array) -> jax.Array:
        """The largest portable n up to `limit`, and at least 2."""
        half = jnp.clip(limit * 0.5, 1, len(self._by_half)).astype(jnp.int32)
        return jnp.take(self._by_half, half - 1, mode="clip")

    def after(self, divisor: jax.Array) -> jax.Array:
        """The next portable n, or the last."""
        following = np.zeros_like(self._by_half)
        following[self.all // 2 - 1] = np.append(self.all[1:], self.all[-1])
        return jnp.take(following, divisor // 2 - 1, mode="clip")


# Weight scales are worked out in float64 and rounded once; a runtime adds two roundings.
FOR_WEIGHTS = Divisors(nudge=2.0**-22, slack=3)
# The scales around a product of activations come from three more float32 operations.
FOR_PRODUCTS = Divisors(nudge=2.0**-21, slack=6)


def ratio_at_most(limit: jax.Array, max_numerator: int) -> tuple[jax.Array, jax.Array]:
    """A portable factor, as (numerator, divisor), with the largest inverse up to `limit`.

    A factor above 1/2 is made a whole number, which leaves nothing to round.
    """
    divisor = FOR_WEIGHTS.at_most(limit)
    if max_numerator < 1:
        return jnp.ones_like(divisor), divisor
    numerator = jnp.clip(jnp.ceil(1 / limit), 1, max_numerator).astype(jnp.int32)
    return numerator, jnp.where(limit < 2, 1, divisor)


def to_steps(acc: jax.Array, numerator: jax.Array, divisor: jax.Array) -> jax.Array:
    """`acc * numerator / divisor` in float32, moved just enough that `rint` breaks ties away."""
    return acc.astype(jnp.float32) * divide(
        jnp.float32(numerator) * np.float32(1 + 2.0**-22), divisor
    )
