"""One site, computed from packed weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from qjax.kernels.contraction import Contraction
from qjax.kernels.scaled import runs_on_codes, scaled_dot
from qjax.kernels.weights.matmul import matmul
from qjax.kernels.weights.matrix import Matrix
from qjax.kernels.weights.products import (
    Multiply,
    in_memory_order,
    partitioned_by_xla,
    times_matrix,
)
from qjax.numerics import QArray, Spec
from qjax.serving.uses import Use
from qjax.serving.weight import real_values
from qjax.tracing import nesting

_RAGGED_DOT = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
_ROWS_PER_EXPERT = 2  # Up to here, copies of the codes are far smaller than the float experts.


def picked(m: Matrix, indices: Sequence[Any]) -> Matrix:
    """Indexed along its leading axes."""
    return jax.tree.map(lambda x: x.at[tuple(indices)].get(mode="clip"), m) if indices else m


def compute(
    equation: core.JaxprEqn, use: Use, m: Matrix, indices: list[Any], operands: list[Any]
) -> jax.Array:
    """The result, with the matrices at `indices` in place of the operand that `use` describes."""
    name, operands = equation.primitive.name, list(operands)
    operands[use.position] = None

    def shaped_as(atom: Any, function: Callable[[Matrix, list[Any]], jax.Array]) -> jax.Array:
        def run(m: Matrix, indices: list[Any], operands: list[Any]) -> jax.Array:
            return function(picked(m, indices), operands).astype(atom.aval.dtype)

        with equation.ctx.manager:
            arrays = jax.tree.map(_in_this_mesh, (m, indices, operands))
            return partitioned_by_xla(run, atom.aval.sharding)(*arrays)

    (result,) = equation.outvars
    if name == "gather":
        return shaped_as(result, lambda m, xs: _lookup(equation, m, xs[1]))
    if isinstance(operands[1 - use.position], QArray):
        return shaped_as(result, lambda m, xs: _on_codes(equation, use, m, xs[1 - use.position]))
    if name == "dot_general":
        return shaped_as(result, lambda m, xs: _dot(equation, use, m, xs[1 - use.position]))
    if _has_few_rows_for_its_experts(equation, use):
        return shaped_as(result, lambda m, xs: _by_row(m, xs[0], xs[2]))
    # Convolutions and busy experts use each weight many times.
    own = equation.invars[use.position]
    operands[use.position] = shaped_as(own, lambda m, _: _as_operand(m, use, own.aval))
    return nesting.bind(equation, operands)[0]


def suits_codes(equation: core.JaxprEqn, use: Use, m: Matrix, activations: Spec) -> bool:
    """Whether `compute` can take the activations as a `QArray`, and is faster for it."""
    if equation.primitive.name != "dot_general" or use.view.gathered:
        return False
    plain = m.by_output and m.zero_point is None and m.group == m.inputs and m.element.bits == 8
    # A CPU has no FP8 matmul, and would widen the whole matrix.
    if not plain or not (m.element.is_integer or jax.default_backend() != "cpu"):
        return False
    lhs, rhs = (activations, Spec(m.format))[:: 1 if use.position else -1]
    return runs_on_codes(lhs, rhs, _axes(equation))


def _axes(dot: core.JaxprEqn) -> Contraction:
    return Contraction.of(dot.params["dimension_numbers"], dot.invars[0].aval, dot.invars[1].aval)


def _in_this_mesh(x: Any) -> Any:
    """The model may have left explicit sharding here, as JAX's own indexing does."""
    sharding, mesh = jax.typeof(x).sharding, jax.sharding.get_abstract_mesh()
    if not (sharding.mesh.explicit_axes and mesh.auto_axes) or sharding.mesh == mesh:
        return x
    return jax.sharding.reshard(
        x, jax.P(*(n if n in mesh.explicit_axes else None for n in sharding.spec))
    )


def _on_codes(equation: core.JaxprEqn, use: Use, m: Matrix, q: QArray) -> jax.Array:
    axes = _axes(equation)
    side, shared = 1 - use.position, tuple(range(len(m.stack)))
    kept = [1 if axis in axes.summed[side] else n for axis, n in enumerate(q.shape)]
    scale = axes.arranged(side, jnp.broadcast_to(q.scale, kept)).reshape(*m.stack, -1, 1)
    by_row = (*shared, len(shared))
    weights = QArray(m.data, m.scale.mT, q.zero_point, Spec(m.format, by_row))

    def multiply(codes: jax.Array, _: Matrix) -> jax.Array:
        rows = QArray(codes, scale, q.zero_point, Spec(q.spec.element.name, by_row))
        last = (len(shared) + 1,)
        return scaled_dot(rows, weights, ((last, last), (shared, shared)), jnp.float32)

    return _dot(equation, use, m, q.codes, multiply)


def _dot(
    equation: core.JaxprEqn, use: Use, m: Matrix, x: jax.Array, multiply: Multiply = matmul
) -> jax.Array:
    numbers, side = equation.params["dimension_numbers"], use.position
    shape, gathered = equation.invars[side].aval.shape, use.view.gathered  # type: ignore[attr-defined]
    # Each gathered matrix is a batch of its own, so `x` gets those axes that it lacks.
    lacking = [axis for axis in gathered if axis in use.roles.free]
    partners = dict(zip(numbers[1][side], numbers[1][1 - side], strict=True))
    partners |= {axis: x.ndim + i for i, axis in enumerate(lacking)}
    x = lax.broadcast_in_dim(x, (*x.shape, *(shape[axis] for axis in lacking)), range(x.ndim))
    stack, summed = [*gathered, *use.own_batch], in_memory_order(numbers, side)[1 - side]
    y = times_matrix(x, m, summed, [partners[axis] for axis in stack], multiply)
    columns = [axis for axis in use.roles.free if axis not in gathered]
    rows = list(range(len(shape), len(shape) + y.ndim - len(stack) - 1))
    y = y.reshape(*y.shape[:-1], *(shape[axis] for axis in columns))
    free = [*rows, *use.roles.free] if side else [*use.roles.free, *rows]
    return y.transpose([*map([*stack, *rows, *columns].index, [*use.roles.batch, *free])])


def _lookup(gather: core.JaxprEqn, m: Matrix, indices: jax.Array) -> jax.Array:
    indices = indices[..., 0]
    take = functools.partial(jnp.take, indices=indices.ravel(), mode="clip")
    chosen = m.widened().select(lambda x, axis: take(x, axis=axis))
    rows = real_values(chosen).T.reshape(*indices.shape, m.inputs)
    if gather.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return rows
    inside = (indices >= 0) & (indices.astype(jnp.int32) < m.outputs)
    return jnp.where(inside[..., None], rows, float(gather.params["fill_value"]))


def _has_few_rows_for_its_experts(equation: core.JaxprEqn, use: Use) -> bool:
    rows, experts = (atom.aval.shape for atom in equation.invars[:2])  # type: ignore[attr-defined]
    return (
        equation.params.get("ragged_dot_dimension_numbers") == _RAGGED_DOT
        and use.position == 1
        and rows[0] <= _ROWS_PER_EXPERT * experts[0]
    )


def _by_row(m: Matrix, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """A ragged dot. Rows past the last group are zero."""
    rows = jnp.arange(len(x), dtype=group_sizes.dtype)
    experts = jnp.searchsorted(jnp.cumsum(group_sizes), rows, side="right", method="compare_all")
    y = matmul(x[:, None], picked(m, [experts]))[:, 0]
    return jnp.where(experts[:, None] < len(group_sizes), y, 0)


def _as_operand(m: Matrix, use: Use, aval: Any) -> jax.Array:
    order = [*use.roles.batch, *use.roles.summed, *use.roles.free]
    return real_values(m).reshape([aval.shape[axis] for axis in order]).transpose(np.argsort(order))
