"""Each op of the graph as operators of TOSA's base integer profile."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from qjax.files.refusing import INT8_OPS
from qjax.files.tosa import arithmetic, moves, softmax
from qjax.files.tosa.arithmetic import binary, clamp, requantize, widen
from qjax.files.tosa.block import MAX_WINDOW, PROPAGATE_NAN, Block, Tensor
from qjax.files.tosa.elements import element_of
from qjax.files.tosa.factors import MAX_CENTRED, Factor, factor_of, sum_bound
from qjax.integer import ops
from qjax.integer.graph import Shape
from qjax.integer.grid import LOWEST
from qjax.integer.ops.elementwise import ADD_HEADROOM
from qjax.kernels.windows import Window

Inputs = Sequence[Tensor]
_ACCUMULATOR = element_of(np.int32, "A sum").code
_WINDOW = f"window, stride and padding up to {MAX_WINDOW}"

SUPPORT: dict[type[ops.Op], str] = dict.fromkeys(INT8_OPS, "") | {
    ops.AveragePool: _WINDOW,
    ops.Conv: f"{_WINDOW}; one operator for each group, unless depthwise",
    ops.Dense: "an imported layer can be 1 step off, if `qjax.files.inexact` lists it",
    ops.MaxPool: f"{_WINDOW}, unless it covers its input",
    ops.ScaledSum: _WINDOW,
    ops.Softmax: f"rows of up to {softmax.MAX_LENGTH}",
}


@functools.singledispatch
def write_op(op: ops.Op, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    """Adds the operators of an op whose output has `shape`, and returns that output."""
    raise block.unsupported(f"there is no rule for {type(op).__name__}")


@write_op.register
def _dense(op: ops.Dense, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    rows, weights = math.prod(shape[:-1]), site.constants["weights"][None, None]
    x = moves.reshape(block, xs[0], (1, 1, rows, weights.shape[2]))
    y = _convolve(op, block, site, x, weights, Window((1, 1)), (1, 1, rows, shape[-1]))
    return moves.reshape(block, y, shape)


@write_op.register
def _conv(
    op: ops.Conv | ops.ScaledSum, block: Block, site: ops.Site, xs: Inputs, shape: Shape
) -> Tensor:
    weights = site.constants["weights"]
    if isinstance(op, ops.ScaledSum):
        weights = np.broadcast_to(weights, (*op.window.size, 1, len(weights)))
    return _convolve(op, block, site, xs[0], weights, op.window, shape)


def _convolve(
    op: ops.Weighted,
    block: Block,
    site: ops.Site,
    x: Tensor,
    weights: np.ndarray,
    window: Window,
    shape: Shape,
) -> Tensor:
    x, padding, strides = moves.fit_window(block, x, window)
    attributes = padding, strides, list(window.dilation), False, _ACCUMULATOR
    factor, bound = factor_of(op, site), sum_bound(op, site.constants)

    def write(code: str, x: Tensor, kernel: np.ndarray, channels: slice) -> Tensor:
        bias = site.constants["bias"][channels]
        inputs = [x, block.constant(kernel, np.int8), block.constant(bias, np.int32)]
        inputs += [block.constant([zero], np.int8) for zero in (int(site.inputs[0].zero_point), 0)]
        acc = block.operator(code, inputs, (*shape[:3], len(bias)), *attributes, dtype=np.int32)
        codes = requantize(
            block, acc, bound[channels], factor.part(channels), site.output.zero_point
        )
        return clamp(block, codes, site.constants["clamp"])

    depth, groups = weights.shape[2], x.shape[3] // weights.shape[2]
    if depth == 1 and groups > 1:
        return write("DEPTHWISE_CONV2D", x, weights.reshape(*window.size, groups, -1), slice(None))
    width, parts = shape[3] // groups, []
    for group in range(groups):
        part = moves.crop(block, x, (*x.shape[:3], depth), (0, 0, 0, group * depth))
        channels = slice(group * width, (group + 1) * width)
        parts.append(write("CONV2D", part, weights[..., channels].transpose(3, 0, 1, 2), channels))
    return moves.concat(block, parts, 3)


def _finish(op: ops.Accumulating, block: Block, site: ops.Site, acc: Tensor, bound: int) -> Tensor:
    codes = requantize(block, acc, bound, factor_of(op, site), site.output.zero_point)
    return clamp(block, codes, site.constants["clamp"])


@write_op.register
def _add(op: ops.Add, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    c, terms, bound = site.constants, [], 0
    for i, (x, grid) in enumerate(zip(xs, site.inputs, strict=True)):
        times = abs(int(c["coefficients"][i])) if op.rounding == "portable" else 2**ADD_HEADROOM
        term = widen(block, x, grid.zero_point, times)
        if op.rounding != "portable":  # These factors are at most 1/2.
            factor = Factor.of(c["input_multipliers"][i], c["input_shifts"][i], double=True)
            term, times = arithmetic.scale(block, term, factor, np.int32), times // 2
        terms.append(term)
        bound += MAX_CENTRED * times
    acc = binary(block, "SUB" if op.subtract else "ADD", terms[0], terms[1])
    return _finish(op, block, site, acc, bound)


@write_op.register
def _mul(op: ops.Mul, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    a, b = (widen(block, x, grid.zero_point) for x, grid in zip(xs, site.inputs, strict=True))
    return _finish(op, block, site, arithmetic.multiply(block, a, b), MAX_CENTRED**2)


@write_op.register
def _mean(op: ops.Mean, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    acc = moves.reduce(block, "REDUCE_SUM", widen(block, xs[0], site.inputs[0].zero_point), op.axes)
    return _finish(op, block, site, acc, MAX_CENTRED * math.prod(xs[0].shape[a] for a in op.axes))


@write_op.register
def _table(op: ops.Table, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return arithmetic.look_up(block, xs[0], site.constants["entries"])


@write_op.register
def _softmax(op: ops.Softmax, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return softmax.softmax(block, xs[0], site.constants["exponentials"])


@write_op.register
def _max_pool(op: ops.MaxPool, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    (x,), window = xs, op.window
    if window.size == x.shape[1:3] and not np.any(window.padding):
        return moves.reduce(block, "REDUCE_MAX", x, (1, 2))
    if _pads_a_whole_window(window):
        x = moves.pad(block, x, ((0, 0), *window.padding, (0, 0)), LOWEST)
        window = Window(window.size, window.strides)
    x, padding, strides = moves.fit_window(block, x, window)
    attributes = list(window.size), strides, padding, PROPAGATE_NAN
    return block.operator("MAX_POOL2D", [x], shape, *attributes)


@write_op.register
def _average_pool(
    op: ops.AveragePool, block: Block, site: ops.Site, xs: Inputs, shape: Shape
) -> Tensor:
    # TOSA divides by a reciprocal that is a little too large, which sends ties away from zero.
    if _pads_a_whole_window(op.window) or op.window.taps > 2**20:
        raise block.unsupported("a window holds nothing but padding, or over 2^20 values")
    x, padding, strides = moves.fit_window(block, xs[0], op.window)
    zero = block.constant([0], np.int8)
    attributes = list(op.window.size), strides, padding, _ACCUMULATOR
    y = block.operator("AVG_POOL2D", [x, zero, zero], shape, *attributes)
    return clamp(block, y, site.constants["clamp"])


def _pads_a_whole_window(window: Window) -> bool:
    return any(max(pair) >= size for pair, size in zip(window.padding, window.size, strict=True))


@write_op.register
def _constant(op: ops.Constant, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return block.constant(site.constants["codes"], np.int8)


@write_op.register
def _pad(op: ops.Pad, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return moves.pad(block, xs[0], op.widths, int(site.constants["value"]))


@write_op.register
def _concat(op: ops.Concat, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return moves.concat(block, xs, op.axis)


@write_op.register
def _reshape(op: ops.Reshape, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return moves.reshape(block, xs[0], shape)


@write_op.register
def _transpose(op: ops.Transpose, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return block.operator("TRANSPOSE", xs, shape, list(op.permutation)) if shape else xs[0]


@write_op.register
def _slice(op: ops.Slice, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    if 0 in shape:
        raise block.unsupported("its result is empty")
    pairs = zip(xs[0].shape, op.slices, strict=True)
    return moves.select(block, xs[0], [range(size)[slice(*bounds)] for size, bounds in pairs])
