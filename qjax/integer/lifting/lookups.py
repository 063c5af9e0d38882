"""The rule for embeddings: rows of a constant, by indices among the model's inputs."""

import functools
import math

import jax
import jax.numpy as jnp

from qjax.integer import ops
from qjax.integer.lifting import layout
from qjax.integer.lifting.builder import Builder, Pattern, Resolve, unsupported
from qjax.tracing.constants import fixed_value
from qjax.tracing.program import Equation, Value, ancestry
from qjax.tracing.views import View

_MAX_ROWS = 2**24  # Training passes indices as float32.
_MOVES = (
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "slice", "dynamic_slice"),
    *("split", "unstack", "concatenate", "stack", "pad"),
)


def recognize(equation: Equation) -> Pattern | None:
    if equation.name != "gather" or equation.inputs[0].is_activation:
        return None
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


def _lift(ids: Value, builder: Builder, equation: Equation) -> None:
    table, (y,) = equation.inputs[0], equation.outputs
    for step in ancestry([ids], lambda value: not value.is_activation):
        if step.name not in _MOVES:
            raise unsupported(equation, f"its indices come from `{step.name}`, not from an input")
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
