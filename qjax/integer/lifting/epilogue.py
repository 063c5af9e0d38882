"""What folds into the op before it: bias, eval-mode batch norm, any other per-channel scale and
shift, and then a clamp."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from qjax.integer.lifting.builder import Builder, Resolve
from qjax.integer.ops import Params
from qjax.numerics.exact import divide
from qjax.tracing.constants import Compact, compact, fence
from qjax.tracing.pointwise import Chain, is_identity, is_pointwise
from qjax.tracing.program import Equation, Value

_LONGEST_CLAMP = 16


@dataclasses.dataclass
class Epilogue:
    channel_axes: Sequence[int]
    steps: list[tuple[str, Compact | None]]
    bounds: tuple[float | None, float | None]
    end: Value

    @property
    def channels(self) -> int:
        return math.prod(self.end.shape[axis] for axis in self.channel_axes)

    @property
    def constants(self) -> list[Value]:
        return [operand.source for _, operand in self.steps if operand is not None]

    def params(self, resolve: Resolve) -> Params:
        """The `gain` and `bias` of each channel. There is no `gain` where it is 1."""
        gain: jax.Array | None = None
        bias = jnp.zeros(self.channels, jnp.float32)
        for kind, operand in self.steps:
            value = -jnp.ones_like(bias) if operand is None else self._by_channel(operand, resolve)
            if kind in ("add", "sub"):
                bias = bias + value if kind == "add" else bias - value
            else:
                factor = divide(1, value) if kind == "div" else value
                gain, bias = factor if gain is None else fence(gain * factor), fence(bias * factor)
        return {"bias": bias} if gain is None else {"bias": bias, "gain": gain}

    def _by_channel(self, operand: Compact, resolve: Resolve) -> jax.Array:
        value = jnp.asarray(resolve(operand.source), jnp.float32)
        shape = [
            size if axis in self.channel_axes else 1 for axis, size in enumerate(self.end.shape)
        ]
        return jnp.broadcast_to(value.reshape(operand.shape), shape).ravel()


def affine_steps(equation: Equation) -> list[tuple[str, Compact | None]] | None:
    """The equation as steps of add, sub, mul, div and neg on its one activation, if it is such."""
    if len(equation.activations) != 1 or equation.outputs[0].shape != equation.activations[0].shape:
        return None
    if is_identity(equation):
        return []
    if not jnp.issubdtype(equation.outputs[0].dtype, jnp.floating):
        return None
    if equation.name == "neg":
        return [("neg", None)]
    if equation.name not in ("add", "sub", "mul", "div"):
        return None
    first, second = equation.inputs
    if first.is_random or second.is_random:
        return None
    if first.is_activation:
        return [(equation.name, compact(second))]
    if equation.name == "sub":
        return [("neg", None), ("add", compact(first))]
    return None if equation.name == "div" else [(equation.name, compact(first))]


def absorb(
    builder: Builder, value: Value, channel_axes: Sequence[int], first: Equation | None = None
) -> Epilogue:
    """Takes the epilogue of `value`. `first` starts it even if `value` has other readers."""
    steps = []
    while (equation := first or only_reader(builder, value)) is not None:
        more = affine_steps(equation)
        if more is None or any(c and set(c.varying_axes) - set(channel_axes) for _, c in more):
            break
        steps += more
        builder.absorbed.add(equation)
        value, first = equation.outputs[0], None
    return Epilogue(channel_axes, steps, *absorb_clamp(builder, value))


def absorb_clamp(builder: Builder, value: Value) -> tuple[tuple[float | None, float | None], Value]:
    """The bounds and the result of the clamp through which all uses of `value` go, if any."""
    region, waiting, narrows = {value}, set(builder.readers[value]), []
    while waiting and None not in waiting and len(region) <= _LONGEST_CLAMP:
        equation = min((e for e in waiting if e), key=lambda e: e.index)
        if not (region.issuperset(equation.activations) and is_pointwise(equation)):
            break
        (output,) = equation.outputs
        waiting.remove(equation)
        if not waiting and jnp.issubdtype(output.dtype, jnp.floating):
            narrows.append(output)
        region.add(output)
        waiting |= builder.readers[output]

    for end in reversed(narrows):
        chain = Chain(value, end)
        if bounds := chain.clamp_bounds():
            builder.absorbed.update(chain.equations)
            low, high = (bound if math.isfinite(bound) else None for bound in bounds)
            return (low, high), end
    return (None, None), value


def only_reader(builder: Builder, value: Value) -> Equation | None:
    readers = builder.readers[value]
    return next(iter(readers)) if len(readers) == 1 else None
