"""From int32 sums to codes, in each of the graph's ways of rounding."""

import numpy as np
from numpy.typing import ArrayLike

from qjax.files.factors import float64_factors
from qjax.files.onnx.builder import Builder, Operand, Tensor, carried, unsigned
from qjax.integer import ops, portable
from qjax.integer.grid import HIGHEST, LOWEST, Grid


def requantize(add: Builder, op: ops.Accumulating, site: ops.Site, sums: str) -> str:
    """The codes for sums whose channels come last, before the clamp."""
    c = site.constants
    if op.rounding == "portable":
        factor = c["numerator"] * (1 + portable.FOR_WEIGHTS.nudge) / np.float64(c["divisor"])
        steps = add("Mul", add.cast(sums, np.float32), np.asarray(factor, np.float32))
    elif op.rounding == "double":
        steps = add.cast(round_twice(add, sums, c["multiplier"], c["shift"]), np.float32)
    else:
        # From 2^9 up, every sum but 0 saturates. The limit keeps the products within int64.
        factor = np.minimum(float64_factors(site), 2.0**9)
        steps = add.cast(
            _round_away(add, add("Mul", add.cast(sums, np.float64), factor)), np.float32
        )
    return to_codes(add, steps, site.output.zero_point)


def to_codes(add: Builder, steps: str, zero_point: ArrayLike) -> str:
    """Rounds float32 steps from the zero point, and saturates."""
    return add("QuantizeLinear", steps, np.float32(1), unsigned(zero_point))


def clamp(add: Builder, codes: str, bounds: np.ndarray, grid: Grid) -> str:
    is_saturated = grid.bits <= 8 and [*bounds] == [LOWEST, HIGHEST]
    return codes if is_saturated else add("Clip", codes, *carried(bounds, grid))


def centre(add: Builder, x: Tensor) -> str:
    return add("Sub", add.cast(x.name, np.int32), x.zero_point.astype(np.int32))


def round_twice(add: Builder, sums: str, multiplier: ArrayLike, shift: ArrayLike) -> str:
    """`fixed_point.requantize` of int32 sums, as int64."""
    shift = np.asarray(shift, np.int64)
    half, first = 1 << (shift - 1), np.where(shift > 31, 2**30, 0)
    nudge = add("Where", add("Less", sums, np.int32(0)), half - first, half + first)
    products = add("Mul", add.cast(sums, np.int64), np.asarray(multiplier, np.int64))
    return floor_divide(add, add("Add", products, nudge), 1 << shift)


def floor_divide(add: Builder, x: str, divisor: Operand) -> str:
    """ONNX has no signed shift, and its Div truncates. Its Mod has the sign of the divisor."""
    return add("Div", add("Sub", x, add("Mod", x, divisor)), divisor)


def _round_away(add: Builder, x: str) -> str:
    """`trunc(2x) - trunc(x)`. Adding 1/2 would itself round."""
    return add("Sub", add.cast(add("Add", x, x), np.int64), add.cast(x, np.int64))
