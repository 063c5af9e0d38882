"""Rules for arithmetic that is not a table: on two activations, or with arrays of constants."""

import dataclasses

from qjax.integer import ops
from qjax.integer.lifting import layout
from qjax.integer.lifting.builder import Builder, unsupported
from qjax.integer.lifting.epilogue import (
    absorb,
    absorb_clamp,
    affine_steps,
    only_reader,
)
from qjax.integer.lifting.pools import emit_sum
from qjax.kernels.windows import Window
from qjax.tracing.constants import compact
from qjax.tracing.program import Equation


def binary(builder: Builder, equation: Equation) -> None:
    """Add, sub or mul of two activations; or those, or div, of one and an array of constants."""
    if len(equation.activations) == 1:
        return _scale_and_shift(builder, equation)
    if equation.name == "div":
        raise unsupported(equation, "its divisor depends on the input")
    rank = len(equation.outputs[0].shape)
    tensors = [
        builder.emit_all(layout.reshape(value.shape, value.shape or (1,) * rank), tensor)
        for value, tensor in zip(equation.inputs, builder.begin(*equation.inputs), strict=True)
    ]
    bounds, end = absorb_clamp(builder, equation.outputs[0])
    op = ops.Mul() if equation.name == "mul" else ops.Add(subtract=equation.name == "sub")
    builder.end(end, builder.emit(dataclasses.replace(op, bounds=bounds), *tensors))


def _scale_and_shift(builder: Builder, equation: Equation) -> None:
    if affine_steps(equation) is None:
        raise unsupported(equation, "a constant may only scale or shift an activation in place")
    (operand,) = (value for value in equation.inputs if not value.is_activation)
    channels, (x,) = compact(operand).varying_axes, equation.activations
    # Scalar steps just before it belong to it: (x / 255 - mean) / std is one op.
    while x not in builder.tensors and only_reader(builder, x) and x.producer is not None:
        if affine_steps(x.producer) is None:
            break
        equation, (x,) = x.producer, x.producer.activations
    rest = [axis for axis in range(len(x.shape)) if axis not in channels]
    groups = [rest[:1], rest[1:-1], rest[1:][-1:], channels]
    (tensor,) = builder.begin(x)
    tensor = builder.emit_all(layout.merge_axes(x.shape, groups), tensor)
    epilogue = absorb(builder, x, channels, first=equation)
    tensor = emit_sum(builder, Window((1, 1)), tensor, epilogue, 1)
    builder.end(epilogue.end, builder.emit_all(layout.split_axes(x.shape, groups), tensor))
