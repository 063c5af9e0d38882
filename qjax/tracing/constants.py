"""Reading the constants of a program: their true shape, and their values without surprises."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.tracing.program import Equation, Evaluator, Value, ancestry

_ROUNDED = ("mul", "div", "square", "integer_pow", "sqrt", "exp", "log", "tanh", "logistic")


def fence(x: jax.Array) -> jax.Array:
    """`x`, rounded here: XLA cannot merge the op before with the op after.

    On the CPU it would fuse a product and a sum into one rounding, in some programs only.
    """
    return jnp.where(x == x, x, np.nan)


class RepeatableEvaluator(Evaluator):
    """Gives the same bits in every program that it is traced into, on one backend."""

    def bind(self, equation: Equation, *arrays: Any) -> Sequence[jax.Array]:
        return bind_repeatably(equation, *arrays)


def bind_repeatably(equation: Equation, *arrays: Any) -> Sequence[jax.Array]:
    if equation.name == "rsqrt":  # An estimate, whose last bit depends on the code around it.
        return [fence(1 / fence(lax.sqrt(*arrays)))]
    results = equation.bind(*arrays)
    if equation.name in _ROUNDED and jnp.issubdtype(results[0].dtype, jnp.floating):
        return [fence(results[0])]
    return results


class Fingerprints:
    """Numbers that are equal for constants that are computed alike, in any trace of a model."""

    def __init__(self) -> None:
        self._known: dict[Value, int] = {}

    def __call__(self, value: Value) -> int:
        for equation in ancestry([value], self._known.__contains__):
            made = (equation.name, equation.plain_params, *map(self._read, equation.inputs))
            self._known.update((y, hash((made, i))) for i, y in enumerate(equation.outputs))
        return self._read(value)

    def _read(self, value: Value) -> int:
        if value not in self._known:
            opaque = value.literal is None or isinstance(value.literal, jax.core.Tracer)
            opaque = opaque or jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
            contents = value.leaves if opaque else np.asarray(value.literal, value.dtype).tobytes()
            self._known[value] = hash((value.shape, contents))
        return self._known[value]


class Compact(NamedTuple):
    """A constant without its repeats: `source`, reshaped to `shape`, broadcasts to it."""

    source: Value
    shape: tuple[int, ...]

    @property
    def varying_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.shape) if size != 1)


def compact(value: Value) -> Compact:
    axes, source = list(range(len(value.shape))), value
    while source.producer is not None and source.producer.name == "broadcast_in_dim":
        axes = [axes[axis] for axis in source.producer.params["broadcast_dimensions"]]
        source = source.producer.inputs[0]
    if any(size > 1 for size in source.shape) and (array := fixed_value(source)) is not None:
        for axis in range(array.ndim):
            if (array == array.take([0], axis)).all():
                array = array.take([0], axis)
        source = Value(array.shape, array.dtype, literal=array)
    sizes = dict(zip(axes, source.shape, strict=True))
    return Compact(source, tuple(sizes.get(axis, 1) for axis in range(len(value.shape))))


def fixed_value(value: Value) -> np.ndarray | None:
    """The array, if neither the inputs nor the state nor chance can change it."""
    if value.is_activation or value.leaves or value.is_random:
        return None
    with jax.ensure_compile_time_eval():
        array = Evaluator()(value)
    return None if isinstance(array, jax.core.Tracer) else np.asarray(array, value.dtype)
