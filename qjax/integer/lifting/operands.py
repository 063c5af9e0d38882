"""Constants as tensors, for the ops that take them where an activation could stand."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from qjax.integer import ops
from qjax.integer.lifting import layout
from qjax.integer.lifting.builder import Builder, Resolve
from qjax.tracing.constants import compact, fixed_value
from qjax.tracing.program import Equation, Value
from qjax.tracing.views import View


def constant(
    builder: Builder,
    view: View,
    rank: int,
    after: str,
    function: Callable[[jax.Array], jax.Array] = lambda values: values,
) -> str:
    """`function` of a constant, without its repeats, as a tensor that broadcasts at this rank."""
    view = view.source()
    source, shape = compact(view.value)
    placed = View(Value(shape, source.dtype), view.axes)

    def params(resolve: Resolve) -> ops.Params:
        values = jnp.asarray(resolve(source), jnp.float32).reshape(shape)
        for step in layout.place(placed, rank):
            values = step.real({}, values)
        return {"values": function(values)}

    return builder.emit(ops.Constant(), params=params, after=after)


def beside(builder: Builder, value: Value, anchor: Value) -> str:
    """A constant at its full shape, whose batch axis, if it has one, follows that of `anchor`.

    The layer must be open, with `anchor` among its inputs.
    """
    shape, columns = value.shape, math.prod(value.shape[1:])
    rows = shape[0] if anchor.shape[:1] == shape[:1] else 1
    corner = [(0, rows if axis == 0 else 1, 1) for axis in range(len(anchor.shape))]
    column = [*layout.crop(anchor.shape, corner), ops.Reshape((rows, 1))]
    tensor = builder.emit_all(column, builder.tensors[anchor])
    # On the anchor's grid, zeros could leave the next layer's bias too few steps.
    tensor = builder.emit_map(jnp.zeros_like, tensor)
    grown = [ops.Pad(((0, shape[0] - rows), (0, columns - 1))), ops.Reshape(shape)]
    tensor = builder.emit_all(grown, tensor)
    if (array := fixed_value(value)) is not None and not array.any():
        return tensor
    return builder.emit(ops.Add(), tensor, constant(builder, View.of(value), len(shape), tensor))


def barrier(builder: Builder, equation: Equation) -> None:
    """`optimization_barrier`, which also ties the first carry of a scan to an activation."""
    anchor = equation.activations[0]
    for x, y in zip(equation.inputs, equation.outputs, strict=True):
        if builder.readers[y]:
            (tensor,) = builder.begin(x if x.is_activation else anchor)
            builder.end(y, tensor if x.is_activation else beside(builder, x, anchor))
