"""One product with quantized operands."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from qjax.kernels.sharding import gathered
from qjax.numerics import Spec, fake_quant, ranges, scale_and_zero_point
from qjax.recipe import Format
from qjax.tracing import nesting
from qjax.xla.int8_dot import Dot, int8_dot, suits
from qjax.xla.sites import Operand


class Rounding(NamedTuple):
    """How one operand is quantized."""

    position: int
    spec: Spec
    # For a static range: how many features share it, 0 for all. None if it is found in each call.
    features_per_range: int | None = None

    def range_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if not self.features_per_range:
            return (2,)
        return (-(-shape[self.spec.axis] // self.features_per_range), 2)  # type: ignore[index]


def rounding_for(format: Format, operand: Operand, by_feature: bool) -> Rounding:
    """A static range can vary only `by_feature`, since other axes change from call to call."""
    if not getattr(format, "static", False):
        axes = {"tensor": None, "channel": operand.channel_axes, "block": operand.summed_axis}
        return Rounding(operand.position, format.spec(axes[format.by], format.block_size))
    if format.by == "tensor" or not by_feature:
        return Rounding(operand.position, format.spec(), 0)
    return Rounding(operand.position, format.spec(operand.summed_axis), format.block_size or 1)


@functools.partial(jax.jit, static_argnums=0)
def observe(rounding: Rounding, x: jax.Array) -> jax.Array:
    """The (low, high) pairs of a static range."""
    if not (size := rounding.features_per_range):
        return jnp.stack(ranges.min_max(x))
    low, high = ranges.min_max(x, tuple(a for a in range(x.ndim) if a != rounding.spec.axis))
    ends = gathered(jnp.stack([-low, high], -1))
    ends = jnp.pad(ends, [(0, -len(ends) % size), (0, 0)], mode="edge").reshape(-1, size, 2).max(1)
    return jnp.stack([-ends[:, 0], ends[:, 1]], -1)


def static_scales(rounding: Rounding, x: jax.Array, known: jax.Array) -> dict[str, jax.Array]:
    """The `scale` and `zero_point` arguments of `fake_quant`."""
    if rounding.features_per_range:
        known = known.repeat(rounding.features_per_range, 0)[: x.shape[rounding.spec.axis]]  # type: ignore[index]
    scale, zero_point = scale_and_zero_point(known[..., 0], known[..., 1], rounding.spec)
    return (
        {"scale": scale} if rounding.spec.symmetric else {"scale": scale, "zero_point": zero_point}
    )


def product(
    equation: core.JaxprEqn,
    operands: Sequence[Any],
    roundings: Sequence[Rounding],
    scales: Sequence[dict[str, jax.Array]],
    gate: jax.Array | None,
) -> tuple[jax.Array, list[jax.Array]]:
    """The result, and the operands as they were rounded. Where `gate` is false, nothing is."""
    rounded = list(operands)
    for (position, spec, _), given in zip(roundings, scales, strict=True):
        x = jnp.asarray(operands[position])
        rounded[position] = fake_quant(x, spec, **given)
        if gate is not None:
            rounded[position] = jnp.where(gate, rounded[position], x)
    specs = tuple(rounding.spec for rounding in roundings)
    by_feature = any(rounding.features_per_range for rounding in roundings)
    if gate is None and not by_feature and suits(equation, specs):
        params, result = equation.params, equation.outvars[0].aval
        dot = Dot(params["dimension_numbers"], params["precision"], result.dtype)  # type: ignore[attr-defined]
        return int8_dot(dot, specs, list(operands), rounded, list(scales)), rounded
    return nesting.bind(equation, _gathered_once(equation, rounded))[0], rounded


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
