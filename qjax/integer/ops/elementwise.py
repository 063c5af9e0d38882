"""Ops without weights that compute new values.

Add and Mul have no weight scale to adjust, so they constrain the scales around them.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from qjax import fixed_point, lut
from qjax.integer import portable
from qjax.integer.ops.base import Accumulating, Constants, Op, Params, Site
from qjax.kernels.int16 import batched_matmul
from qjax.numerics.exact import divide
from qjax.tracing.constants import fence

Scales = tuple[jax.Array, jax.Array]
ADD_HEADROOM = 20
# Odd, so that a sum has no ties, and is always 1/510 of a step away from one.
_ADD_DIVISOR = 255
# The error of XNNPACK's 20-bit multipliers stays within that margin up to this ratio of scales.
_ADD_MAX_RATIO = 4
# From here up, portable divisors lie close together.
_MUL_MIN_DIVISOR = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Binary(Accumulating):
    """Two inputs of one rank, which broadcast."""

    def least_output_scale(self, a: jax.Array, b: jax.Array) -> jax.Array:
        raise NotImplementedError

    def portable_input_scales(self, a: jax.Array, b: jax.Array, output: jax.Array) -> Scales:
        """The input scales, raised as little as makes the op portable."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Add(Binary):
    """If portable, the sum is of the centred codes times the two `coefficients`. Otherwise each is
    shifted left by `ADD_HEADROOM` and double-rounded by its `input_multipliers` and `input_shifts`.
    """

    subtract: bool = False

    def least_output_scale(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.maximum(a, b) / _ADD_MAX_RATIO

    def portable_input_scales(self, a: jax.Array, b: jax.Array, output: jax.Array) -> Scales:
        unit = divide(output, _ADD_DIVISOR)
        units = jnp.ceil(divide(jnp.stack([a, b]), unit))
        a, b = fence(jnp.clip(units, 1, _ADD_DIVISOR * _ADD_MAX_RATIO) * unit)
        return a, b

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0] - xs[1] if self.subtract else xs[0] + xs[1]

    def derive(self, params: Params, site: Site) -> Constants:
        ratios = jnp.stack([grid.scale for grid in site.inputs]) / site.output.scale
        signs = np.array([1, -1 if self.subtract else 1], np.int32)
        return super().derive(params, site) | {
            "coefficients": jnp.rint(ratios * _ADD_DIVISOR).astype(jnp.int32) * signs,
            "numerator": np.int32(1),
            "divisor": np.int32(_ADD_DIVISOR),
        }

    def accumulate(self, site: Site, *codes: jax.Array) -> jax.Array:
        a, b = (grid.centre(x) for grid, x in zip(site.inputs, codes, strict=True))
        if self.rounding == "portable":
            return a * site.constants["coefficients"][0] + b * site.constants["coefficients"][1]
        factors = site.constants["input_multipliers"], site.constants["input_shifts"]
        a, b = map(fixed_point.requantize, (a << ADD_HEADROOM, b << ADD_HEADROOM), *factors)
        return self.unclamped({}, a, b)

    def describe(self, site: Site) -> Constants:
        return _fixed_point(1 / _ADD_DIVISOR)


@dataclasses.dataclass(frozen=True)
class Mul(Binary):
    """Only the scale of the first input is adjusted."""

    def least_output_scale(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return fence(fence(a * b) * _MUL_MIN_DIVISOR)

    def portable_input_scales(self, a: jax.Array, b: jax.Array, output: jax.Array) -> Scales:
        ratio = divide(output, b)
        divisor = portable.FOR_PRODUCTS.at_most(divide(ratio, a) + 2.0**-10)
        return fence(divide(ratio, divisor) * (1 + portable.FOR_PRODUCTS.nudge)), b

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0] * xs[1]

    def derive(self, params: Params, site: Site) -> Constants:
        divisor = jnp.rint(site.output.scale / site.inputs[1].scale / site.inputs[0].scale)
        return super().derive(params, site) | {
            "numerator": np.int32(1),
            "divisor": divisor.astype(jnp.int32),
        }

    def accumulate(self, site: Site, *codes: jax.Array) -> jax.Array:
        return site.inputs[0].centre(codes[0]) * site.inputs[1].centre(codes[1])

    def describe(self, site: Site) -> Constants:
        a, b, output = (float(grid.scale) for grid in (*site.inputs, site.output))
        return _fixed_point(a * b / output)


@dataclasses.dataclass(frozen=True)
class MatMul(Mul):
    """[A, B, M, K] by [A, B, K, N], of two activations."""

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0] @ xs[1]

    def accumulate(self, site: Site, *codes: jax.Array) -> jax.Array:
        (a, b), (first, second) = codes, site.inputs
        rows = a.sum(3, jnp.int32, keepdims=True) * second.zero_point
        columns = second.centre(b).sum(2, keepdims=True) * first.zero_point
        return batched_matmul(a, b) - rows - columns


@dataclasses.dataclass(frozen=True)
class Table(Op):
    """Any elementwise function, given as the param `function`. Without one, a change of grid."""

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return params["function"](xs[0]) if params else xs[0]

    def derive(self, params: Params, site: Site) -> Constants:
        table = lut.build(lambda x: self.real(params, fence(x)), *site.inputs[0], *site.output)
        return {"entries": jnp.clip(table.entries, site.output.lowest, site.output.highest)}

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        return lut.Table(site.constants["entries"])(codes[0])


def _fixed_point(factor: float) -> Constants:
    multiplier, shift = fixed_point.multiplier_and_shift(factor)
    return {"multiplier": multiplier, "shift": shift}
