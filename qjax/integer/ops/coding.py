"""How an op's weights and bias become codes, with a portable factor for each channel.

Its params are `weights`, and the per-channel `gain` and `bias` into which the layer's bias and
eval-mode batch norm have been folded: `y = linear(x, weights) * gain + bias`.
Learned step sizes add the per-channel `limit` from calibration, and its trained `stretch`.
The method "gptq" adds `feedback`.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.integer import factors, feedback, learning, portable
from qjax.integer.ops.base import Accumulating, Params, Site, along_channels
from qjax.numerics.exact import divide
from qjax.tracing.constants import fence

# The share of int32 that is kept for the bias. The sum of products gets the rest.
_BIAS_ROOM = 2**27
_SUM_ROOM = 2**31 - 1 - _BIAS_ROOM


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coded(Accumulating):
    top_code: int = 127
    narrow: bool = True  # If not, the codes reach one further down than up.

    def rate(self, params: Params, site: Site) -> jax.Array:
        """By channel, the codes for each unit of weight."""
        return self._rate_at(params, site, *self._factor(params, site))

    def ends(self, weights: jax.Array) -> tuple[int, int]:
        """The lowest and the top code. They are nearer to zero if a sum could overflow."""
        return self._ends(self._terms(weights))

    def largest(self, params: Params) -> jax.Array:
        """By channel, the least weight that can get the top code with none being clipped."""
        if self.narrow:
            return jnp.abs(columns(params["weights"])).max(0)
        signed, (lowest, top) = _signed_as_codes(params), self.ends(params["weights"])
        return jnp.maximum(signed.max(0), fence(signed.min(0) * (top / lowest)))

    def best_range(self, params: Params) -> jax.Array:
        """By channel, where a learned range starts."""
        params, ends = lax.stop_gradient(params), self.ends(params["weights"])
        return learning.weight_range(_signed_as_codes(params), self.largest(params), ends)

    def _factor(self, params: Params, site: Site) -> tuple[jax.Array, jax.Array]:
        """By channel, the numerator and the divisor."""
        largest = fence(self._limit(params) * jnp.abs(_gain(params, site)))
        bias, terms = _bias(params, site), self._terms(params["weights"])
        if not self._has_few_bits(params, site):
            return self._choose_factor(largest, bias, terms)
        wanted, bound = divide(self._ends(terms)[1], largest), divide(_BIAS_ROOM, jnp.abs(bias))
        return factors.choose(wanted, bound, self._max_factor(terms), "stretch" in params)

    def _rate_at(
        self, params: Params, site: Site, numerator: jax.Array, divisor: jax.Array
    ) -> jax.Array:
        return fence(lax.stop_gradient(_gain(params, site)) * divide(divisor, numerator))

    def _weight_codes(
        self, params: Params, site: Site, rate: jax.Array, divisor: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        """The codes, and with feedback what the bias should add to each channel's sum."""
        weights, ends = params["weights"], self.ends(params["weights"])
        scaled = fence(weights * along_channels(rate, weights))
        if "feedback" in params:
            return feedback.round_weights(scaled, params["feedback"], ends, site.inputs[0])
        # Similar weights, as in a blur, would all round one way. Dithered, they keep their sum.
        coarse = self._is_coarse(params, rate, divisor)
        scaled += jnp.where(along_channels(coarse, weights), _dither(weights.shape[:-1]), 0)
        return jnp.clip(jnp.rint(scaled), *ends).astype(jnp.int8), None

    def _bias_codes(
        self,
        params: Params,
        site: Site,
        numerator: jax.Array,
        divisor: jax.Array,
        lacking: jax.Array | None,
    ) -> jax.Array:
        bias = _bias(params, site) * divide(divisor, numerator)
        if lacking is not None:
            room = jnp.maximum(jnp.abs(bias), _BIAS_ROOM)
            bias = jnp.clip(fence(bias) + lacking, -room, room)
        if self._has_few_bits(params, site):
            return factors.bias_code(bias, numerator, self.bounds[0] == 0).astype(jnp.int32)
        return jnp.rint(bias).astype(jnp.int32)

    def _has_few_bits(self, params: Params, site: Site) -> bool:
        bits = site.inputs[0].bits
        return bits <= 8 and ("stretch" in params or (bits < 8 and self.top_code < 127))

    def _choose_factor(
        self, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        """The finest factor at which the weights and the bias fit. Both come in output steps."""
        return self._factor_for(self._ends(terms)[1], largest, bias, terms)

    def _factor_for(
        self, top: int | np.ndarray, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        limit = jnp.minimum(top / largest, _BIAS_ROOM / jnp.abs(bias))
        return portable.ratio_at_most(limit, self._max_factor(terms))

    def _max_factor(self, terms: int) -> int:
        # For a factor from 1 up, runtimes first shift the sum left by up to twice that factor.
        lowest, _ = self._ends(terms)
        return min(_SUM_ROOM // (2 * 255 * -lowest * terms), portable.MAX_NUMERATOR)

    def _terms(self, weights: jax.Array) -> int:
        return math.prod(weights.shape[:-1])

    def _ends(self, terms: int) -> tuple[int, int]:
        room = max(1, _SUM_ROOM // (255 * terms))
        return -min(self.top_code + (not self.narrow), room), min(self.top_code, room)

    def _limit(self, params: Params) -> jax.Array:
        """By channel, the weight that should get the top code."""
        if "stretch" not in params:
            return self.largest(params)
        return learning.weight_limit(self.largest(params), params["limit"], params["stretch"])

    def _is_coarse(self, params: Params, rate: jax.Array, divisor: jax.Array) -> jax.Array:
        """The channels whose codes are left short because the divisor can grow no further."""
        top_code = self._limit(params) * jnp.abs(rate)
        return (divisor == portable.FOR_WEIGHTS.all[-1]) & (top_code < self.top_code / 2)


def columns(weights: jax.Array) -> jax.Array:
    return weights.reshape(-1, weights.shape[-1])


def _gain(params: Params, site: Site) -> jax.Array:
    """The output steps for each unit of weight and step of the input."""
    gain = divide(site.inputs[0].scale, site.output.scale)
    return fence(gain * params["gain"]) if "gain" in params else gain


def _bias(params: Params, site: Site) -> jax.Array:
    """In output steps."""
    return jnp.clip(divide(params["bias"], site.output.scale), -_BIAS_ROOM / 2, _BIAS_ROOM / 2)


def _dither(shape: tuple[int, ...]) -> jax.Array:
    """Offsets spread evenly over (-1/2, 1/2): multiples of the golden ratio, modulo 1."""
    turns = lax.iota(jnp.uint32, math.prod(shape)) * np.uint32(0x9E3779B9) + np.uint32(2**31)
    return ((turns >> 10).astype(jnp.float32) * 2.0**-22 - (0.5 - 2.0**-23)).reshape(*shape, 1)


def _signed_as_codes(params: Params) -> jax.Array:
    """The weights as columns, turned over where the gain is negative."""
    weights = columns(params["weights"])
    return jnp.where(params["gain"][None] < 0, -weights, weights) if "gain" in params else weights
