"""Operators that move a window over an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.files.onnx.builder import Builder, Operand, Tensor, carried, unsigned
from qjax.files.windows import as_convolution, pads_a_whole_window, reduced_axes
from qjax.integer import ops
from qjax.kernels.windows import Window


def fields_of(window: Window) -> dict[str, Any]:
    (top, bottom), (left, right) = window.padding
    return {
        "kernel_shape": window.size,
        "strides": window.strides,
        "dilations": window.dilation,
        "pads": (top, left, bottom, right),
    }


def kernel(
    op: ops.Conv | ops.ScaledSum, weights: np.ndarray, x: Tensor
) -> tuple[np.ndarray, dict[str, Any]]:
    """The weights and the fields of a convolution."""
    weights = as_convolution(op, weights)
    fields = fields_of(op.window) | {"group": x.shape[3] // weights.shape[2]}
    return unsigned(weights).transpose(3, 2, 0, 1), fields


def over_image(add: Builder, operator: str, x: Operand, *operands: Operand, **fields: Any) -> str:
    """ONNX's windows move over NCHW. Runtimes cancel the transposes between two of them."""
    y = add(operator, add("Transpose", x, perm=(0, 3, 1, 2)), *operands, **fields)
    return add("Transpose", y, perm=(0, 2, 3, 1))


def reduce(add: Builder, operator: str, x: str, axes: Sequence[int]) -> str:
    return add(operator, x, np.array(axes, np.int64)) if axes else x


def max_pool(add: Builder, x: Tensor, window: Window) -> str:
    if x.grid.bits <= 8:
        return _max_of_unsigned(add, x.name, window, unsigned(-128))
    if (axes := reduced_axes(window, x.shape)) is not None:
        return reduce(add, "ReduceMax", x.name, axes)
    # ONNX Runtime folds a Pad of zeros into the pool, which is right only if 0 is the lowest value.
    raised = add("Add", x.name, offset := carried(2**15, x.grid))
    return add("Sub", _max_of_unsigned(add, raised, window, carried(0, x.grid)), offset)


def _max_of_unsigned(add: Builder, x: str, window: Window, zero: np.ndarray) -> str:
    fields = fields_of(window)
    # ONNX Runtime refuses padding as wide as the window, and would fold a Pad node into the pool.
    # It leaves alone one whose value is computed.
    if pads_a_whole_window(window):
        lowest = add("Mul", add("ReduceMin", x, keepdims=0), zero)
        widths, axes = np.array(fields.pop("pads"), np.int64), np.array([1, 2], np.int64)
        x = add("Pad", x, widths, lowest, axes)
    return over_image(add, "MaxPool", x, **fields)
