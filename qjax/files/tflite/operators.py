"""Each op of the graph as built-in operators that LiteRT and tflite-micro both have.

The numbers beside the operators are the versions in which they came to take int8.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.files.tflite.flatbuffer import Scales, Writer
from qjax.files.tflite.tables import write_table
from qjax.files.tflite.tensors import Activation
from qjax.integer import ops
from qjax.integer.grid import HIGHEST, LOWEST
from qjax.kernels.windows import Window

_FUSED = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_MAX_CONCAT_INPUTS = 10  # In tflite-micro.


Inputs = Sequence[Activation]


@functools.singledispatch
def write_op(op: ops.Op, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    raise NotImplementedError(type(op))


@write_op.register
def _dense(op: ops.Dense, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    inputs = [xs[0].index, *_weights_and_bias(writer, c, c["weights"].T, 0, xs[0], y)]
    _clamped(
        writer, c, y, "FULLY_CONNECTED", 5, inputs, "FullyConnected", keepNumDims=len(y.shape) != 2
    )


@write_op.register
def _conv(
    op: ops.Conv | ops.ScaledSum, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation
) -> None:
    (x,), window, weights = xs, op.window, c["weights"]
    if isinstance(op, ops.ScaledSum):  # LiteRT's own mean and average pool round in several ways.
        weights = np.broadcast_to(weights, (*window.size, 1, len(weights)))
    source, fields = _windowed(writer, window, x, y, x.grid.zero_point)
    fields |= {"dilationHFactor": window.dilation[0], "dilationWFactor": window.dilation[1]}
    if weights.shape[2] == 1 and (x.shape[3] > 1 or y.shape[3] == 1):
        inputs = [source, *_weights_and_bias(writer, c, weights.transpose(2, 0, 1, 3), 3, x, y)]
        fields["depthMultiplier"] = y.shape[3] // x.shape[3]
        _clamped(writer, c, y, "DEPTHWISE_CONV_2D", 3, inputs, "DepthwiseConv2D", **fields)
    else:
        inputs = [source, *_weights_and_bias(writer, c, weights.transpose(3, 0, 1, 2), 0, x, y)]
        version = 3 if weights.shape[2] == x.shape[3] else 6
        _clamped(writer, c, y, "CONV_2D", version, inputs, "Conv2D", **fields)


@write_op.register
def _binary(op: ops.Binary, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    name = ("Sub" if op.subtract else "Add") if isinstance(op, ops.Add) else "Mul"
    _clamped(writer, c, y, name.upper(), 2, [x.index for x in xs], name)


@write_op.register
def _table(op: ops.Table, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    write_table(writer, c, xs[0], y)


@write_op.register
def _max_pool(op: ops.MaxPool, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    source, fields = _windowed(writer, op.window, xs[0], y, LOWEST)
    fields["filterHeight"], fields["filterWidth"] = op.window.size
    writer.operator("MAX_POOL_2D", 2, [source], y.index, "Pool2D", **fields)


@write_op.register
def _pad(op: ops.Pad, writer: Writer, c: ops.Constants, xs: Inputs, y: Activation) -> None:
    inputs = [xs[0].index, writer.constant(f"{y.name}:widths", op.widths)]
    if c["value"] == y.grid.zero_point:
        writer.operator("PAD", 2, inputs, y.index, "Pad")
    else:
        value = writer.constant(f"{y.name}:value", np.int8(c["value"]), y.scales)
        writer.operator("PADV2", 2, [*inputs, value], y.index, "PadV2")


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


def _weights_and_bias(
    writer: Writer, c: ops.Constants, weights: np.ndarray, axis: int, x: Activation, y: Activation
) -> list[int]:
    return [
        writer.constant(f"{y.name}:weights", weights, Scales(c["weight_scale"], axis=axis)),
        writer.constant(f"{y.name}:bias", c["bias"], Scales(c["weight_scale"] * x.grid.scale)),
    ]


def _windowed(
    writer: Writer, window: Window, x: Activation, y: Activation, fill: Any
) -> tuple[int, dict[str, Any]]:
    """The input and the options of an operator with a window, which pads only as SAME or VALID."""
    fields = {"strideH": window.strides[0], "strideW": window.strides[1]}
    extents = [window.extent(0), window.extent(1)]
    for mode in ("VALID", "SAME"):
        if (
            tuple(jax.lax.padtype_to_pads(x.shape[1:3], extents, window.strides, mode))
            == window.padding
        ):
            return x.index, fields | {"padding": getattr(schema.Padding, mode)}
    sizes = {axis + 1: x.shape[axis + 1] + sum(window.padding[axis]) for axis in (0, 1)}
    padded = dataclasses.replace(x, name=y.name).resized(sizes).declare(writer, ":padded")
    _pad(ops.Pad(((0, 0), *window.padding, (0, 0))), writer, {"value": fill}, [x], padded)
    return padded.index, fields | {"padding": schema.Padding.VALID}


def _clamped(
    writer: Writer,
    c: ops.Constants,
    y: Activation,
    code: str,
    version: int,
    inputs: Sequence[int],
    options: str,
    **fields: Any,
) -> None:
    """An operator and its clamp, which is fused if a built-in activation has the same bounds."""
    write: Callable[..., int] = functools.partial(writer.operator, code, version, inputs, **fields)
    for name, bounds in _FUSED.items():
        steps = np.array(bounds) / y.grid.scale + y.grid.zero_point
        # Runtimes find the bounds' codes in different ways, so a near tie will not do.
        if np.all(np.abs(steps.clip(LOWEST, HIGHEST) - c["clamp"]) < 0.499):
            activation = getattr(schema.ActivationFunctionType, name)
            write(y.index, options, fusedActivationFunction=activation)
            return
    source = write(y.declare(writer, ":unclamped").index, options)
    targets = (y.declare(writer, ":floored"), y)
    for name, bound, target in zip(("MAXIMUM", "MINIMUM"), c["clamp"], targets, strict=True):
        limit = writer.constant(f"{y.name}:{name.lower()}", bound, y.scales)
        source = writer.operator(name, 2, [source, limit], target.index, "MaximumMinimum")
