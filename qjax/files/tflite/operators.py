"""Each op of the graph as built-in operators that LiteRT and tflite-micro both have.

The numbers beside the operators are the versions in which they came to take int8.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from qjax.errors import UnsupportedOpError
from qjax.files.tflite.flatbuffer import Scales, Writer
from qjax.files.tflite.fusing import windowed, write_clamped, write_pad
from qjax.files.tflite.tables import write_table
from qjax.files.tflite.tensors import Activation
from qjax.files.tflite.wide_tables import write_wide_table
from qjax.files.windows import as_convolution
from qjax.integer import ops
from qjax.kernels.windows import Window

_MAX_CONCAT_INPUTS = 10  # In tflite-micro.


Inputs = Sequence[Activation]


@functools.singledispatch
def write_op(op: ops.Op, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    raise UnsupportedOpError(f"{y.name!r} is a {type(op).__name__}, which has no LiteRT form.")


@write_op.register
def _dense(op: ops.Dense, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    inputs = [xs[0].index, *_weights_and_bias(writer, c, c["weights"].T, 0, xs[0], y)]
    write_clamped(
        writer, c, y, "FULLY_CONNECTED", 5, inputs, "FullyConnected", keepNumDims=len(y.shape) != 2
    )


@write_op.register
def _dense16(op: ops.Dense16, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    """As a convolution: LiteRT's FULLY_CONNECTED rounds int16 as no other runtime does."""
    rows = math.prod(y.shape[:-1])
    free = -1 if -1 in y.signature else rows
    image, result = (
        end.reshaped((1, rows, 1, end.shape[-1]), (1, free, 1, end.shape[-1])) for end in (xs[0], y)
    )
    image = dataclasses.replace(image, name=y.name).declare(writer, ":rows")
    result = result.declare(writer, ":image")
    _reshape(ops.Reshape(image.signature), writer, {}, xs, image)
    _conv(
        ops.Conv(Window((1, 1))),
        writer,
        {**c, "weights": c["weights"][None, None]},
        [image],
        result,
    )
    _reshape(
        ops.Reshape(y.signature if y.signature.count(-1) < 2 else y.shape), writer, {}, [result], y
    )


@write_op.register
def _conv(
    op: ops.Conv | ops.ScaledSum, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation
) -> None:
    """Sums too: LiteRT's own mean and average pool round in several ways."""
    (x,), window, weights = xs, op.window, as_convolution(op, c["weights"])
    source, fields = windowed(writer, window, x, y, x.grid.zero_point)
    fields |= {"dilationHFactor": window.dilation[0], "dilationWFactor": window.dilation[1]}
    if weights.shape[2] == 1 and (x.shape[3] > 1 or y.shape[3] == 1):
        inputs = [source, *_weights_and_bias(writer, c, weights.transpose(2, 0, 1, 3), 3, x, y)]
        fields["depthMultiplier"] = y.shape[3] // x.shape[3]
        write_clamped(writer, c, y, "DEPTHWISE_CONV_2D", 3, inputs, "DepthwiseConv2D", **fields)
    else:
        inputs = [source, *_weights_and_bias(writer, c, weights.transpose(3, 0, 1, 2), 0, x, y)]
        version = 3 if weights.shape[2] == x.shape[3] else 6
        write_clamped(writer, c, y, "CONV_2D", version, inputs, "Conv2D", **fields)


@write_op.register
def _add(
    op: ops.Add | ops.Add16, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation
) -> None:
    name = "Sub" if op.subtract else "Add"
    # LiteRT has an older int16 kernel for powers of two, which rounds in another way.
    fields = {"potScaleInt16": False} if isinstance(op, ops.Add16) else {}
    write_clamped(writer, c, y, name.upper(), 2, [x.index for x in xs], name, **fields)


@write_op.register
def _mul(
    op: ops.Mul | ops.Mul16, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation
) -> None:
    is_matrix = isinstance(op, ops.MatMul | ops.MatMul16)
    code, options = ("BATCH_MATMUL", "BatchMatMul") if is_matrix else ("MUL", "Mul")
    write_clamped(writer, c, y, code, 2, [x.index for x in xs], options)


@write_op.register
def _rescale(op: ops.Rescale, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    write_clamped(writer, c, y, "QUANTIZE", 2, [xs[0].index], None)


@write_op.register
def _lookup(op: ops.Lookup, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    rows = writer.constant(f"{y.name}:codes", c["codes"], y.scales)
    writer.operator("GATHER", 2, [rows, xs[0].index], y.index, "Gather")


@write_op.register
def _table16(op: ops.Table16, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    write_wide_table(writer, c["entries"], xs[0], y)


@write_op.register
def _table(op: ops.Table, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    write_table(writer, c, xs[0], y)


@write_op.register
def _max_pool(op: ops.MaxPool, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    source, fields = windowed(writer, op.window, xs[0], y, np.iinfo(y.grid.dtype).min)
    fields["filterHeight"], fields["filterWidth"] = op.window.size
    writer.operator("MAX_POOL_2D", 2, [source], y.index, "Pool2D", **fields)


@write_op.register
def _pad(op: ops.Pad, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    write_pad(writer, op.widths, c["value"], xs[0], y)


@write_op.register
def _concat(op: ops.Concat, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    while len(xs) > _MAX_CONCAT_INPUTS:
        first, rest = xs[:_MAX_CONCAT_INPUTS], xs[_MAX_CONCAT_INPUTS:]
        part = y.resized({op.axis: sum(x.shape[op.axis] for x in first)})
        xs = [part.declare(writer, f":part{len(rest)}"), *rest]
        _concat(op, writer, c, first, xs[0])
    inputs = [x.index for x in xs]
    writer.operator("CONCATENATION", 2, inputs, y.index, "Concatenation", axis=op.axis)


@write_op.register
def _reshape(op: ops.Reshape, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    shape = writer.constant(f"{y.name}:shape", op.shape)
    writer.operator("RESHAPE", 1, [xs[0].index, shape], y.index)


@write_op.register
def _transpose(
    op: ops.Transpose, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation
) -> None:
    order = writer.constant(f"{y.name}:permutation", op.permutation)
    writer.operator("TRANSPOSE", 2, [xs[0].index, order], y.index, "Transpose")


@write_op.register
def _slice(op: ops.Slice, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    parts = dict(zip(("begin", "end", "strides"), zip(*op.slices, strict=True), strict=True))
    inputs = [writer.constant(f"{y.name}:{k}", [v or 0 for v in part]) for k, part in parts.items()]
    masks = {
        f"{key}Mask": sum(1 << axis for axis, bound in enumerate(parts[key]) if bound is None)
        for key in ("begin", "end")
    }
    writer.operator("STRIDED_SLICE", 2, [xs[0].index, *inputs], y.index, "StridedSlice", **masks)


@write_op.register
def _constant(
    op: ops.Constant, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation
) -> None:
    writer.fill(y.index, c["codes"])


@write_op.register
def _mean(op: ops.Mean, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    axes = writer.constant(f"{y.name}:axes", op.axes)
    writer.operator("MEAN", 2, [xs[0].index, axes], y.index, "Reducer", keepDims=True)


@write_op.register
def _average_pool(
    op: ops.AveragePool, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation
) -> None:
    source, fields = windowed(writer, op.window, xs[0], y, 0)
    fields["filterHeight"], fields["filterWidth"] = op.window.size
    write_clamped(writer, c, y, "AVERAGE_POOL_2D", 2, [source], "Pool2D", **fields)


@write_op.register
def _softmax(op: ops.Softmax, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    writer.operator("SOFTMAX", 2, [xs[0].index], y.index, "Softmax", beta=op.beta)


def _weights_and_bias(
    writer: Writer, c: ops.Constants, weights: np.ndarray, axis: int, x: Activation, y: Activation
) -> list[int]:
    bias_scales = Scales(c["weight_scale"] * x.grid.scale)
    return [
        writer.constant(f"{y.name}:weights", weights, Scales(c["weight_scale"], axis=axis)),
        writer.constant(f"{y.name}:bias", c["bias"], bias_scales, wide=x.grid.bits == 16),
    ]
