"""The equations that only move a weight, and the sites that can take a packed one."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from qjax.kernels.weights.products import in_memory_order
from qjax.serving.views import View

_IDENTITIES = ("copy", "device_put", "name", "stop_gradient", "sharding_constraint", "reshard")
_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


class Roles(NamedTuple):
    """The axes of a site's operand, as a stack of matrices uses them. Blocks run along the last
    of the summed ones."""

    batch: tuple[int, ...]
    summed: tuple[int, ...]
    free: tuple[int, ...]


def moved(equation: core.JaxprEqn, view: View, indices: Any) -> View | None:
    """The result for a first operand `view`. `indices` stands for those that the equation takes."""
    name, params = equation.primitive.name, equation.params
    before: Any = equation.invars[0].aval
    after: Any = equation.outvars[0].aval if equation.outvars else None
    if name in _IDENTITIES or (name.endswith("slice") and before.shape == after.shape):
        return view
    if name == "transpose":
        return view.transposed(params["permutation"])
    if name in _RESHAPES and before.size == after.size and not _permutes(equation):
        return view.reshaped(after.shape)
    if name == "convert_element_type" and jnp.issubdtype(after.dtype, jnp.floating):
        old, new = jnp.finfo(before.dtype), jnp.finfo(after.dtype)
        rounds = new.nmant < old.nmant or new.nexp < old.nexp
        return dataclasses.replace(view, casts=view.casts + (after.dtype.name,) * rounds)
    if name in ("slice", "dynamic_slice"):
        axis = _cut_axis(before.shape, after.shape)
        if axis is not None:
            index = params["start_indices"][axis] if name == "slice" else indices
            return view.picked(axis, index, [()])
    if name == "gather" and takes_along_first_axis(equation) and before.ndim > 2:
        return view.picked(0, indices, range(after.ndim - before.ndim + 1))
    return None


def picked_indices(equation: core.JaxprEqn, operands: list[Any]) -> Any:
    """What a gather or a dynamic slice that `moved` follows takes from its axis."""
    if equation.primitive.name == "gather":
        return operands[1][..., 0]
    shapes = (atoms[0].aval.shape for atoms in (equation.invars, equation.outvars))  # type: ignore[attr-defined]
    return operands[1 + (_cut_axis(*shapes) or 0)]


def takes_along_first_axis(gather: core.JaxprEqn) -> bool:
    """Whether it is `x[indices]`."""
    numbers, source, result = (
        gather.params["dimension_numbers"],
        gather.invars[0],
        gather.outvars[0],
    )
    shape, rank = source.aval.shape, result.aval.ndim  # type: ignore[attr-defined]
    return (
        numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and tuple(gather.params["slice_sizes"]) == (1, *shape[1:])
        and numbers.offset_dims == tuple(range(rank - len(shape) + 1, rank))
    )


def roles(equation: core.JaxprEqn, position: int) -> Roles | None:
    name, params = equation.primitive.name, equation.params
    rank = equation.invars[position].aval.ndim  # type: ignore[attr-defined]
    if name == "gather":
        return Roles((), (1,), (0,)) if takes_along_first_axis(equation) else None
    if name == "conv_general_dilated":
        outputs, inputs, *spatial = params["dimension_numbers"][position]
        return Roles((), (*spatial, inputs), (outputs,))
    if name == "dot_general":
        numbers = params["dimension_numbers"]
        batch = tuple(numbers[1][position])
    else:
        ragged = params["ragged_dot_dimension_numbers"]
        numbers = ragged.dot_dimension_numbers
        batch = (*numbers[1][position], *(ragged.rhs_group_dimensions if position else ()))
    summed = in_memory_order(numbers, position)[position]
    return Roles(batch, summed, tuple(a for a in range(rank) if a not in (*batch, *summed)))


def _permutes(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "reshape":
        return equation.params["dimensions"] is not None
    order = list(equation.params.get("broadcast_dimensions", ()))
    return order != sorted(order)


def _cut_axis(before: tuple[int, ...], after: tuple[int, ...]) -> int | None:
    """The one axis of which a slice takes one index, and all of the others."""
    cut = [axis for axis, size in enumerate(before) if size != after[axis]]
    is_matrix = sum(size > 1 for size in after) > 1
    return cut[0] if len(cut) == 1 and math.prod(after[a] for a in cut) == 1 and is_matrix else None
