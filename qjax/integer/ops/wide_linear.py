"""int8 weights on int16 activations."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.integer.ops.base import Constants, Site, along_channels
from qjax.integer.ops.linear import Conv, Dense, ScaledSum
from qjax.integer.ops.weighted import Weighted
from qjax.kernels import int16
from qjax.kernels.fusion import materialized
from qjax.numerics.exact import divide, floor_power_of_two
from qjax.tracing.constants import fence

# With a factor of at least 2^-15, a sum beyond int32 saturates whatever its other bits are.
_MAX_INVERSE = 2.0**15
_MIN_INVERSE = 1 / 127  # LiteRT's shift allows no larger factor.
_BIAS_ROOM = 2**30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighted16(Weighted):
    """The sum, which may pass int32, times `numerator / divisor`, rounded once with ties up.

    The numerator has 15 bits and the divisor is a power of two: runtimes keep just that much of
    the factor of a 48-bit sum.
    """

    def describe(self, site: Site) -> Constants:
        factor = np.asarray(site.constants["numerator"], np.float64) / site.constants["divisor"]
        scale = factor * float(site.output.scale) / float(site.inputs[0].scale)
        return {"weight_scale": scale.astype(np.float32)}

    def _steps(self, site: Site, codes: Sequence[jax.Array]) -> jax.Array:
        offset, numerator, divisor = (
            along_channels(site.constants[key], codes[0])
            for key in ("offset", "numerator", "divisor")
        )
        acc = int16.joined(*self._sums(codes[0], site.constants["weights"]), offset)
        shift = materialized(31 - lax.clz(divisor))
        # A sum that does not fit once it is raised to a shift of 17 saturates anyway.
        left = jnp.maximum(17 - shift, 0)
        limit = np.int32(2**31 - 1) >> left
        acc = lax.clamp(*jnp.broadcast_arrays(~limit, acc, limit)) << left
        return int16.shifted_product(acc, numerator, shift + left)

    def _sums(self, codes: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Two int32, of which the first counts 256-fold."""
        high, low = int16.split(codes)
        return self.products(high, weights, jnp.int8(0)), self.products(
            low, weights, jnp.int8(-128)
        )

    def _factor_for(
        self, top: int | np.ndarray | jax.Array, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        inverse = jnp.clip(divide(top, largest), _MIN_INVERSE, _largest_inverse(bias))
        factor = divide(1, inverse)
        divisor = divide(2.0**14, floor_power_of_two(factor))
        numerator = jnp.minimum(jnp.ceil(fence(factor * divisor)), 2**15 - 1)
        return numerator.astype(jnp.int32), divisor.astype(jnp.int32)

    def _left_in(self, site: Site) -> jax.Array:
        return jnp.int32(-128)  # What `int16.split` takes from each code.


@dataclasses.dataclass(frozen=True)
class Dense16(Weighted16, Dense):
    pass


@dataclasses.dataclass(frozen=True)
class Conv16(Weighted16, Conv):
    pass


@dataclasses.dataclass(frozen=True)
class ScaledSum16(Weighted16, ScaledSum):
    def _sums(self, codes: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = self.window.reduce(self.window.pad(codes, 0).astype(jnp.int32), lax.add, 0)
        weights = along_channels(weights.astype(jnp.int32), codes)
        return (total >> 8) * weights, (total & 255) * weights

    def _left_in(self, site: Site) -> jax.Array:
        return jnp.int32(0)

    def _choose_factor(
        self, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        # With a whole code for the one weight, the factor alone sets the gain.
        _, top = self._ends(terms)
        code = jnp.clip(jnp.floor(fence(largest * _largest_inverse(bias))), 1, top)
        return self._factor_for(code, largest, bias, terms)


def _largest_inverse(bias: jax.Array) -> jax.Array:
    return jnp.minimum(_MAX_INVERSE, divide(_BIAS_ROOM, jnp.abs(bias)))
