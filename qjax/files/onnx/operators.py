"""Each op of the graph as ONNX operators. Every writer returns the name of its uint8 codes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.errors import UnsupportedOpError
from qjax.files.onnx import rounding
from qjax.files.onnx.builder import Builder, Operand, Tensor, unsigned
from qjax.files.onnx.softmax import write_softmax
from qjax.files.refusing import INT8_OPS
from qjax.integer import ops
from qjax.integer.grid import LOWEST
from qjax.integer.ops.elementwise import ADD_HEADROOM
from qjax.kernels.windows import Window

SUPPORT = dict.fromkeys(INT8_OPS, "")
_ZERO = unsigned(0)
_BEYOND = np.iinfo(np.int64).max

Inputs = Sequence[Tensor]


@functools.singledispatch
def write_op(op: ops.Op, add: Builder, site: ops.Site, xs: Inputs) -> str:
    raise UnsupportedOpError(f"{add.scope!r} is a {type(op).__name__}, which has no ONNX form.")


@write_op.register
def _dense(op: ops.Dense, add: Builder, site: ops.Site, xs: Inputs) -> str:
    (x,), c = xs, site.constants
    sums = add("MatMulInteger", x.name, unsigned(c["weights"]), x.zero_point, _ZERO)
    return rounding.requantize(add, op, site, add("Add", sums, c["bias"]))


@write_op.register
def _conv(op: ops.Conv | ops.ScaledSum, add: Builder, site: ops.Site, xs: Inputs) -> str:
    (x,), c, weights = xs, site.constants, site.constants["weights"]
    if isinstance(op, ops.ScaledSum):
        weights = np.broadcast_to(weights, (*op.window.size, 1, len(weights)))
    fields = window_fields(op.window) | {"group": x.shape[3] // weights.shape[2]}
    weights = unsigned(weights).transpose(3, 2, 0, 1)
    if op.rounding != "portable":
        sums = _over_image(add, "ConvInteger", x.name, weights, x.zero_point, _ZERO, **fields)
        return rounding.requantize(add, op, site, add("Add", sums, c["bias"]))
    output = np.float32(site.output.scale), unsigned(site.output.zero_point)
    operands = *x.quantized, weights, c["weight_scale"], _ZERO, *output, c["bias"]
    return _over_image(add, "QLinearConv", *operands, **fields)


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
    axes = np.array(op.axes, np.int64)
    sums = add("ReduceSum", rounding.centre(add, xs[0]), axes, noop_with_empty_axes=1)
    return rounding.requantize(add, op, site, sums)


@write_op.register
def _average_pool(op: ops.AveragePool, add: Builder, site: ops.Site, xs: Inputs) -> str:
    (x,), (_, height, width, channels) = xs, xs[0].shape
    ones = np.ones((channels, 1, *op.window.size), np.uint8)
    fields = window_fields(op.window) | {"group": channels}
    sums = _over_image(add, "ConvInteger", x.name, ones, _ZERO, **fields)
    counts = op.counts(height, width)
    means = add("Div", add("Add", sums, add("Mul", add("Sign", sums), counts // 2)), counts)
    return rounding.to_codes(add, add.cast(means, np.float32), 0)


@write_op.register
def _max_pool(op: ops.MaxPool, add: Builder, site: ops.Site, xs: Inputs) -> str:
    source, fields, padding = xs[0].name, window_fields(op.window), op.window.padding
    # ONNX Runtime refuses padding as wide as the window, and folds a Pad node into the pool. It
    # leaves alone one whose value is computed.
    if any(max(widths) >= size for widths, size in zip(padding, op.window.size, strict=True)):
        lowest = add("Mul", add("ReduceMin", source, keepdims=0), unsigned(LOWEST))
        source = add(
            "Pad",
            source,
            np.array(fields.pop("pads"), np.int64),
            lowest,
            np.array([1, 2], np.int64),
        )
    return _over_image(add, "MaxPool", source, **fields)


@write_op.register
def _table(op: ops.Table, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return add("Gather", unsigned(site.constants["entries"]), add.cast(xs[0].name, np.int32))


@write_op.register
def _softmax(op: ops.Softmax, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return write_softmax(add, xs[0], site.constants["exponentials"])


@write_op.register
def _constant(op: ops.Constant, add: Builder, site: ops.Site, xs: Inputs) -> str:
    return add.constant(unsigned(site.constants["codes"]))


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
    return add("Pad", xs[0].name, widths, unsigned(site.constants["value"]))


def window_fields(window: Window) -> dict[str, Any]:
    (top, bottom), (left, right) = window.padding
    return {
        "kernel_shape": window.size,
        "strides": window.strides,
        "dilations": window.dilation,
        "pads": (top, left, bottom, right),
    }


def _over_image(add: Builder, operator: str, x: Operand, *operands: Operand, **fields: Any) -> str:
    """ONNX's windows move over NCHW. Runtimes cancel the transposes between two of them."""
    y = add(operator, add("Transpose", x, perm=(0, 3, 1, 2)), *operands, **fields)
    return add("Transpose", y, perm=(0, 2, 3, 1))
