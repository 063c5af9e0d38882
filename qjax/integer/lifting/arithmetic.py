"""Rules for arithmetic that is not a table: on two activations, or with arrays of constants."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from qjax.integer import ops
from qjax.integer.lifting import layout, operands
from qjax.integer.lifting.builder import Builder, unsupported
from qjax.integer.lifting.epilogue import absorb, absorb_clamp, affine_steps, only_reader
from qjax.integer.lifting.pools import emit_sum
from qjax.kernels.windows import Window
from qjax.tracing.constants import compact, fence
from qjax.tracing.pointwise import Chain
from qjax.tracing.program import Equation, Value
from qjax.tracing.views import View


def binary(builder: Builder, equation: Equation) -> None:
    """Of two activations, or of one and an array of constants. Flags are 0 and 1."""
    (a, b), (y,), name = equation.inputs, equation.outputs, equation.name
    if name in ("and", "or") and y.dtype != bool:
        raise unsupported(equation, "its operands are not booleans")
    if name == "div" and not jnp.issubdtype(y.dtype, jnp.floating):
        raise unsupported(equation, "it divides integers")
    if len(equation.activations) == 1 and not _is_plain_operand(builder, equation):
        return _scale_and_shift(builder, equation)
    root = builder.roots.get(b, b) if name == "div" else b
    tensors = _begin(builder, (a, root), len(y.shape))
    if name == "div":
        tensors[1] = builder.emit_table(Chain(root, b), tensors[1], _reciprocal)
    bounds, end = ((None, 1.0), y) if y.dtype == bool else absorb_clamp(builder, y)
    op = ops.Mul() if name in ("mul", "div", "and") else ops.Add(subtract=name == "sub")
    builder.end(end, builder.emit(dataclasses.replace(op, bounds=bounds), *tensors))
    builder.flags.update([builder.tensors[end]] * (y.dtype == bool))


def extreme(builder: Builder, equation: Equation) -> None:
    """`max(a, b)` is `a + relu(b - a)`, and `min(a, b)` is `a - relu(a - b)`."""
    (y,), is_min = equation.outputs, equation.name == "min"
    if len(equation.activations) == 1 or not jnp.issubdtype(y.dtype, jnp.floating):
        raise unsupported(equation, "it is not of two float activations, or of one and a number")
    a, b = _begin(builder, equation.inputs, len(y.shape))
    excess = builder.emit(ops.Add(subtract=True, bounds=(0, None)), *((a, b) if is_min else (b, a)))
    builder.end(y, builder.emit(ops.Add(subtract=is_min), a, excess))


def _begin(builder: Builder, values: Sequence[Value], rank: int) -> list[str]:
    """Opens a layer, and returns a tensor of this rank for each activation and constant."""
    first, *_ = builder.begin(*(value for value in values if value.is_activation))
    return [
        builder.emit_all(layout.reshape(x.shape, x.shape or (1,) * rank), builder.tensors[x])
        if x.is_activation
        else operands.constant(builder, View.of(x), rank, first)
        for x in values
    ]


def _reciprocal(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return fence(1 / function(x))


def _is_plain_operand(builder: Builder, equation: Equation) -> bool:
    """Whether its constant is better stored as a tensor than as a gain or bias by channel."""
    (operand,) = (value for value in equation.inputs if not value.is_activation)
    if equation.name == "div":
        return not equation.inputs[0].is_activation
    if affine_steps(equation) is None:
        return True
    # A channel takes several times the room of an element, as for a position embedding.
    name = builder.layer_name([operand]) or ""
    is_wide = builder.recipe.input_width(name, "add").bits == 16
    return is_wide and len(compact(operand).varying_axes) > 1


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
    groups = layout.by_channel(len(x.shape), channels)
    (tensor,) = builder.begin(x)
    tensor = builder.emit_all(layout.merge_axes(x.shape, groups), tensor)
    epilogue = absorb(builder, x, channels, first=equation)
    tensor = emit_sum(builder, Window((1, 1)), tensor, epilogue, 1)
    builder.end(epilogue.end, builder.emit_all(layout.split_axes(x.shape, groups), tensor))
