"""Rules for embeddings and the like: rows of a constant, by indices among the model's inputs."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from qjax.integer import ops
from qjax.integer.lifting import layout, moves
from qjax.integer.lifting.builder import Builder, Pattern, Resolve, unsupported
from qjax.tracing.constants import compact, fixed_value
from qjax.tracing.program import Equation, Value, ancestry
from qjax.tracing.views import View

_MAX_ROWS = 2**24  # Training passes indices as float32.
_MOVES = (
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "slice", "dynamic_slice"),
    *("split", "unstack", "concatenate", "stack", "pad"),
)


def recognize(equation: Equation) -> Pattern | None:
    if equation.name != "gather" or not equation.inputs[1].is_activation:
        return None
    if equation.inputs[0].is_activation:
        raise unsupported(equation, "both the array and the index depend on the input")
    (table, ids), numbers = equation.inputs, equation.params["dimension_numbers"]
    leading = len(ids.shape) - 1
    if (
        (numbers.start_index_map, numbers.collapsed_slice_dims) != ((0,), (0,))
        or tuple(equation.params["slice_sizes"]) != (1, *table.shape[1:])
        or numbers.offset_dims != tuple(range(leading, leading + len(table.shape) - 1))
    ):
        raise unsupported(equation, "it does not take whole rows of a table")
    if made := View.of(ids).made_by("broadcast_in_dim", "reshape"):
        ids = made.inputs[0] if math.prod(made.inputs[0].shape) == math.prod(ids.shape) else ids
    ids = _before_wrapping(ids, table.shape[0])
    return Pattern([ids], functools.partial(_lift, ids))


def _before_wrapping(ids: Value, rows: int) -> Value:
    """JAX first casts the indices, and adds the number of rows to negative ones."""
    if (made := View.of(ids).made_by("select_n")) and len(made.inputs) == 3:
        negative, plain, wrapped = made.inputs
        steps = View.of(negative).made_by("lt"), View.of(wrapped).made_by("add")
        operands = [(e.inputs[0], fixed_value(e.inputs[1])) for e in steps if e]
        if [(x, n is not None and n.tolist()) for x, n in operands] == [(plain, 0), (plain, rows)]:
            ids = plain
    while made := View.of(ids).made_by("convert_element_type"):
        if not jnp.issubdtype(made.inputs[0].dtype, jnp.integer):
            break
        ids = made.inputs[0]
    return ids


def compare(builder: Builder, equation: Equation) -> None:
    """An integer input against positions, as in a mask made from lengths: a row for each number."""
    (x, *others), (y,) = equation.activations, equation.outputs
    if others or not jnp.issubdtype(x.dtype, jnp.integer):
        raise unsupported(equation, "only an integer input can be compared with an array")
    source, shape = compact(equation.inputs[equation.inputs[0] is x])
    positions = fixed_value(source)
    if positions is None or any(min(sizes) > 1 for sizes in zip(shape, x.shape, strict=True)):
        raise unsupported(equation, "it does not compare each number with the same fixed array")
    _check_is_input(equation, x)
    rows = max(int(positions.max()), 0) + 2
    if rows * positions.size > _MAX_ROWS:
        raise unsupported(equation, f"its table would have more than {_MAX_ROWS:,} entries")
    pair = np.arange(rows)[:, None], positions.reshape(1, -1)
    table = getattr(operator, equation.name)(*pair[:: 1 if equation.inputs[0] is x else -1])

    (tensor,) = builder.begin(x)
    tensor = builder.emit(ops.Lookup(), tensor, params=lambda _: {"values": jnp.float32(table)})
    builder.lookups[tensor] = rows
    builder.flags.add(tensor)
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    groups = [[axis] for axis in range(len(shape)) if axis not in moving] + [moving]
    found = tuple(map(max, shape, x.shape))
    merged = layout.reshape((*x.shape, positions.size), layout.merged_shape(found, groups))
    tensor = builder.emit_all(merged + layout.split_axes(found, groups), tensor)
    builder.end(y, moves.tiled(builder, tensor, found, y.shape))


def _check_is_input(equation: Equation, ids: Value) -> None:
    for step in ancestry([ids], lambda value: not value.is_activation):
        if step.name not in _MOVES:
            raise unsupported(equation, f"its indices come from `{step.name}`, not from an input")


def _lift(ids: Value, builder: Builder, equation: Equation) -> None:
    table, (y,) = equation.inputs[0], equation.outputs
    _check_is_input(equation, ids)
    if table.shape[0] > _MAX_ROWS:
        raise unsupported(equation, f"its table has more than {_MAX_ROWS:,} rows")

    def params(resolve: Resolve) -> dict[str, jax.Array]:
        return {"values": jnp.asarray(resolve(table), jnp.float32)}

    (tensor,) = builder.begin(ids)
    name = builder.name_from_parameters([table]) or builder.name_after("embedding", tensor)
    builder.lookups[name] = table.shape[0]
    tensor = builder.emit(ops.Lookup(), tensor, params=params, name=name)
    builder.end(
        y, builder.emit_all(layout.reshape((*ids.shape, *table.shape[1:]), y.shape), tensor)
    )
