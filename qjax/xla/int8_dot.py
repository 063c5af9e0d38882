"""A quantized `dot_general` whose forward pass runs on the int8 codes themselves."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from qjax.kernels import int8
from qjax.kernels.sharding import is_local
from qjax.numerics import Spec, dequantize, quantize
from qjax.numerics.exact import straight_through

_MAX_INT32_TERMS = 2**31 // 128**2 - 1
_LEAST_GPU_TERMS = 1024


def suits(equation: core.JaxprEqn, specs: Sequence[Spec]) -> bool:
    """Whether an int8 matmul is right, and faster than the float one.

    The scales must factor out of it. Between devices, the codes would travel as well as the floats
    that the backward pass needs.
    """
    if equation.primitive.name != "dot_general" or len(specs) < 2:
        return False
    avals: list[Any] = [atom.aval for atom in equation.invars]
    summed, batch = equation.params["dimension_numbers"]
    terms, backend = math.prod(avals[0].shape[axis] for axis in summed[0]), jax.default_backend()
    return (
        (backend == "cpu" or (backend == "gpu" and not batch[0] and terms >= _LEAST_GPU_TERMS))
        and terms <= _MAX_INT32_TERMS
        and all(map(is_local, avals))
        and all(
            spec.element.is_integer
            and spec.symmetric
            and spec.qmin >= -128
            and spec.qmax <= 127
            and spec.block_size is None
            for spec in specs
        )
    )


class Dot(NamedTuple):
    """The parameters of a `dot_general`."""

    numbers: Any
    precision: Any
    dtype: Any

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.dot_general(a, b, self.numbers, self.precision, self.dtype)

    def as_rows(self, side: int, x: jax.Array) -> jax.Array:
        """An operand, or its scales, with the batch axes, the free ones, and one that is summed."""
        summed, batch = (axes[side] for axes in self.numbers)
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        kept = [x.shape[axis] for axis in (*batch, *free)]
        terms = math.prod(x.shape[axis] for axis in summed)
        return x.transpose(*batch, *free, *summed).reshape(*kept, terms)


@functools.partial(jax.jit, static_argnums=(0, 1))
def int8_dot(
    dot: Dot, specs: Sequence[Spec], operands: list[Any], rounded: list[Any], scales: list[Any]
) -> jax.Array:
    a, b = (
        quantize(x, spec, **given)
        for x, spec, given in zip(lax.stop_gradient(operands), specs, scales, strict=True)
    )
    # Otherwise XLA stores the quotients in float32, and rounds them anew for the backward pass.
    a, b = (dataclasses.replace(q, codes=lax.optimization_barrier(q.codes)) for q in (a, b))
    shared = len(dot.numbers[1][0])
    codes, factors = [], []
    for side, q in enumerate((a, b)):
        codes.append(dot.as_rows(side, q.codes.astype(jnp.int8)))
        scale = q.scale if q.scale.ndim else q.scale.reshape([1] * q.ndim)
        factors.append(dot.as_rows(side, scale)[..., 0])
    value = _sums(shared, *codes).astype(jnp.float32) * _outer(shared, *factors)
    surrogate = dot(*map(straight_through, map(dequantize, (a, b)), rounded))
    return straight_through(value.astype(dot.dtype), surrogate)


def _sums(shared: int, a: jax.Array, b: jax.Array) -> jax.Array:
    """Each row of `a` times each row of `b`, for each index of their first `shared` axes."""
    if shared:
        return jax.vmap(functools.partial(_sums, shared - 1))(a, b)
    rows, columns = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (a, b))
    return int8.matmul(rows, columns.T).reshape(a.shape[:-1] + b.shape[:-1])


def _outer(shared: int, a: jax.Array, b: jax.Array) -> jax.Array:
    """The product of two operands' scales, with the axes of the result."""
    return lax.expand_dims(a, range(a.ndim, a.ndim + b.ndim - shared)) * lax.expand_dims(
        b, range(shared, a.ndim)
    )
