"""One product whose gradients are quantized too."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from qjax.kernels.encoding import can_encode, encode_gradient
from qjax.kernels.training import training_dot
from qjax.numerics import QArray, Spec, dequantize
from qjax.numerics.exact import map_gradient, straight_through
from qjax.recipe.rules import GradientFormat
from qjax.tracing import nesting
from qjax.xla.dots import Dot, codes_to_keep
from qjax.xla.roundings import HISTORY, Rounding


def product(
    equation: core.JaxprEqn,
    operands: Sequence[Any],
    rounded: Callable[[], list[Any]],
    roundings: Sequence[Rounding],
    scales: Sequence[dict[str, jax.Array]],
    gradients: GradientFormat,
    seed: jax.Array | None,
) -> jax.Array:
    """`rounded` gives the fake-quantized operands, for their derivatives."""
    seed = (jnp.uint32(0) if seed is None else seed) if gradients.stochastic else None
    if equation.primitive.name == "dot_general" and [*map(_suits_matmul, roundings)] == [True] * 2:
        dot, specs = Dot.of(equation), tuple(r.spec for r in roundings)
        spec = gradients.spec(None if gradients.by == "tensor" else -1, gradients.block_size)
        given = tuple(each.get("scale") for each in scales)
        sharding = equation.params["out_sharding"]
        return training_dot((*operands,), dot.axes, specs, spec, dot.dtype, sharding, given, seed)

    codes: dict[int, QArray] = {}
    for (position, spec, *_), own in zip(roundings, scales, strict=True):
        codes[position] = codes_to_keep(operands[position], spec, own)

    def with_operand(side: int | None, codes: dict[int, QArray], x: Any) -> jax.Array:
        xs = [
            dequantize(codes[position]) if position in codes else lax.stop_gradient(operand)
            for position, operand in enumerate(operands)
        ]
        return nesting.bind(equation, [x if i == side else own for i, own in enumerate(xs)])[0]

    # Each is linear in one operand, and keeps only the codes of the other for its transpose.
    linear = jax.checkpoint(with_operand, static_argnums=0, prevent_cse=False)
    first, second = (
        map_gradient(_rounded, linear(side, codes, x), _spec_for(side, equation, gradients), seed)
        for side, x in enumerate(rounded()[:2])
    )
    return straight_through(with_operand(None, codes, None), first + second)


def _suits_matmul(rounding: Rounding) -> bool:
    """A static range clips gradients, which takes more than the codes to know."""
    return rounding.suffix in (None, HISTORY) and can_encode(rounding.spec)


def _spec_for(side: int, equation: core.JaxprEqn, gradients: GradientFormat) -> Spec:
    """For the gradient of the left operand, scales go by row; for the right one, by column."""
    rank = len(equation.outvars[0].aval.shape)  # type: ignore[attr-defined]
    if gradients.by == "tensor" and rank:
        return gradients.spec()
    is_conv = equation.primitive.name == "conv_general_dilated"
    row, column = equation.params["dimension_numbers"].out_spec[:2] if is_conv else (0, -1)
    own, summed = (column, row) if side else (row, column)
    return gradients.spec(summed if gradients.by == "block" else own, gradients.block_size)


def _rounded(gradient: jax.Array, spec: Spec, seed: jax.Array | None) -> jax.Array:
    q = encode_gradient(jnp.atleast_1d(gradient), spec, seed)
    q = dataclasses.replace(q, codes=lax.optimization_barrier(q.codes))
    return dequantize(q).reshape(gradient.shape)
