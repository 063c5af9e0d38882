"""Each op of the graph as operators of TOSA's integer profile."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from qjax.files.tosa import arithmetic, convolving, moves, softmax, wide
from qjax.files.tosa.arithmetic import binary, clamp, requantize, widen
from qjax.files.tosa.block import MAX_WINDOW, PROPAGATE_NAN, Block, Tensor
from qjax.files.tosa.elements import element_of
from qjax.files.tosa.factors import MAX_CENTRED, MAX_WIDE, Factor, factor_of
from qjax.files.windows import as_convolution, pads_a_whole_window, reduced_axes
from qjax.integer import ops
from qjax.integer.graph import Shape
from qjax.integer.ops.elementwise import ADD_HEADROOM
from qjax.kernels.windows import Window

Inputs = Sequence[Tensor]
_ACCUMULATOR = element_of(np.int32, "A sum").code
_WINDOW = f"window, stride and padding up to {MAX_WINDOW}"
_MAX_ROW = 2**16  # Of one channel, that is summed as a dense layer. NPUs take no more.
_WIDE_SUM = "results that stay within 65,536 times the range of the output, for any input"
_SUM = f"{_WINDOW}, or whole rows of one channel up to {_MAX_ROW}"

SUPPORT: dict[type[ops.Op], str] = dict.fromkeys(ops.NAMES, "") | {
    ops.AveragePool: _WINDOW,
    ops.Conv: f"{_WINDOW}; one operator for each group, unless depthwise",
    ops.Conv16: f"{_WINDOW}; {_WIDE_SUM}",
    ops.Dense16: _WIDE_SUM,
    ops.MatMul16: _WIDE_SUM,
    ops.ScaledSum16: f"{_SUM}; {_WIDE_SUM}",
    ops.Dense: "an imported layer can be 1 step off, if `qjax.files.inexact` lists it",
    ops.MaxPool: f"{_WINDOW}, unless it covers whole rows",
    ops.ScaledSum: _SUM,
    ops.Softmax: f"rows of up to {softmax.MAX_LENGTH}",
}


@functools.singledispatch
def write_op(op: ops.Op, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    """Adds the operators of an op whose output has `shape`, and returns that output."""
    raise block.unsupported(f"it is a {type(op).__name__}")


@write_op.register
def _dense(op: ops.Dense, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return convolving.dense(op, block, site, xs[0], site.constants["weights"], shape)


@write_op.register
def _conv(
    op: ops.Conv | ops.ScaledSum, block: Block, site: ops.Site, xs: Inputs, shape: Shape
) -> Tensor:
    (x,), weights = xs, as_convolution(op, site.constants["weights"])
    sums_rows = isinstance(op, ops.ScaledSum) and reduced_axes(op.window, x.shape) == (2,)
    if sums_rows and shape[3] == 1 and op.window.taps <= _MAX_ROW:
        return convolving.dense(op, block, site, x, weights.reshape(-1, 1), shape)
    return convolving.convolve(op, block, site, x, weights, op.window, shape)


def _finish(op: ops.Accumulating, block: Block, site: ops.Site, acc: Tensor, bound: int) -> Tensor:
    codes = requantize(block, acc, bound, factor_of(op, site), site.output)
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
def _matmul(
    op: ops.MatMul | ops.MatMul16, block: Block, site: ops.Site, xs: Inputs, shape: Shape
) -> Tensor:
    count, terms, c = math.prod(shape[:2]), xs[0].shape[3], site.constants
    inputs = [moves.reshape(block, x, (count, *x.shape[2:])) for x in xs]
    inputs += [block.constant([grid.zero_point], grid.dtype) for grid in site.inputs]
    sums = np.int32 if isinstance(op, ops.MatMul) else np.int64
    acc = block.operator("MATMUL", inputs, (count, *shape[2:]), dtype=sums)
    if isinstance(op, ops.MatMul):
        return moves.reshape(block, _finish(op, block, site, acc, MAX_CENTRED**2 * terms), shape)
    factor = wide.ONE * (c["shift"] <= 32), wide.ONE_SHIFT + c["shift"]
    codes = wide.from_int48(block, acc, MAX_WIDE**2 * terms, *factor)
    return moves.reshape(block, clamp(block, codes, c["clamp"]), shape)


@write_op.register
def _elementwise16(
    op: ops.Add16 | ops.Mul16 | ops.Rescale | ops.Table16,
    block: Block,
    site: ops.Site,
    xs: Inputs,
    shape: Shape,
) -> Tensor:
    operands = [moves.along_channels(block, x, shape) for x in xs]
    return moves.reshape(block, wide.elementwise(op, block, site, *operands), shape)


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
    if (axes := reduced_axes(window, x.shape)) is not None:
        return moves.reduce(block, "REDUCE_MAX", x, axes)
    if pads_a_whole_window(window):
        x = moves.pad(block, x, ((0, 0), *window.padding, (0, 0)), np.iinfo(x.element.dtype).min)
        window = Window(window.size, window.strides)
    x, padding, strides = moves.fit_window(block, x, window)
    attributes = list(window.size), strides, padding, PROPAGATE_NAN
    return block.operator("MAX_POOL2D", [x], shape, *attributes)


@write_op.register
def _average_pool(
    op: ops.AveragePool, block: Block, site: ops.Site, xs: Inputs, shape: Shape
) -> Tensor:
    # TOSA divides by a reciprocal that is a little too large, which sends ties away from zero.
    if pads_a_whole_window(op.window) or op.window.taps > 2**20:
        raise block.unsupported("a window holds nothing but padding, or over 2^20 values")
    x, padding, strides = moves.fit_window(block, xs[0], op.window)
    zero = block.constant([0], np.int8)
    attributes = list(op.window.size), strides, padding, _ACCUMULATOR
    y = block.operator("AVG_POOL2D", [x, zero, zero], shape, *attributes)
    return clamp(block, y, site.constants["clamp"])


@write_op.register
def _constant(op: ops.Constant, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    return block.constant(site.constants["codes"], site.output.dtype)


@write_op.register
def _lookup(op: ops.Lookup, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    codes = site.constants["codes"]
    table = block.constant(codes.reshape(1, len(codes), -1), np.int8)
    indices = moves.reshape(block, xs[0], (1, math.prod(xs[0].shape)))
    indices = arithmetic.clip(block, indices, 0, len(codes) - 1)  # GATHER does not check them.
    rows = block.operator("GATHER", [table, indices], (*indices.shape, table.shape[2]))
    return moves.reshape(block, rows, shape)


@write_op.register
def _pad(op: ops.Pad, block: Block, site: ops.Site, xs: Inputs, shape: Shape) -> Tensor:
    x, widths = xs[0], op.widths
    if shape[-1:] == x.shape[-1:] == (1,):
        x, widths = moves.along_channels(block, x, shape), (widths[-1], *widths[:-1])
    return moves.reshape(block, moves.pad(block, x, widths, int(site.constants["value"])), shape)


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
    x, indices = xs[0], [range(size)[slice(*bounds)] for size, bounds in pairs]
    if x.shape[-1:] == (1,):
        x, indices = moves.along_channels(block, x, shape), [indices[-1], *indices[:-1]]
    return moves.reshape(block, moves.select(block, x, indices), shape)
