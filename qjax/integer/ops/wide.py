"""Arithmetic on int16 activations.

Their zero point is 0 and their scale a power of two. So the factor of an op without weights is a
shift, and every runtime that has the op rounds it in one way, which is the way written here.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qjax import fixed_point, lut
from qjax.integer.grid import Grid
from qjax.integer.ops.base import Accumulating, Constants, Params, Site
from qjax.integer.ops.elementwise import Table
from qjax.kernels import int16
from qjax.numerics.exact import MANTISSA_BITS, ceil_power_of_two, to_bits
from qjax.tracing.constants import fence

ADD16_HEADROOM = 14  # The bits by which Add16 first raises its inputs.


@dataclasses.dataclass(frozen=True)
class Rescale(Accumulating):
    """A change of grid with int16 on at least one side, double-rounded by `multiplier`, `shift`."""

    narrows: bool = False  # Whether it goes from int16 to int8. Otherwise it loses nothing.

    @property
    def has_range(self) -> bool:
        return self.narrows

    def least_wide_scale(self, *inputs: Grid) -> jax.Array:
        (x,) = inputs
        return x.scale if x.bits == 16 else ceil_power_of_two(x.scale * 2.0**-7)

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0]

    def derive(self, params: Params, site: Site) -> Constants:
        return super().derive(params, site) | _quotient(site.inputs[0].scale, site.output.scale)

    def _steps(self, site: Site, codes: Sequence[jax.Array]) -> jax.Array:
        # `fixed_point.requantize`, in a third of the steps: codes are short.
        x, shift = site.inputs[0].centre(codes[0]), site.constants["shift"]
        once = int16.shifted_product(site.constants["multiplier"], x, jnp.clip(shift, 17, 31))
        return _shift_away(once, jnp.maximum(shift - 31, 0))


@dataclasses.dataclass(frozen=True)
class Add16(Accumulating):
    """Each input times 2^14 loses its `input_shifts`, ties away. Their sum loses `shift` bits."""

    subtract: bool = False

    def least_wide_scale(self, *inputs: Grid) -> jax.Array:
        return jnp.maximum(inputs[0].scale, inputs[1].scale) * 2.0**-13

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0] - xs[1] if self.subtract else xs[0] + xs[1]

    def derive(self, params: Params, site: Site) -> Constants:
        exponents = jnp.stack([_exponent(grid.scale) for grid in site.inputs])
        shift = ADD16_HEADROOM + _exponent(site.output.scale) - exponents.max()
        return super().derive(params, site) | {
            "input_shifts": jnp.minimum(exponents.max() - exponents, 31),
            "shift": jnp.clip(shift, 1, 32),
        }

    def _steps(self, site: Site, codes: Sequence[jax.Array]) -> jax.Array:
        raised = (x.astype(jnp.int32) << ADD16_HEADROOM for x in codes)
        a, b = map(_shift_away, raised, site.constants["input_shifts"])
        return _shift_twice(self.unclamped({}, a, b), site.constants["shift"])


@dataclasses.dataclass(frozen=True)
class Mul16(Accumulating):
    """The product loses `shift` bits."""

    def least_wide_scale(self, *inputs: Grid) -> jax.Array:
        return inputs[0].scale * inputs[1].scale * 2

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0] * xs[1]

    def derive(self, params: Params, site: Site) -> Constants:
        a, b, output = (_exponent(grid.scale) for grid in (*site.inputs, site.output))
        return super().derive(params, site) | {"shift": jnp.clip(output - a - b, 1, 33)}

    def _steps(self, site: Site, codes: Sequence[jax.Array]) -> jax.Array:
        product = codes[0].astype(jnp.int32) * codes[1].astype(jnp.int32)
        return _shift_twice(product, jnp.minimum(site.constants["shift"], 32))


@dataclasses.dataclass(frozen=True)
class MatMul16(Mul16):
    """[A, B, M, K] by [A, B, K, N]. The sum loses `shift` bits, ties up; 33 leaves nothing."""

    def unclamped(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0] @ xs[1]

    def _steps(self, site: Site, codes: Sequence[jax.Array]) -> jax.Array:
        shift = site.constants["shift"]
        steps = int16.shifted_matmul(codes[0], codes[1], jnp.minimum(shift, 32))
        return jnp.where(shift > 32, 0, steps)


@dataclasses.dataclass(frozen=True)
class Table16(Table):
    """513 `entries`, 128 codes apart, and straight lines between them, with ties up."""

    def derive(self, params: Params, site: Site) -> Constants:
        (x,), y = site.inputs, site.output
        table = lut.build(lambda v: self.real(params, fence(v)), x.scale, 0, y.scale, 0, "int16")
        entries = jnp.maximum(table.entries, -32767)
        # TOSA's slopes must fit int16. Only a pole, such as that of 1 / x, is any steeper.
        steep = jnp.abs(jnp.diff(entries.astype(jnp.int32), append=0)) > 32767
        return {"entries": jnp.where(steep, 0, entries)}


def _exponent(scale: jax.Array) -> jax.Array:
    return (to_bits(scale) >> MANTISSA_BITS) - 127


def _shift_away(x: jax.Array, bits: jax.Array) -> jax.Array:
    half = jnp.where(bits > 0, 1 << jnp.maximum(bits - 1, 0), 0)
    return (x + half - ((x < 0) & (bits > 0)).astype(jnp.int32)) >> bits


def _shift_twice(x: jax.Array, bits: jax.Array) -> jax.Array:
    """Double rounding by a power of two: one bit goes with ties up, the rest with ties away."""
    return _shift_away((x + 1) >> 1, bits - 1)


def _quotient(a: jax.Array, b: jax.Array) -> Constants:
    """`fixed_point.multiplier_and_shift(a / b)` for traced scales, by long division."""
    top, bottom = ((to_bits(x) & np.int32(2**MANTISSA_BITS - 1)) + 2**MANTISSA_BITS for x in (a, b))
    smaller = (top < bottom).astype(jnp.int32)
    multiplier, left = jnp.int32(1), (top << smaller) - bottom
    for _ in range(5):
        digit, left = jnp.divmod(left << 6, bottom)
        multiplier = (multiplier << 6) + digit
    multiplier += (2 * left >= bottom).astype(jnp.int32)
    shift = 30 + smaller + _exponent(b) - _exponent(a)
    return {
        "multiplier": jnp.where(shift > fixed_point.MAX_SHIFT, 0, multiplier),
        "shift": jnp.clip(shift, fixed_point.MIN_SHIFT, fixed_point.MAX_SHIFT),
    }
