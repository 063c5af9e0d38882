"""Reading the operators that have weights or windows."""

import math
from typing import Any

import jax
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import UnsupportedOpError
from qjax.files.tflite.importing.context import Context, factor, fused_clamp
from qjax.files.tflite.parsing import Operator, Tensor
from qjax.integer import ops
from qjax.integer.grid import EVERY_CODE, HIGHEST, LOWEST
from qjax.integer.lifting import layout
from qjax.kernels.windows import Window

MAX_WINDOW = 2**14


def conv(context: Context, operator: Operator) -> None:
    (x, _, *bias), (window, weights, scales) = operator.inputs, read_kernel(context, operator)
    op = ops.Conv(window, rounding="double")
    name = _weighted(context, operator, op, context.read(x), weights, scales, *bias)
    context.finish(operator.outputs[0], name)


def read_kernel(context: Context, operator: Operator) -> tuple[Window, np.ndarray, np.ndarray]:
    """A convolution's window, its weights as HWIO, and their scales."""
    (x, kernel, *_), options = operator.inputs, operator.options
    order = (1, 2, 0, 3) if operator.code == "DEPTHWISE_CONV_2D" else (1, 2, 3, 0)
    weights, scales = _weights(context, kernel, order)
    dilation = (options.dilationHFactor, options.dilationWFactor)
    return _window(x, weights.shape[:2], options, dilation), weights, scales


def transpose_conv(context: Context, operator: Operator) -> None:
    """A convolution over the input spaced out, with the kernel mirrored."""
    (_, kernel, x, *bias), (y,) = operator.inputs, operator.outputs
    weights, scales = _weights(context, kernel, (1, 2, 3, 0))
    forward, config = _window(y, weights.shape[:2], operator.options), [(0, 0, 0)] * 4
    for axis, stride in enumerate(forward.strides):
        before = forward.size[axis] - 1 - forward.padding[axis][0]
        spaced = (x.shape[axis + 1] - 1) * stride + 1
        after = y.shape[axis + 1] + forward.size[axis] - 1 - before - spaced
        config[axis + 1] = (before, after, stride - 1)
    name = context.emit_all(y, layout.pad(x.shape, config), context.read(x))
    op = ops.Conv(Window(forward.size), rounding="double")
    context.finish(y, _weighted(context, operator, op, name, weights[::-1, ::-1], scales, *bias))


def fully_connected(context: Context, operator: Operator) -> None:
    (x, kernel, *bias), (y,) = operator.inputs, operator.outputs
    if operator.options and operator.options.weightsFormat:
        raise UnsupportedOpError("its weights are shuffled")
    weights, scales = _weights(context, kernel, (1, 0))
    keeps_axes = operator.options and operator.options.keepNumDims
    shape = (*(x if keeps_axes else y).shape[:-1], len(weights))
    name = context.emit_all(y, layout.reshape(x.shape, shape), context.read(x))
    op = ops.Dense(rounding="float64")
    context.finish(y, _weighted(context, operator, op, name, weights, scales, *bias))


def pool(context: Context, operator: Operator) -> None:
    (x,), (y,), options = operator.inputs, operator.outputs, operator.options
    window = _window(x, (options.filterHeight, options.filterWidth), options)
    name, limits = context.read(x), fused_clamp(context.grid(y), options)
    if operator.code == "MAX_POOL_2D":
        name = context.emit(y, ops.MaxPool(window), [name])
        if y.type == "INT16" and options.fusedActivationFunction:
            raise UnsupportedOpError("it has a fused activation")
        if y.type != "INT16" and limits.tolist() != [LOWEST, HIGHEST]:
            entries = EVERY_CODE.clip(*limits).astype(np.int8)
            name = context.emit(y, ops.Table(), [name], {"entries": entries})
    elif y.type == "INT8":
        name = context.emit(y, ops.AveragePool(window), [name], {"clamp": limits})
    elif window.padding == ((0, 0), (0, 0)):
        # Unsigned means round ties up. Twice the sum plus one, over twice the count, has no ties.
        grid, channels = context.grids[name], y.shape[3]
        context.file.spend(8 * channels)
        scales = np.full(channels, 0.5 / window.taps, np.float32)
        constants = factor(scales) | {
            "weights": np.full(channels, 2, np.int8),
            "bias": np.ones(channels, np.int32),
            "offset": np.full(channels, 1 - 2 * window.taps * int(grid.zero_point), np.int32),
            "weight_scale": scales,
            "clamp": limits,
        }
        name = context.emit(y, ops.ScaledSum(window, rounding="float64"), [name], constants)
    else:
        raise UnsupportedOpError("it pads uint8 codes")
    context.finish(y, name)


def _weights(
    context: Context, tensor: Any, order: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The codes less their zero point, with output channels last, and each channel's scale."""
    stored = context.constant(tensor)
    if stored.scale is None or stored.block_shape or stored.values.dtype not in (np.int8, np.uint8):
        raise UnsupportedOpError(f"its weights are {tensor.type}, or are not scaled by channel")
    codes, scales = stored.values.transpose(order), stored.scale.transpose(order)
    zero_point = np.asarray(stored.zero_point).transpose(order)
    if zero_point.min() < LOWEST or zero_point.max() > 255 or not codes.size:
        raise ValueError(f"{tensor.name!r} is empty, or has an impossible zero point")
    codes = codes - zero_point.astype(np.int16) if zero_point.any() else codes
    return codes, np.broadcast_to(scales.reshape(scales.shape[-1]), codes.shape[-1:])


def _weighted(
    context: Context,
    operator: Operator,
    op: ops.Weighted,
    name: str,
    weights: np.ndarray,
    scales: np.ndarray,
    bias_tensor: Tensor | None = None,
) -> str:
    (y,), source = operator.outputs, context.grids[name]
    grid, channels = context.grid(y), weights.shape[-1]
    bias = np.zeros(channels, np.int32) if bias_tensor is None else context.values(bias_tensor)
    if bias.dtype != np.int32:
        raise UnsupportedOpError(f"its bias is {bias.dtype}, not int32")
    bias = bias.reshape(channels)
    offset = bias - source.zero_point * weights.sum(tuple(range(weights.ndim - 1)), np.int32)
    if weights.min() < LOWEST or weights.max() > HIGHEST:
        name, weights = _split_weights(context, y, name, weights)
    # LiteRT's uint8 convolutions multiply these two scales in float32.
    product = source.scale * scales.astype(np.float32 if y.type == "UINT8" else np.float64)
    constants = factor(np.float64(product) / np.float64(grid.scale)) | {
        "weights": np.ascontiguousarray(weights, np.int8),
        "weight_scale": scales,
        "bias": bias,
        "offset": offset,
        "clamp": fused_clamp(grid, operator.options),
    }
    return context.emit(y, op, [name], constants, grid)


def _split_weights(
    context: Context, y: Tensor, name: str, weights: np.ndarray
) -> tuple[str, np.ndarray]:
    """Weights wider than int8, as parts that fit, each of which meets a copy of the input."""
    shape = context.shapes[name]
    copies = math.ceil(int(np.abs(weights).max()) / HIGHEST)
    parts = [(weights + index) // copies for index in range(copies)]
    grouped = (*shape[:-1], shape[-1] // weights.shape[-2], weights.shape[-2])
    name = context.emit_all(y, layout.reshape(shape, grouped), name)
    name = context.emit(y, ops.Concat(len(shape)), [name] * copies)
    name = context.emit_all(y, layout.reshape(grouped, (*shape[:-1], shape[-1] * copies)), name)
    return name, np.concatenate(parts, -2)


def _window(x: Any, size: Any, options: Any, dilation: tuple[int, int] = (1, 1)) -> Window:
    strides = (options.strideH, options.strideW)
    bare = Window((size[0], size[1]), strides, dilation=dilation)
    extents = [bare.extent(0), bare.extent(1)]
    if max(*extents, *strides) > MAX_WINDOW:
        raise UnsupportedOpError(f"its window or stride is longer than {MAX_WINDOW}")
    mode = "SAME" if options.padding == schema.Padding.SAME else "VALID"
    padding = jax.lax.padtype_to_pads(x.shape[1:3], extents, strides, mode)
    return Window(bare.size, strides, layout.pair(padding, None), dilation)
