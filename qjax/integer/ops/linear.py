"""The ops with weights. Channels come last, in activations and in weights."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.integer.ops.base import Site, along_channels
from qjax.integer.ops.weighted import Weighted
from qjax.kernels import gradients, int8
from qjax.kernels.sharding import gathered
from qjax.kernels.windows import Window
from qjax.numerics import QArray
from qjax.numerics.exact import divide
from qjax.tracing.constants import fence


@dataclasses.dataclass(frozen=True)
class Dense(Weighted):
    """[..., K] by weights [K, N]."""

    def linear(self, x: jax.Array, weights: jax.Array, stored: QArray | None) -> jax.Array:
        return jnp.matmul(x, weights)

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        return int8.matmul(codes, weights)


@dataclasses.dataclass(frozen=True)
class Conv(Weighted):
    """NHWC by weights HWIO, with as many groups as the channels imply."""

    window: Window

    def linear(self, x: jax.Array, weights: jax.Array, stored: QArray | None) -> jax.Array:
        return gradients.float_conv(gathered(x, 1), weights, self.window, stored)

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        return int8.conv(self.window.pad(gathered(codes, 1), zero_point), weights, self.window)

    def rows(self, x: jax.Array, groups: int) -> jax.Array:
        return self.window.rows(self.window.pad(x, 0), groups)


@dataclasses.dataclass(frozen=True)
class ScaledSum(Weighted):
    """The sum over a window of NHWC, times one weight for each channel.

    This is average pooling, a mean, and with a window of 1 a batch norm that stands alone.
    """

    window: Window
    partial: bool = False  # A stage of a longer mean. Having no range, it may come and go by size.

    @property
    def keeps_grid(self) -> bool:
        return self.partial

    def linear(self, x: jax.Array, weights: jax.Array, stored: QArray | None) -> jax.Array:
        return self.window.reduce(self.window.pad(x, 0), lax.add, 0) * along_channels(weights, x)

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        padded = self.window.pad(codes, zero_point).astype(jnp.int32)
        return self.window.reduce(padded, lax.add, 0) * along_channels(
            weights.astype(jnp.int32), codes
        )

    def _choose_factor(
        self, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        # The rounding of a single weight is an error of gain, which no sum averages out. So try
        # each code, and keep the factor with the smallest worst-case error in output steps.
        tops = np.arange(1, self._ends(terms)[1] + 1, dtype=np.float32)[:, None]
        numerators, divisors = self._factor_for(tops, largest[None], bias[None], terms)
        inverse = divide(divisors, numerators)
        weight = fence(largest[None] * inverse)
        missed = jnp.abs(weight - jnp.minimum(jnp.rint(weight), tops[-1, 0]))
        best = jnp.argmin(divide(fence(missed * (255 * terms)) + 0.5, inverse), 0, keepdims=True)
        numerator, divisor = (jnp.take_along_axis(a, best, 0)[0] for a in (numerators, divisors))
        return numerator, divisor

    def _terms(self, weights: jax.Array) -> int:
        return self.window.taps

    def _zero_point_sum(self, weights: jax.Array, site: Site) -> jax.Array:
        return super()._zero_point_sum(weights, site) * self.window.taps
