"""A quantized `dot_general` with float gradients. Its forward pass may run on int8 codes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from qjax.kernels.contraction import Contraction
from qjax.kernels.encoding import can_encode, encode
from qjax.kernels.scaled import runs_on_codes, scaled_dot
from qjax.kernels.sharding import is_local
from qjax.numerics import QArray, Spec, dequantize, quantize
from qjax.numerics.exact import straight_through

_LEAST_GPU_TERMS = 1024


class Dot(NamedTuple):
    """The parameters of a `dot_general`."""

    axes: Contraction
    precision: Any
    dtype: Any
    shape: tuple[int, ...]

    @classmethod
    def of(cls, equation: core.JaxprEqn) -> "Dot":
        params, (lhs, rhs) = equation.params, (atom.aval for atom in equation.invars)
        axes = Contraction.of(params["dimension_numbers"], lhs, rhs)
        result: Any = equation.outvars[0].aval
        return cls(axes, params["precision"], result.dtype, result.shape)


def suits(equation: core.JaxprEqn, specs: Sequence[Spec]) -> bool:
    """Whether an int8 matmul is right, and faster than the float one.

    Between devices, the codes would travel as well as the floats that the backward pass needs.
    """
    if equation.primitive.name != "dot_general" or len(specs) < 2:
        return False
    avals: list[Any] = [atom.aval for atom in equation.invars]
    axes, backend = Dot.of(equation).axes, jax.default_backend()
    terms = math.prod(avals[0].shape[axis] for axis in axes.summed[0])
    return (
        (backend == "cpu" or (backend == "gpu" and not axes.batch[0] and terms >= _LEAST_GPU_TERMS))
        and all(map(is_local, avals))
        and specs[0].element.is_integer
        and runs_on_codes(specs[0], specs[1], axes)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def int8_dot(
    dot: Dot, specs: Sequence[Spec], operands: list[Any], rounded: list[Any], scales: list[Any]
) -> jax.Array:
    a, b = map(codes_to_keep, operands, specs, scales)
    x, y = map(straight_through, map(dequantize, (a, b)), rounded)
    value = scaled_dot(a, b, dot.axes.numbers, dot.dtype)
    return straight_through(value, as_matrices(dot, x, y))


def as_matrices(dot: Dot, x: jax.Array, y: jax.Array) -> jax.Array:
    """The product in float. With more axes, XLA copies each gradient to transpose it."""
    shared, matrices = len(dot.axes.batch[0]), []
    for side, operand in enumerate((x, y)):
        arranged, free = dot.axes.arranged(side, operand), shared + len(dot.axes.free(side))
        parts = arranged.shape[shared:free], arranged.shape[free:]
        matrices.append(arranged.reshape(*arranged.shape[:shared], *map(math.prod, parts)))
    rows, columns = matrices
    y = jnp.matmul(rows, columns.mT, precision=dot.precision, preferred_element_type=dot.dtype)
    return y.reshape(dot.shape)


def codes_to_keep(x: jax.Array, spec: Spec, given: dict[str, jax.Array]) -> QArray:
    """For both passes. A NaN has no code, so it goes into the scale, where it stays visible."""
    x, given = lax.stop_gradient((x, given))
    if can_encode(spec) and not given:
        q = encode(x, spec)
    else:
        q = quantize(x, spec, **given)
        q = dataclasses.replace(q, scale=jnp.where(jnp.isnan(x).any(), jnp.nan, q.scale))
    # Otherwise XLA stores the quotients in float32, and rounds them anew for the backward pass.
    return dataclasses.replace(q, codes=lax.optimization_barrier(q.codes))
