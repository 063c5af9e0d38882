"""Each op of the graph as ONNX operators. Every writer returns the name of its codes."""

import functools
from collections.abc import Sequence

import numpy as np

from qjax.errors import UnsupportedOpError
from qjax.files.onnx import rounding, wide, windows
from qjax.files.onnx.builder import Builder, Tensor, carried, unsigned
from qjax.files.onnx.softmax import write_softmax
from qjax.files.windows import reduced_axes
from qjax.integer import ops
from qjax.integer.ops.elementwise import ADD_HEADROOM

SUPPORT = dict.fromkeys(ops.NAMES, "")
_ZERO = unsigned(0)
_BEYOND = np.iinfo(np.int64).max

Inputs = Sequence[Tensor]


@functools.singledispatch
def write_op(op: ops.Op, add: Builder, site: ops.Site, xs: Inputs) -> str:
    raise UnsupportedOpError(f"{add.scope!r} is a {type(op).__name__}, which has no ONNX form.")


@write_op.register
def _dense(op: ops.Dense, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return _weighted(op, add, site, xs[0])


@write_op.register
def _conv(op: ops.Conv | ops.ScaledSum, add: Builder, site: ops.Site, xs: Inputs) -> str:
    (x,), c = xs, site.constants
    if op.rounding != "portable" or isinstance(op, ops.Weighted16):
        return _weighted(op, add, site, x)
    weights, fields = windows.kernel(op, c["weights"], x)
    output = np.float32(site.output.scale), unsigned(site.output.zero_point)
    operands = *x.quantized, weights, c["weight_scale"], _ZERO, *output, c["bias"]
    return windows.over_image(add, "QLinearConv", *operands, **fields)


def _weighted(op: ops.Weighted, add: Builder, site: ops.Site, x: Tensor) -> str:
    c = site.constants

    def products(codes: str, zero_point: np.ndarray) -> str:
        if not isinstance(op, ops.Conv | ops.ScaledSum):
            return add("MatMulInteger", codes, unsigned(c["weights"]), zero_point, _ZERO)
        weights, fields = windows.kernel(op, c["weights"], x)
        return windows.over_image(add, "ConvInteger", codes, weights, zero_point, _ZERO, **fields)

    if not isinstance(op, ops.Weighted16):
        sums = add("Add", products(x.name, x.zero_point), c["bias"])
        return rounding.requantize(add, op, site, sums)
    factor = c["numerator"] / c["divisor"].astype(np.float64)
    axes = reduced_axes(op.window, x.shape) if isinstance(op, ops.ScaledSum) else None
    if axes is None:
        return wide.scaled(add, wide.by_bytes(add, x.name, products), factor, factor * c["bias"])

    def sum_rows(xs: Inputs) -> str:
        sums = windows.reduce(add, "ReduceSum", xs[0].name, axes)
        return wide.scaled(add, sums, factor * c["weights"], factor * c["bias"])

    return wide.squeezed(add, [x], sum_rows)


@write_op.register
def _matmul(op: ops.MatMul, add: Builder, site: ops.Site, xs: Inputs) -> str:
    sums = add("MatMulInteger", *(x.name for x in xs), *(x.zero_point for x in xs))
    return rounding.requantize(add, op, site, sums)


@write_op.register
def _wide(
    op: ops.Add16 | ops.Mul16 | ops.Rescale | ops.Table16, add: Builder, site: ops.Site, xs: Inputs
) -> str:
    return wide.squeezed(add, xs, functools.partial(wide.write, op, add, site))


@write_op.register
def _add(op: ops.Add, add: Builder, site: ops.Site, xs: Inputs) -> str:
    operator, c = "Sub" if op.subtract else "Add", site.constants
    if op.rounding == "portable":  # It has no ties, so the form that runtimes fuse is exact.
        total = add(operator, *(add("DequantizeLinear", *x.quantized) for x in xs))
        scale, zero_point = site.output
        return add("QuantizeLinear", total, np.float32(scale), unsigned(zero_point))
    widened = [add("Mul", rounding.centre(add, x), np.int32(2**ADD_HEADROOM)) for x in xs]
    terms = zip(widened, c["input_multipliers"], c["input_shifts"], strict=True)
    total = add(operator, *(rounding.round_twice(add, *term) for term in terms))
    return rounding.requantize(add, op, site, add.cast(total, np.int32))


@write_op.register
def _mul(op: ops.Mul, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return rounding.requantize(add, op, site, add("Mul", *(rounding.centre(add, x) for x in xs)))


@write_op.register
def _mean(op: ops.Mean, add: Builder, site: ops.Site, xs: Inputs) -> str:
    sums = windows.reduce(add, "ReduceSum", rounding.centre(add, xs[0]), op.axes)
    return rounding.requantize(add, op, site, sums)


@write_op.register
def _average_pool(op: ops.AveragePool, add: Builder, site: ops.Site, xs: Inputs) -> str:
    (x,), (_, height, width, channels) = xs, xs[0].shape
    ones = np.ones((channels, 1, *op.window.size), np.uint8)
    fields = windows.fields_of(op.window) | {"group": channels}
    sums = windows.over_image(add, "ConvInteger", x.name, ones, _ZERO, **fields)
    counts = op.counts(height, width)
    means = add("Div", add("Add", sums, add("Mul", add("Sign", sums), counts // 2)), counts)
    return rounding.to_codes(add, add.cast(means, np.float32), 0)


@write_op.register
def _max_pool(op: ops.MaxPool, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return windows.max_pool(add, xs[0], op.window)


@write_op.register
def _table(op: ops.Table, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return add.look_up(unsigned(site.constants["entries"]), add.cast(xs[0].name, np.int32))


@write_op.register
def _softmax(op: ops.Softmax, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return write_softmax(add, xs[0], site.constants["exponentials"])


@write_op.register
def _constant(op: ops.Constant, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return add.constant(carried(site.constants["codes"], site.output))


@write_op.register
def _lookup(op: ops.Lookup, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return add("Gather", unsigned(site.constants["codes"]), xs[0].name)


@write_op.register
def _reshape(op: ops.Reshape, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return add("Reshape", xs[0].name, np.array(op.shape, np.int64), allowzero=int(0 in op.shape))


@write_op.register
def _transpose(op: ops.Transpose, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return add("Transpose", xs[0].name, perm=op.permutation) if op.permutation else xs[0].name


@write_op.register
def _slice(op: ops.Slice, add: Builder, site: ops.Site, xs: Inputs) -> str:
    rows = []
    for axis, (start, stop, step) in enumerate(op.slices):
        if step < 0 and (start or 0) < -xs[0].shape[axis]:  # ONNX would keep the first element.
            start = stop = 0
        first, last = (0, _BEYOND) if step > 0 else (-1, -_BEYOND)
        rows.append((first if start is None else start, last if stop is None else stop, axis, step))
    return add("Slice", xs[0].name, *np.array(rows, np.int64).T) if rows else xs[0].name


@write_op.register
def _concat(op: ops.Concat, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return add("Concat", *(x.name for x in xs), axis=op.axis)


@write_op.register
def _pad(op: ops.Pad, add: Builder, site: ops.Site, xs: Inputs) -> str:
    widths = np.array(op.widths, np.int64).T.ravel()
    return add("Pad", xs[0].name, widths, carried(site.constants["value"], site.output))
