"""Chains of elementwise equations on one activation, as functions of that activation."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qjax.tracing.constants import bind_repeatably, compact, fixed_value
from qjax.tracing.program import Equation, Value, ancestry

_UNCHANGED = {"copy", "copy_p", "name", "sharding_constraint", "reshard"}
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("floor", "ceil", "round", "square", "sqrt", "rsqrt", "cbrt", "pow", "integer_pow"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "lgamma", "digamma"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "bessel_i0e", "bessel_i1e"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "xor", "not", "select_n"),
    *("convert_element_type", "reduce_precision", "stop_gradient", "one_minus_square"),
}
RESHAPING = ("broadcast_in_dim", "reshape", "squeeze")


def is_identity(equation: Equation) -> bool:
    if equation.name == "convert_element_type":
        return jnp.issubdtype(equation.outputs[0].dtype, jnp.floating)
    return equation.name in _UNCHANGED


def is_pointwise(equation: Equation) -> bool:
    """Whether it applies the same function to each element of its activations."""
    return (
        _is_elementwise(equation)
        and all(value.shape == equation.outputs[0].shape for value in equation.activations)
        and all(
            value.is_activation or not (value.is_random or compact(value).varying_axes)
            for value in equation.inputs
        )
    )


def _is_elementwise(equation: Equation) -> bool:
    if equation.body is None:
        return equation.name in _ELEMENTWISE or equation.name in _UNCHANGED
    return len(equation.outputs) == 1 and all(
        (_is_elementwise(inner) or (inner.name in RESHAPING and not inner.activations))
        and all(math.prod(v.shape) == 1 for v in inner.inputs if v.literal is not None)
        for inner in equation.body.equations
    )


@dataclasses.dataclass(eq=False)
class Chain:
    """The pointwise equations from `root` to `end`."""

    root: Value
    end: Value

    def __post_init__(self) -> None:
        self.equations = ancestry([self.end], lambda v: v is self.root or not v.is_activation)
        operands = (value for equation in self.equations for value in equation.inputs)
        self._constants = list(dict.fromkeys(v for v in operands if not v.is_activation))
        self.scalars = [compact(value).source for value in self._constants]

    def __call__(self, scalars: Sequence[jax.typing.ArrayLike], x: jax.Array) -> jax.Array:
        """The function at `x`, of any shape. At the traced shape it keeps custom gradients."""
        known = {
            value: jnp.asarray(scalar, value.dtype).reshape(())
            for value, scalar in zip(self._constants, scalars, strict=True)
        }
        known[self.root] = cast(x, self.root.dtype)
        return _run(self.equations, known, self.end, x.shape).astype(jnp.float32)

    def clamp_bounds(self) -> tuple[float, float] | None:
        """(low, high) if the chain is `clip(x, low, high)`, however that was written."""
        scalars = [fixed_value(value) for value in self.scalars]
        known = [scalar for scalar in scalars if scalar is not None]
        if len(known) < len(scalars) or any(e.has_own_gradient for e in self.equations):
            return None
        # A function can only change its nature near zero or near one of its own constants.
        near = np.outer([scalar.item() for scalar in known], [0.5, 0.99, 1, 1.01, 2]).ravel()
        magnitudes = np.resize(np.r_[0, near, np.geomspace(1e-8, 1e30, 1000)], 2048)
        limit = min(1e30, float(jnp.finfo(self.root.dtype).max) / 4)
        x = np.r_[-magnitudes, magnitudes].clip(-limit, limit).astype(self.root.dtype)
        x = x.astype(np.float32)
        with jax.ensure_compile_time_eval():
            y = np.asarray(self(known, jnp.asarray(x)))
        low, high = float(y[x.argmin()]), float(y[x.argmax()])
        if not low < high or not np.array_equal(y, x.clip(low, high)):
            return None
        return -math.inf if low <= x.min() else low, math.inf if high >= x.max() else high


def cast(x: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """A dequantized integer input is only near its whole number, so it must not be truncated."""
    return (x if jnp.issubdtype(dtype, jnp.floating) else jnp.rint(x)).astype(dtype)


def _run(
    equations: Sequence[Equation], known: dict[Value, jax.Array], end: Value, shape: tuple[int, ...]
) -> jax.Array:
    def read(value: Value, shape: tuple[int, ...]) -> jax.Array:
        if value not in known:
            known[value] = jnp.asarray(value.literal, value.dtype).reshape(())
        return jnp.broadcast_to(known[value], shape)

    for equation in equations:
        (output,) = equation.outputs
        if equation.name in RESHAPING or equation.name in _UNCHANGED:
            known[output] = read(equation.inputs[0], shape)
        elif equation.body is None:
            (known[output],) = bind_repeatably(equation, *(read(v, shape) for v in equation.inputs))
        elif shape == output.shape and all(
            v.shape == shape or v not in known or not known[v].ndim for v in equation.inputs
        ):
            (known[output],) = equation.bind(*(read(v, v.shape) for v in equation.inputs))
        else:
            body = equation.body
            inner = {a: read(v, shape) for a, v in zip(body.inputs, equation.inputs, strict=True)}
            known[output] = _run(body.equations, inner, body.result[0], shape)
    return read(end, shape)
