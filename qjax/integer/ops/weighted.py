"""What ops with weights share: how weights and bias become codes, with a portable factor.

Their params are `weights`, and the per-channel `gain` and `bias` into which the layer's bias and
eval-mode batch norm have been folded: `y = linear(x, weights) * gain + bias`.
Learned step sizes add the per-channel `limit` from calibration, and its trained `stretch`.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import fixed_point
from qjax.integer import factors, learning, portable
from qjax.integer.ops.base import Accumulating, Constants, Params, Site, along_channels
from qjax.integer.signals import Signal
from qjax.numerics import QArray
from qjax.numerics.exact import TINY, divide, straight_through
from qjax.tracing.constants import fence

# The share of int32 that is kept for the bias. The sum of products gets the rest.
_BIAS_ROOM = 2**27
_SUM_ROOM = 2**31 - 1 - _BIAS_ROOM


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighted(Accumulating):
    top_code: int = 127
    narrow: bool = True  # If not, the codes reach one further down than up.

    def linear(self, x: jax.Array, weights: jax.Array, stored: QArray | None) -> jax.Array:
        """The float meaning without gain and bias. `stored` is `x` as codes, if it has any."""
        raise NotImplementedError

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        """`linear` on codes, in int32. The zero point is left in, and fills any padding."""
        raise NotImplementedError

    def unclamped(self, params: Params, *xs: jax.Array, stored: QArray | None = None) -> jax.Array:
        y = self.linear(xs[0], _folded(params), stored)
        return y + along_channels(params["bias"], y)

    def accumulate(self, site: Site, *codes: jax.Array) -> jax.Array:
        acc = self.products(codes[0], site.constants["weights"], site.inputs[0].zero_point)
        return acc + along_channels(site.constants["offset"], acc)

    def derive(self, params: Params, site: Site) -> Constants:
        rate, bias, numerator, divisor = self._fit(params, site)
        weights = self._codes(params["weights"], rate, self._is_coarse(params, rate, divisor))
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
        numerator, divisor = (jnp.float32(site.constants[key]) for key in ("numerator", "divisor"))
        unit = site.output.scale * numerator / divisor
        codes = site.constants["weights"].astype(jnp.float32)
        weights = codes * along_channels(unit / site.inputs[0].scale, codes)
        if "stretch" in params:
            params = params | {"weights": self._surrogate(params, codes, self.rate(params, site))}
        return {
            "weights": straight_through(weights, _folded(params)),
            "bias": straight_through(
                site.constants["bias"].astype(jnp.float32) * unit, params["bias"]
            ),
        }

    def rate(self, params: Params, site: Site) -> jax.Array:
        """By channel, the codes for each unit of weight."""
        return self._fit(lax.stop_gradient(params), site)[0]

    def ends(self, weights: jax.Array) -> tuple[int, int]:
        """The lowest and the top code. They are nearer to zero if a sum could overflow."""
        return self._ends(self._terms(weights))

    def largest(self, params: Params) -> jax.Array:
        """By channel, the least weight that can get the top code with none being clipped."""
        if self.narrow:
            return jnp.abs(_columns(params["weights"])).max(0)
        columns, (lowest, top) = _signed_as_codes(params), self.ends(params["weights"])
        return jnp.maximum(columns.max(0), fence(columns.min(0) * (top / lowest)))

    def best_range(self, params: Params) -> jax.Array:
        """By channel, where a learned range starts."""
        params, ends = lax.stop_gradient(params), self.ends(params["weights"])
        return learning.weight_range(_signed_as_codes(params), self.largest(params), ends)

    def unfolded(self, params: Params, site: Site, x: Signal) -> jax.Array:
        """`linear` alone, on the weight codes that ship: what a live batch norm takes."""
        frozen = lax.stop_gradient(params)
        (rate, *_, divisor), largest = self._fit(frozen, site), self._limit(frozen)
        # Behind a gain near zero, the codes that ship are nearly all zero. Batch norm would blow
        # up their error, and the gain could never grow, so such a channel gets the full range.
        full_rate = jnp.where(largest > TINY * 128, jnp.copysign(self.top_code / largest, rate), 1)
        rate = jnp.where(largest * jnp.abs(rate) < self.top_code / 8, full_rate, rate)
        codes = self._codes(frozen["weights"], rate, self._is_coarse(frozen, rate, divisor))
        weights = codes.astype(jnp.float32) * along_channels(1 / rate, codes)
        stored = None if x.codes is None else site.inputs[0].attach(x.codes)
        y = self.linear(
            x.real, straight_through(weights, self._surrogate(params, codes, rate)), stored
        )
        if x.codes is None or site.inputs[0].bits > 8:
            return y
        acc = self.products(x.codes, codes, site.inputs[0].zero_point)
        acc -= along_channels(self._zero_point_sum(codes, site), acc)
        # XLA's CPU backend would repeat a product, and the sum before it, for each reader.
        return straight_through(divide(acc, along_channels(rate / site.inputs[0].scale, acc)), y)

    def _differentiable(
        self, params: Params, site: Site, reals: Sequence[jax.Array], codes: Sequence[jax.Array]
    ) -> jax.Array:
        stored = site.inputs[0].attach(codes[0])
        return self.unclamped(self.rounded(params, site), *reals, stored=stored)

    def _surrogate(self, params: Params, codes: jax.Array, rate: jax.Array) -> jax.Array:
        """What has the derivatives of the rounded weights."""
        if "stretch" not in params:
            return params["weights"]
        ends = self.ends(codes)
        return learning.weight_surrogate(params["weights"], codes, rate, ends, params["stretch"])

    def _fit(self, params: Params, site: Site) -> tuple[jax.Array, ...]:
        """By channel: codes per unit of weight, the bias code, the numerator and the divisor."""
        gain = divide(site.inputs[0].scale, site.output.scale)
        gain = fence(gain * params["gain"]) if "gain" in params else gain
        bias = jnp.clip(divide(params["bias"], site.output.scale), -_BIAS_ROOM / 2, _BIAS_ROOM / 2)
        largest = fence(self._limit(params) * jnp.abs(gain))
        terms, learned = self._terms(params["weights"]), "stretch" in params
        bits = site.inputs[0].bits
        if bits <= 8 and (learned or (bits < 8 and self.top_code < 127)):
            wanted, bound = divide(self._top(terms), largest), divide(_BIAS_ROOM, jnp.abs(bias))
            numerator, divisor = factors.choose(wanted, bound, self._max_factor(terms), learned)
            inverse = divide(divisor, numerator)
            code = factors.bias_code(bias * inverse, numerator, self.bounds[0] == 0)
        else:
            numerator, divisor = self._choose_factor(largest, bias, terms)
            inverse = divide(divisor, numerator)
            code = jnp.rint(bias * inverse)
        return fence(gain * inverse), code.astype(jnp.int32), numerator, divisor

    def _choose_factor(
        self, largest: jax.Array, bias: jax.Array, terms: int
    ) -> tuple[jax.Array, jax.Array]:
        """The finest factor at which the weights and the bias fit. Both come in output steps."""
        return self._factor_for(self._top(terms), largest, bias, terms)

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

    def _top(self, terms: int) -> int:
        return self._ends(terms)[1]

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

    def _codes(self, weights: jax.Array, rate: jax.Array, coarse: jax.Array) -> jax.Array:
        scaled = fence(weights * along_channels(rate, weights))
        # Similar weights, as in a blur, would all round one way. Dithered, they keep their sum.
        scaled += jnp.where(along_channels(coarse, weights), _dither(weights.shape[:-1]), 0)
        return jnp.clip(jnp.rint(scaled), *self.ends(weights)).astype(jnp.int8)

    def _zero_point_sum(self, weights: jax.Array, site: Site) -> jax.Array:
        # Faster in float32, and exact: `ends` keeps the total below 2^24.
        total = _columns(weights).sum(0, dtype=jnp.float32)
        return self._left_in(site) * total.astype(jnp.int32)

    def _left_in(self, site: Site) -> jax.Array:
        """By how much the codes that `products` gets are too high."""
        return site.inputs[0].zero_point


def _folded(params: Params) -> jax.Array:
    weights = params["weights"]
    return weights * along_channels(params["gain"], weights) if "gain" in params else weights


def _dither(shape: tuple[int, ...]) -> jax.Array:
    """Offsets spread evenly over (-1/2, 1/2): multiples of the golden ratio, modulo 1."""
    turns = lax.iota(jnp.uint32, math.prod(shape)) * np.uint32(0x9E3779B9) + np.uint32(2**31)
    return ((turns >> 10).astype(jnp.float32) * 2.0**-22 - (0.5 - 2.0**-23)).reshape(*shape, 1)


def _columns(weights: jax.Array) -> jax.Array:
    return weights.reshape(-1, weights.shape[-1])


def _signed_as_codes(params: Params) -> jax.Array:
    """The weights as columns, turned over where the gain is negative."""
    columns = _columns(params["weights"])
    return jnp.where(params["gain"][None] < 0, -columns, columns) if "gain" in params else columns
