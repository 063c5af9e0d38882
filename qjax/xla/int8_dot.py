"""A quantized `dot_general` whose forward pass runs on the int8 codes themselves."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from qjax.kernels.gradients import replace_value
from qjax.numerics import Spec, dequantize, quantize

_MAX_INT32_TERMS = 2**31 // 128**2 - 1


def suits(equation: core.JaxprEqn, specs: Sequence[Spec]) -> bool:
    """On a CPU, an int8 matmul is faster than the float one. The scales must factor out of it."""
    if equation.primitive.name != "dot_general" or len(specs) < 2 or jax.default_backend() != "cpu":
        return False
    avals: list[Any] = [atom.aval for atom in equation.invars]
    terms = math.prod(avals[0].shape[axis] for axis in equation.params["dimension_numbers"][0][0])
    return (
        terms <= _MAX_INT32_TERMS
        and all(aval.sharding.mesh.empty or aval.sharding.mesh.are_all_axes_auto for aval in avals)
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

    def __call__(self, a: jax.Array, b: jax.Array, dtype: Any = None) -> jax.Array:
        precision = None if dtype else self.precision
        return lax.dot_general(a, b, self.numbers, precision, dtype or self.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def int8_dot(
    dot: Dot, specs: Sequence[Spec], operands: list[Any], rounded: list[Any], scales: list[Any]
) -> jax.Array:
    a, b = (
        quantize(x, spec, **given)
        for x, spec, given in zip(lax.stop_gradient(operands), specs, scales, strict=True)
    )
    factors = [q.scale if q.scale.ndim else q.scale.reshape([1] * q.ndim) for q in (a, b)]

    def in_float32(a: jax.Array, b: jax.Array) -> jax.Array:
        return dot(a.astype(jnp.float32), b.astype(jnp.float32), jnp.float32)

    def in_int32(a: jax.Array, b: jax.Array) -> jax.Array:
        return dot(a.astype(jnp.int8), b.astype(jnp.int8), jnp.int32).astype(jnp.float32)

    sums = lax.platform_dependent(a.codes, b.codes, cpu=in_int32, default=in_float32)
    value = (sums * _outer(dot, *factors)).astype(dot.dtype)
    return replace_value(dot(*map(replace_value, rounded, map(dequantize, (a, b)))), value)


def _outer(dot: Dot, a: jax.Array, b: jax.Array) -> jax.Array:
    """The product of two operands' scales, with the axes of the result."""
    (summed, batch), laid_out = dot.numbers, []
    for side, scale in enumerate((a, b)):
        free = [axis for axis in range(scale.ndim) if axis not in (*summed[side], *batch[side])]
        moved = scale.transpose(*batch[side], *free, *summed[side])
        laid_out.append(moved.reshape(moved.shape[: scale.ndim - len(summed[side])]))
    (a, b), shared = laid_out, len(batch[0])
    return lax.expand_dims(a, range(a.ndim, a.ndim + b.ndim - shared)) * lax.expand_dims(
        b, range(shared, a.ndim)
    )
