"""What an op of the integer graph defines."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from qjax import fixed_point
from qjax.integer import portable
from qjax.integer.grid import Grid
from qjax.numerics.exact import round_away, straight_through

Params = dict[str, Any]  # Float values, made from the model's state.
Constants = dict[str, Any]  # Arrays that ship.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Site:
    """An op's place in a quantized graph."""

    inputs: tuple[Grid, ...]
    output: Grid
    constants: Constants = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Op:
    """The fields of an op are its static attributes. They never depend on the batch size."""

    @property
    def keeps_grid(self) -> bool:
        """Whether its results lie among its inputs, so that they all share one grid."""
        return False

    @property
    def has_range(self) -> bool:
        """Whether its output can hold new values, so that its range must be observed."""
        return not self.keeps_grid

    def span(self, params: Params) -> jax.Array | None:
        """The (low, high) of its output, if its params tell that."""
        return None

    def least_wide_scale(self, *inputs: Grid) -> jax.Array | None:
        """The finest scale that its output may have, if that is int16."""
        return None

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        """The float meaning."""
        raise NotImplementedError

    def derive(self, params: Params, site: Site) -> Constants:
        """The constants that `integer` needs."""
        return {}

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        """The integer function: codes to codes."""
        raise NotImplementedError

    def describe(self, site: Site) -> Constants:
        """The further constants that runtimes need, worked out on the host."""
        return {}

    def rounded(self, params: Params, site: Site) -> Params:
        """`params` with the values that their codes stand for, and their own derivatives."""
        return params

    def simulate(
        self, params: Params, site: Site, reals: Sequence[jax.Array], codes: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The differentiable output before rounding, and its codes."""
        return self.real(params, *reals), self.integer(site, *codes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accumulating(Op):
    """`clamp(round(sum * factor) + zero_point)` of an int32 sum.

    The factor is always there as the constants `multiplier` and `shift`. By `rounding`:
      "portable": it is also `numerator / divisor`, with ties away from zero. Each runtime's own
        operator gives that result. All models that qjax trains are such.
      "double": it is rounded twice, as most of LiteRT's reference kernels do.
      "float64": it is the quotient of the scales in float64, with ties away from zero, as in
        LiteRT's reference FULLY_CONNECTED.
    """

    bounds: tuple[float | None, float | None] = (None, None)  # A fused ReLU, ReLU6 or other clamp.
    rounding: Literal["portable", "double", "float64"] = "portable"

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        raise NotImplementedError

    def accumulate(self, site: Site, *codes: jax.Array) -> jax.Array:
        raise NotImplementedError

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return self._clamp(self.unclamped(params, *xs))

    def derive(self, params: Params, site: Site) -> Constants:
        def code(bound: float | None, end: int) -> jax.Array:
            if bound:
                return site.output.quantize(bound)
            code = end if bound is None else site.output.zero_point
            return jnp.asarray(code).astype(site.output.dtype)

        ends = site.output.lowest, site.output.highest
        return {"clamp": jnp.stack(list(map(code, self.bounds, ends)))}

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        return self._round(site, self._steps(site, codes))

    def simulate(
        self, params: Params, site: Site, reals: Sequence[jax.Array], codes: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        steps = self._steps(site, codes)
        y = self._differentiable(params, site, reals, codes)
        value = steps.astype(jnp.float32) * site.output.scale
        return self._clamp(straight_through(value, y)), self._round(site, steps)

    def _differentiable(
        self, params: Params, site: Site, reals: Sequence[jax.Array], codes: Sequence[jax.Array]
    ) -> jax.Array:
        return self.unclamped(params, *reals)

    def _steps(self, site: Site, codes: Sequence[jax.Array]) -> jax.Array:
        """The result in steps of the output: int32, or float32 that is still to be rounded."""
        acc = self.accumulate(site, *codes)

        def constants(*names: str) -> list[jax.Array]:
            return [along_channels(site.constants[name], acc) for name in names]

        if self.rounding == "portable":
            return portable.to_steps(acc, *constants("numerator", "divisor"))
        if self.rounding == "double":
            multiplier, shift = constants("multiplier", "shift")
            return fixed_point.requantize(acc, multiplier, shift)
        return _in_float64(acc, site.inputs[0].scale, *constants("weight_scale"), site.output.scale)

    def _round(self, site: Site, steps: jax.Array) -> jax.Array:
        zero_point = site.output.zero_point.astype(steps.dtype)
        low, high = site.constants["clamp"].astype(steps.dtype) - zero_point
        whole = jnp.rint(steps) if steps.dtype == jnp.float32 else steps
        return (lax.clamp(low, whole, high) + zero_point).astype(site.output.dtype)

    def _clamp(self, y: jax.Array) -> jax.Array:
        low, high = self.bounds
        y = y if low is None else jnp.where(y > low, y, low)
        return y if high is None else jnp.where(y < high, y, high)


def along_channels(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.expand_dims(values, range(like.ndim - values.ndim))


def _in_float64(acc: jax.Array, *scales: jax.Array) -> jax.Array:
    with jax.enable_x64():
        scale_in, scale, scale_out = (s.astype(jnp.float64) for s in scales)
        # Behind the barrier, the divisor cannot become a product with its reciprocal.
        divisor = lax.optimization_barrier(jnp.broadcast_to(scale_out, scale.shape))
        steps = acc.astype(jnp.float64) * (scale_in * scale / divisor)
        return round_away(steps).astype(jnp.float32)
