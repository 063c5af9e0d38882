"""What ops with weights share: their constants, and the derivatives that training follows."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import fixed_point
from qjax.integer import learning, portable
from qjax.integer.ops.base import Constants, Params, Site, along_channels
from qjax.integer.ops.coding import Coded, columns
from qjax.integer.signals import Signal
from qjax.numerics import QArray
from qjax.numerics.exact import TINY, divide, straight_through


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighted(Coded):
    def linear(self, x: jax.Array, weights: jax.Array, stored: QArray | None) -> jax.Array:
        """The float meaning without gain and bias. `stored` is `x` as codes, if it has any."""
        raise NotImplementedError

    def products(self, codes: jax.Array, weights: jax.Array, zero_point: jax.Array) -> jax.Array:
        """`linear` on codes, in int32. The zero point is left in, and fills any padding."""
        raise NotImplementedError

    def rows(self, x: jax.Array, groups: int) -> jax.Array:
        """What each output reads of `x`, as [group, row, input]."""
        return x.reshape(1, -1, x.shape[-1])

    def unclamped(self, params: Params, *xs: jax.Array, stored: QArray | None = None) -> jax.Array:
        y = self.linear(xs[0], _folded(params), stored)
        return y + along_channels(params["bias"], y)

    def accumulate(self, site: Site, *codes: jax.Array) -> jax.Array:
        acc = self.products(codes[0], site.constants["weights"], site.inputs[0].zero_point)
        return acc + along_channels(site.constants["offset"], acc)

    def derive(self, params: Params, site: Site) -> Constants:
        numerator, divisor = self._factor(params, site)
        rate = self._rate_at(params, site, numerator, divisor)
        weights, lacking = self._weight_codes(params, site, rate, divisor)
        bias = self._bias_codes(params, site, numerator, divisor, lacking)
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
            rate = self._rate_at(params, site, numerator, divisor)
            params = params | {"weights": self._surrogate(params, codes, rate)}
        return {
            "weights": straight_through(weights, _folded(params)),
            "bias": straight_through(
                site.constants["bias"].astype(jnp.float32) * unit, params["bias"]
            ),
        }

    def unfolded(self, params: Params, site: Site, x: Signal) -> jax.Array:
        """`linear` alone, on the weight codes that ship: what a live batch norm takes."""
        frozen, divisor = lax.stop_gradient(params), site.constants["divisor"]
        rate = self._rate_at(frozen, site, site.constants["numerator"], divisor)
        largest = self._limit(frozen)
        # Behind a gain near zero, the codes that ship are nearly all zero. Batch norm would blow
        # up their error, and the gain could never grow, so such a channel gets the full range.
        full_rate = jnp.where(largest > TINY * 128, jnp.copysign(self.top_code / largest, rate), 1)
        rate = jnp.where(largest * jnp.abs(rate) < self.top_code / 8, full_rate, rate)
        codes, lacking = self._weight_codes(frozen, site, rate, divisor)
        weights = codes.astype(jnp.float32) * along_channels(1 / rate, codes)
        stored = None if x.codes is None else site.inputs[0].attach(x.codes)
        y = self.linear(
            x.real, straight_through(weights, self._surrogate(params, codes, rate)), stored
        )
        per_unit = along_channels(rate / site.inputs[0].scale, y)
        if x.codes is None or site.inputs[0].bits > 8:
            return y if lacking is None else y + along_channels(lacking, y) / per_unit
        acc = self.products(x.codes, codes, site.inputs[0].zero_point)
        acc -= along_channels(self._zero_point_sum(codes, site), acc)
        if lacking is not None:  # The shipped bias holds this, so the running mean must not.
            acc = acc.astype(jnp.float32) + along_channels(lacking, acc)
        # XLA's CPU backend would repeat a product, and the sum before it, for each reader.
        return straight_through(divide(acc, per_unit), y)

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

    def _zero_point_sum(self, weights: jax.Array, site: Site) -> jax.Array:
        # Faster in float32, and exact: `ends` keeps the total below 2^24.
        total = columns(weights).sum(0, dtype=jnp.float32)
        return self._left_in(site) * total.astype(jnp.int32)

    def _left_in(self, site: Site) -> jax.Array:
        """By how much the codes that `products` gets are too high."""
        return site.inputs[0].zero_point


def _folded(params: Params) -> jax.Array:
    weights = params["weights"]
    return weights * along_channels(params["gain"], weights) if "gain" in params else weights
