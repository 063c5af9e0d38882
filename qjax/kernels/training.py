"""A matmul whose forward pass and both backward passes take quantized operands."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.kernels.contraction import Contraction
from qjax.kernels.encoding import encode, encode_gradient
from qjax.kernels.scaled import factors_out, scaled_dot
from qjax.kernels.sharding import explicit_sharding, sharded_like
from qjax.numerics import QArray, Spec, dequantize

Pair = tuple[Any, Any]


class _Plan(NamedTuple):
    axes: Contraction
    specs: tuple[Spec, Spec]
    gradients: Spec
    dtype: Any
    out_sharding: Any
    shardings: Pair


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def training_dot(
    operands: Pair,
    axes: Contraction,
    specs: tuple[Spec, Spec],
    gradients: Spec,
    dtype: Any,
    out_sharding: Any,
    scales: Pair,
    seed: jax.Array | None,
) -> jax.Array:
    """Args:
    specs: they scale by magnitude, and so does `gradients`.
    gradients: by tensor, channel or block. Each backward product puts in its own axes.
    scales: for each operand a scale, or None to find it.
    seed: a uint32 to round gradients stochastically, or None.
    """
    plan = _Plan(axes, specs, gradients, dtype, out_sharding, (*map(explicit_sharding, operands),))
    return _dot(plan, operands, lax.stop_gradient(scales), seed)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dot(plan: _Plan, operands: Pair, scales: Pair, seed: jax.Array | None) -> jax.Array:
    return _forward(plan, operands, scales, seed)[0]


def _forward(plan: _Plan, operands: Pair, scales: Pair, seed: jax.Array | None) -> Pair:
    used, kept = [], []
    for side, (x, spec, scale) in enumerate(zip(operands, plan.specs, scales, strict=True)):
        forms = [encode(x, spec, scale)]
        if not factors_out(spec, plan.axes, side):  # Blocks must run along the other sum.
            forms.append(encode(x, _along(spec, plan.axes.backward(1 - side)[0], side)))
        # Otherwise XLA keeps the floats, and quantizes them anew in the backward pass.
        codes = lax.optimization_barrier([q.codes for q in forms])
        used.append(dataclasses.replace(forms[0], codes=codes[0]))
        kept.append(dataclasses.replace(forms[-1], codes=codes[-1]))
    y = scaled_dot(used[0], used[1], plan.axes.numbers, plan.dtype, plan.out_sharding)
    return y, (kept, seed)


def _backward(plan: _Plan, residuals: Pair, gradient: jax.Array) -> tuple[Pair, None, None]:
    kept, seed = residuals
    first, second = (_gradient_of(side, plan, kept, gradient, seed) for side in range(2))
    return (first, second), None, None


_dot.defvjp(_forward, _backward)


def _gradient_of(
    side: int, plan: _Plan, kept: list[QArray], gradient: jax.Array, seed: jax.Array | None
) -> jax.Array:
    (axes, order), other, dtype = plan.axes.backward(side), kept[1 - side], kept[side].dtype
    sharding = plan.shardings[side]
    sharding = sharding and sharding.update(spec=jax.P(*(sharding.spec[axis] for axis in order)))
    operands: list[Any] = [other, other]
    if not axes.summed[side]:  # An outer product has no matmul to speed up.
        operands[side], operands[1 - side] = gradient.astype(dtype), dequantize(other, dtype)
        result = lax.dot_general(operands[0], operands[1], axes.numbers, out_sharding=sharding)
        return result.transpose(np.argsort(order))
    if other.scale.ndim and factors_out(other.spec, plan.axes, 1 - side):
        # Its scales lie along this sum. Moved into the gradient, they leave its codes of use.
        scale = sharded_like(plan.axes.along_result(1 - side, other.scale), gradient)
        gradient = gradient.astype(jnp.float32) * scale
        spec = dataclasses.replace(other.spec, axis=None)
        operands[1 - side] = dataclasses.replace(other, scale=jnp.float32(1), spec=spec)
    operands[side] = encode_gradient(gradient, _along(plan.gradients, axes, side), seed)
    result = scaled_dot(operands[0], operands[1], axes.numbers, dtype, sharding)
    return result.transpose(np.argsort(order))


def _along(spec: Spec, axes: Contraction, side: int) -> Spec:
    """`spec` for one side of a product: its blocks along the sum, or its channels across it."""
    if spec.axis is None or not axes.summed[side]:
        return spec
    axis = max(axes.summed[side]) if spec.block_size else axes.batch[side] + axes.free(side)
    return dataclasses.replace(spec, axis=axis)
