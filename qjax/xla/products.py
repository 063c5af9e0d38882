"""One product with quantized operands."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from qjax.kernels.sharding import is_local
from qjax.numerics import Spec, fake_quant
from qjax.recipe.rules import GradientFormat
from qjax.tracing import nesting
from qjax.xla import backward
from qjax.xla.dots import Dot, as_matrices, int8_dot, suits
from qjax.xla.roundings import Rounding


def product(
    equation: core.JaxprEqn,
    operands: Sequence[Any],
    roundings: Sequence[Rounding],
    scales: Sequence[dict[str, jax.Array]],
    gate: jax.Array | None,
    gradients: GradientFormat | None,
    seed: jax.Array | None,
) -> jax.Array:
    """Where `gate` is false, nothing is rounded."""
    rounded = functools.partial(round_operands, operands, roundings, scales, gate)
    if gradients:
        quantized = functools.partial(
            backward.product, equation, operands, rounded, roundings, scales, gradients, seed
        )
        if gate is None:
            return quantized()
        return lax.cond(gate, quantized, lambda: nesting.bind(equation, operands)[0])
    specs = tuple(rounding.spec for rounding in roundings)
    by_feature = any(rounding.features_per_range for rounding in roundings)
    if gate is None and not by_feature and suits(equation, specs):
        # Only derivatives come from these, and without clipping a rounding changes none.
        clips = any(scales) or any(spec.clips for spec in specs)
        surrogates = rounded() if clips else list(operands)
        return int8_dot(Dot.of(equation), specs, list(operands), surrogates, list(scales))
    if equation.primitive.name == "dot_general" and is_local(equation.outvars[0].aval):
        return as_matrices(Dot.of(equation), *rounded())
    return nesting.bind(equation, _gathered_once(equation, rounded()))[0]


def round_operands(
    operands: Sequence[Any],
    roundings: Sequence[Rounding],
    scales: Sequence[dict[str, jax.Array]],
    gate: jax.Array | None,
) -> list[Any]:
    rounded = list(operands)
    for (position, spec, *_), given in zip(roundings, scales, strict=True):
        rounded[position] = round_operand(x := jnp.asarray(operands[position]), spec, given)
        if gate is not None:
            rounded[position] = jnp.where(gate, rounded[position], x)
    return rounded


@jax.jit
def round_operand(x: jax.Array, spec: Spec, given: dict[str, jax.Array]) -> jax.Array:
    """A NaN has no code. It stays, since a run that has diverged must not look healthy."""
    return jnp.where(jnp.isnan(x), x, fake_quant(x, spec, **given))


def _gathered_once(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    """Under explicit FSDP a matmul gathers its weight. Left to XLA, a rounded one travels twice."""
    result: Any = equation.outvars[0].aval
    if equation.primitive.name != "dot_general" or not any(result.sharding.spec):
        return operands
    summed, batch = equation.params["dimension_numbers"]
    (a, b), sharding = operands, jax.typeof(operands[1]).sharding
    rows = result.sharding.spec[len(batch[0]) : a.ndim - len(summed[0])]
    spec = jax.P(*(None if name in rows else name for name in sharding.spec))
    return [a, b if spec == sharding.spec else jax.sharding.reshard(b, sharding.update(spec=spec))]
