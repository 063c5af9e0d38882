"""Reading sums, products, means and softmax, with the constants of LiteRT's reference kernels."""

import math
from typing import Any

import numpy as np

from qjax import fixed_point
from qjax.errors import UnsupportedOpError
from qjax.files.tflite.importing.context import Context, factor, fused_clamp
from qjax.files.tflite.parsing import Operator
from qjax.integer import ops
from qjax.integer.grid import LOWEST
from qjax.integer.lifting import layout
from qjax.integer.ops.elementwise import ADD_HEADROOM
from qjax.kernels.int16 import MAX_TERMS
from qjax.kernels.windows import Window
from qjax.numerics.host import high_product, shift_away


def operands(context: Context, operator: Operator) -> list[str]:
    """The inputs of an operator that broadcasts, at the rank of its output."""
    (y,), inputs = operator.outputs, []
    for x in operator.inputs:
        wider = layout.reshape(x.shape, (1,) * (len(y.shape) - len(x.shape)) + x.shape)
        inputs.append(context.emit_all(y, wider, context.read(x)))
    return inputs


def matrices(context: Context, operator: Operator) -> list[str]:
    """The inputs of a BATCH_MATMUL."""
    (a, b), options = operator.inputs, operator.options
    if len(a.shape) != 4 or a.shape[:2] != b.shape[:2] or a.shape[3] > MAX_TERMS:
        raise UnsupportedOpError("its inputs are not [A, B, M, K] and [A, B, K, N]")
    if options and (options.adjX or options.adjY):
        raise UnsupportedOpError("it transposes an input")
    return [context.read(a), context.read(b)]


def binary(context: Context, operator: Operator) -> None:
    """ADD, SUB, MUL and BATCH_MATMUL."""
    (y,), is_matrix = operator.outputs, operator.code == "BATCH_MATMUL"
    inputs = (matrices if is_matrix else operands)(context, operator)
    (a, b), grid = (np.float32(context.grids[name].scale) for name in inputs), context.grid(y)
    op: ops.Op
    if is_matrix:
        op, constants = ops.MatMul(rounding="double"), factor(float(a * b) / float(grid.scale))
    elif operator.code == "MUL":
        op, constants = ops.Mul(rounding="double"), factor(a * b / np.float32(grid.scale))
    else:
        common = 2 * float(max(a, b))
        multipliers, shifts = fixed_point.multiplier_and_shift(np.array([a, b], float) / common)
        op = ops.Add(subtract=operator.code == "SUB", rounding="double")
        constants = factor(common / (2**ADD_HEADROOM * float(grid.scale)))
        constants |= {"input_multipliers": multipliers, "input_shifts": shifts}
    constants["clamp"] = fused_clamp(grid, None if is_matrix else operator.options)
    context.finish(y, context.emit(y, op, inputs, constants, grid))


def reduce(context: Context, operator: Operator) -> None:
    """MEAN and REDUCE_MAX."""
    x = operator.inputs[0]
    (y,), name, rank = operator.outputs, context.read(x), len(x.shape)
    listed = context.values(operator.inputs[1]).ravel()[: 2 * rank].tolist()
    axes = sorted({range(rank)[axis] for axis in listed})
    count, grid = math.prod(x.shape[axis] for axis in axes), context.grid(y)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if operator.code == "REDUCE_MAX":
        rest = [axis for axis in range(rank) if axis not in axes]
        groups = [rest[:1], [], axes, rest[1:]]
        name = context.emit_all(y, layout.merge_axes(x.shape, groups), name)
        name = context.emit(y, ops.MaxPool(Window((1, count))), [name])
        kept = layout.merged_shape(kept, groups)
    else:
        constants = mean_factor(context.grids[name].scale, grid.scale, count)
        constants["clamp"] = fused_clamp(grid, None)
        name = context.emit(y, ops.Mean(tuple(axes), rounding="double"), [name], constants, grid)
    context.finish(y, context.emit_all(y, layout.reshape(kept, y.shape), name))


def mean_factor(in_scale: Any, out_scale: Any, count: int) -> ops.Constants:
    multiplier, shift = map(
        int, fixed_point.multiplier_and_shift(float(in_scale) / float(out_scale))
    )
    extra = min(count.bit_length() - 1, 32, 62 - shift)
    return {
        "multiplier": np.int32((multiplier << extra) // count),
        "shift": np.int32(shift + extra),
    }


def softmax(context: Context, operator: Operator) -> None:
    (x,), (y,), beta = operator.inputs, operator.outputs, operator.options.beta
    name, grid = context.read(x), context.grid(y)
    if grid.zero_point != LOWEST or abs(grid.scale * 256 - 1) > 1e-3:
        raise UnsupportedOpError("its output does not have the scale 1/256 from the lowest code")
    constants = {"exponentials": _exponentials(beta * float(context.grids[name].scale))}
    context.finish(y, context.emit(y, ops.Softmax(beta), [name], constants, grid))


def _exponentials(step: float) -> np.ndarray:
    """`2^31 * exp(-step * d)` for d in 0..255, with every rounding of the fixed-point kernel."""

    def fixed(real: float) -> int:
        return round(real * 2**31)

    if not step * 2**26 > 1:
        raise ValueError("a softmax's beta times its input scale is too small")
    fraction, exponent = math.frexp(min(step * 2**26, 2**31 - 1))
    distance = np.arange(256, dtype=np.int64)
    in_reach = distance <= (31 << 26) >> exponent
    argument = high_product(-distance * in_reach << exponent, math.floor(fraction * 2**31 + 0.5))
    # A Taylor series around -1/8 serves the last quarter; each bit above that is one factor.
    quarter = argument % 2**24 - 2**24
    t = 32 * quarter + 2**28
    square = high_product(t, t)
    series = t + shift_away(
        high_product(
            shift_away(high_product(square, square), 2) + high_product(square, t), fixed(1 / 3)
        )
        + square,
        1,
    )
    result = fixed(math.exp(-1 / 8)) + high_product(fixed(math.exp(-1 / 8)), series)
    for power in range(-2, 5):
        scaled = high_product(result, fixed(math.exp(-(2.0**power))))
        result = np.where((quarter - argument) >> (26 + power) & 1, scaled, result)
    return (np.where(argument == 0, 2**31 - 1, result) * in_reach).astype(np.int32)
