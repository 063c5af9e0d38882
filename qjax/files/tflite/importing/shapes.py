"""Sizes that a file leaves open. Converters state them as 1, whatever they will be."""

import math

from qjax.errors import UnsupportedOpError
from qjax.files.tflite.parsing import MAX_ELEMENTS, Operator, Tensor
from qjax.integer.graph import Shape

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
# The readers of these go by their output's stated shape.
_TRUSTING = {
    *("TRANSPOSE_CONV", "FULLY_CONNECTED", "MEAN", "REDUCE_MAX", "RESIZE_NEAREST_NEIGHBOR", "TILE"),
    *("SLICE", "SPLIT", "SPLIT_V", "UNPACK", "PACK"),
}


def prepare(operator: Operator, resized: set[Tensor]) -> None:
    """Makes the stated shapes of the outputs true, where the operator's reader needs them."""
    x, y = operator.inputs[0], operator.outputs[0]
    inner = [axis for output in operator.outputs for axis in output.open_axes if axis]
    trusts = operator.code in _TRUSTING and not getattr(operator.options, "keepNumDims", False)
    if trusts and (inner or resized.intersection(operator.inputs)):
        raise UnsupportedOpError("its shape is known only when it runs")
    if operator.code in _RESHAPES and x and math.prod(x.shape) != math.prod(y.shape):
        if len(inner or y.open_axes) != 1:
            raise UnsupportedOpError("its shape is known only when it runs")
        (axis,) = inner or y.open_axes
        size = math.prod(x.shape) * y.shape[axis] // math.prod(y.shape)
        settle(y, (*y.shape[:axis], size, *y.shape[axis + 1 :]), resized)


def settle(tensor: Tensor, shape: Shape, resized: set[Tensor]) -> None:
    """Takes the computed `shape`. `resized` collects the tensors whose first axis that changes."""
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise ValueError(f"{tensor.name!r} is empty or too large")
    pairs = enumerate(zip(tensor.shape, shape, strict=False))
    if len(shape) != len(tensor.shape) or any(
        a != b and i not in tensor.open_axes for i, (a, b) in pairs
    ):
        raise ValueError(f"{tensor.name!r} states the shape {tensor.shape}, but has {shape}")
    if shape[:1] != tensor.shape[:1]:
        resized.add(tensor)
    tensor.shape = shape
