"""Ops with weights. Channels come last, in activations and in weights.

Their params are `weights`, and the per-channel `gain` and `bias` into which the layer's bias and
eval-mode batch norm have been folded: `y = linear(x, weights) * gain + bias`.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import fixed_point
from qjax.integer import portable
from qjax.integer.grid import Signal, replace_value
from qjax.integer.ops.base import Accumulating, Constants, Params, Site
from qjax.kernels import gradients, int8
from qjax.kernels.windows import Window
from qjax.numerics.exact import TINY, divide
from qjax.tracing.constants import fence

# The share of int32 that is kept for the bias. The sum of products gets the rest.
_BIAS_ROOM = 2**27
_SUM_ROOM = 2**31 - 1 - _BIAS_ROOM


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighted(Accumulating):
    top_code: int = 127

    def linear(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        raise NotImplementedError

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        """`linear` on codes, in int32. The zero point is left in, and fills any padding."""
        raise NotImplementedError

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        y = self.linear(xs[0], _folded(params))
        return y + _along_channels(params["bias"], y)

    def accumulate(self, site: Site, *codes: jax.Array) -> jax.Array:
        acc = self.products(codes[0], site.constants["weights"], site.inputs[0].zero_point)
        return acc + _along_channels(site.constants["offset"], acc)

    def derive(self, params: Params, site: Site) -> Constants:
        rate, bias, numerator, divisor = self._fit(params, site)
        weights = self._codes(params["weights"], rate)
        return super().derive(params, site) | {
            "weights": weights,
            "bias": bias,
            "offset": bias - self._zero_point_sum(weights, site),
            "numerator": numerator,
            "divisor": divisor,
        }

    def describe(self, site: Site) -> Constants:
        numerator, divisor, scale_in, scale_out = (
            np.asarray(part, np.float64)
            for part in (
                site.constants["numerator"],
                site.constants["divisor"],
                site.inputs[0].scale,
                site.output.scale,
            )
        )
        factor = numerator / divisor * (1 + portable.FOR_WEIGHTS.nudge)
        scale = (factor * scale_out / scale_in).astype(np.float32)
        multiplier, shift = fixed_point.multiplier_and_shift(scale_in * scale / scale_out)
        return {"weight_scale": scale, "multiplier": multiplier, "shift": shift}

    def rounded(self, params: Params, site: Site) -> Params:
        unit = site.output.scale * site.constants["numerator"] / site.constants["divisor"]
        codes = site.constants["weights"].astype(jnp.float32)
        weights = codes * _along_channels(unit / site.inputs[0].scale, codes)
        return {
            "weights": replace_value(_folded(params), weights),
            "bias": replace_value(params["bias"], site.constants["bias"] * unit),
        }

    def unfolded(self, params: Params, site: Site, x: Signal) -> jax.Array:
        """`linear` alone, on the weight codes that ship: what a live batch norm takes."""
        frozen = lax.stop_gradient(params)
        rate, largest = self._fit(frozen, site)[0], _largest(frozen["weights"])
        # Behind a gain near zero, the codes that ship are nearly all zero. Batch norm would blow
        # up their error, and the gain could never grow, so such a channel gets the full range.
        full_rate = jnp.where(largest > TINY * 128, self.top_code / largest, 1)
        rate = jnp.where(largest * jnp.abs(rate) < self.top_code / 8, full_rate, rate)
        codes = self._codes(frozen["weights"], rate)
        weights = codes.astype(jnp.float32) * _along_channels(1 / rate, codes)
        y = self.linear(x.real, replace_value(params["weights"], weights))
        if x.codes is None:
            return y
        acc = self.products(x.codes, codes, site.inputs[0].zero_point)
        acc -= _along_channels(self._zero_point_sum(codes, site), acc)
        return replace_value(y, acc * _along_channels(site.inputs[0].scale / rate, acc))

    def _fit(self, params: Params, site: Site) -> tuple[jax.Array, ...]:
        """By channel: codes per unit of weight, the bias code, the numerator and the divisor."""
        gain = divide(site.inputs[0].scale, site.output.scale)
        gain = fence(gain * params["gain"]) if "gain" in params else gain
        bias = jnp.clip(divide(params["bias"], site.output.scale), -_BIAS_ROOM / 2, _BIAS_ROOM / 2)
        largest = fence(_largest(params["weights"]) * jnp.abs(gain))
        terms = self._terms(params["weights"])
        numerator, divisor = self._choose_factor(largest, bias, terms)
        inverse = divide(divisor, numerator)
        return fence(gain * inverse), jnp.rint(bias * inverse).astype(jnp.int32), numerator, divisor

    def _choose_factor(
        self, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        """The finest factor at which the weights and the bias fit. Both come in output steps."""
        return self._factor_for(self._top(terms), largest, bias, terms)

    def _factor_for(
        self, top: int | np.ndarray, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        limit = jnp.minimum(top / largest, _BIAS_ROOM / jnp.abs(bias))
        # For a whole factor, runtimes first shift the sum left by up to twice that factor.
        room = _SUM_ROOM // (2 * 255 * self._top(terms) * terms)
        return portable.ratio_at_most(limit, min(room, portable.MAX_NUMERATOR))

    def _terms(self, weights: jax.Array) -> int:
        return math.prod(weights.shape[:-1])

    def _top(self, terms: int) -> int:
        return max(1, min(self.top_code, _SUM_ROOM // (255 * terms)))

    def _codes(self, weights: jax.Array, rate: jax.Array) -> jax.Array:
        top = self._top(self._terms(weights))
        scaled = weights * _along_channels(rate, weights)
        return jnp.clip(jnp.rint(scaled), -top, top).astype(jnp.int8)

    def _zero_point_sum(self, weights: jax.Array, site: Site) -> jax.Array:
        total = weights.reshape(-1, weights.shape[-1]).sum(0, dtype=jnp.int32)
        return site.inputs[0].zero_point * total


@dataclasses.dataclass(frozen=True)
class Dense(Weighted):
    """[..., K] by weights [K, N]."""

    def linear(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.matmul(x, weights)

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        return int8.matmul(codes, weights)


@dataclasses.dataclass(frozen=True)
class Conv(Weighted):
    """NHWC by weights HWIO, with as many groups as the channels imply."""

    window: Window

    def linear(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        return gradients.float_conv(x, weights, self.window)

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        return int8.conv(self.window.pad(codes, zero_point), weights, self.window)


@dataclasses.dataclass(frozen=True)
class ScaledSum(Weighted):
    """The sum over a window of NHWC, times one weight for each channel.

    This is average pooling, a mean, and with a window of 1 a batch norm that stands alone.
    """

    window: Window

    def linear(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        return self.window.reduce(self.window.pad(x, 0), lax.add, 0) * _along_channels(weights, x)

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        padded = self.window.pad(codes, zero_point).astype(jnp.int32)
        return self.window.reduce(padded, lax.add, 0) * _along_channels(weights, codes)

    def _choose_factor(
        self, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        # The rounding of a single weight is an error of gain, which no sum averages out. So try
        # each code, and keep the factor with the smallest worst-case error in output steps.
        tops = np.arange(1, self._top(terms) + 1, dtype=np.float32)[:, None]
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


def _folded(params: Params) -> jax.Array:
    weights = params["weights"]
    return weights * _along_channels(params["gain"], weights) if "gain" in params else weights


def _largest(weights: jax.Array) -> jax.Array:
    return jnp.abs(weights).reshape(-1, weights.shape[-1]).max(0)


def _along_channels(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.expand_dims(values, range(like.ndim - values.ndim))
