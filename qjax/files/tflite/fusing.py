"""Padding and clamps: inside an operator where it has room for them, else as operators."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.files.tflite.flatbuffer import Writer
from qjax.files.tflite.tensors import Activation
from qjax.integer import ops
from qjax.kernels.windows import Window

FUSED_ACTIVATIONS = {
    "NONE": (-np.inf, np.inf),
    "RELU": (0, np.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
}


def windowed(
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
    write_pad(writer, ((0, 0), *window.padding, (0, 0)), fill, x, padded)
    return padded.index, fields | {"padding": schema.Padding.VALID}


def write_clamped(
    writer: Writer,
    c: ops.Constants,
    y: Activation,
    code: str,
    version: int,
    inputs: Sequence[int],
    options: str | None,
    **fields: Any,
) -> None:
    """An operator and its clamp. A built-in activation sets those of its bounds that it can."""
    limits, can_fuse = np.iinfo(y.grid.dtype), code not in ("BATCH_MATMUL", "QUANTIZE")
    choices = []
    for name, bounds in FUSED_ACTIVATIONS.items() if can_fuse else [("NONE", (-np.inf, np.inf))]:
        steps = (np.array(bounds) / y.grid.scale + y.grid.zero_point).clip(limits.min, limits.max)
        # Runtimes find the bounds' codes in different ways, so a near tie will not do.
        meets = np.abs(steps - c["clamp"]) < 0.499
        if np.all(meets | np.isinf(bounds)):
            choices.append((name, np.flatnonzero(~meets)))
    name, left = min(choices, key=lambda choice: len(choice[1]))
    if can_fuse:
        fields["fusedActivationFunction"] = getattr(schema.ActivationFunctionType, name)
    targets = [*(y.declare(writer, (":unclamped", ":floored")[end]) for end in left), y]
    source = writer.operator(code, version, inputs, targets[0].index, options, **fields)
    for end, target in zip(left, targets[1:], strict=True):
        name = ("MAXIMUM", "MINIMUM")[end]
        limit = writer.constant(f"{y.name}:{name.lower()}", c["clamp"][end], y.scales)
        source = writer.operator(name, 2, [source, limit], target.index, "MaximumMinimum")


def write_pad(writer: Writer, widths: Any, value: Any, x: Activation, y: Activation) -> None:
    inputs = [x.index, writer.constant(f"{y.name}:widths", widths)]
    if value == y.grid.zero_point:
        writer.operator("PAD", 2, inputs, y.index, "Pad")
    else:
        fill = writer.constant(f"{y.name}:value", np.asarray(value, y.grid.dtype), y.scales)
        writer.operator("PADV2", 2, [*inputs, fill], y.index, "PadV2")
