"""Recognizing a layer norm or RMS norm by its values, however it was written."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from qjax.tracing.constants import compact, fixed_value
from qjax.tracing.pointwise import is_identity
from qjax.tracing.program import Equation, Value
from qjax.tracing.views import View

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "pow": np.power,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_MOVES = ("broadcast_in_dim", "reshape", "squeeze")
_MAX_DEPTH = 24
_SIZES = (0, 1e-2, 1e-1, 1, 1e1, 1e4)  # Of the rows that probe it.


@dataclasses.dataclass(frozen=True)
class Norm:
    """`factor * d / sqrt(sum(d^2) + epsilon)` times the `gains`, where d is `x` less any mean."""

    x: Value
    axes: tuple[int, ...]
    centred: bool
    epsilon: float
    factor: float
    gains: list[Value]


def find_norm(equation: Equation) -> Norm | None:
    """The norm that ends in this product or quotient of a value and its statistic, if any."""
    if equation.name not in ("mul", "div") or len(equation.activations) != 2:
        return None
    for top, statistic in (equation.inputs, equation.inputs[::-1])[: 1 + (equation.name == "mul")]:
        gains = []
        while equation.name == "mul" and (made := View.of(statistic).made_by("mul")):
            if len(made.activations) != 1:
                break
            gains += [value for value in made.inputs if not value.is_activation]
            (statistic,) = made.activations
        candidates = [_before_casts(top)]
        if less_mean := View.of(candidates[0]).made_by("sub"):
            candidates.insert(0, _before_casts(less_mean.inputs[0]))
        for x in candidates:
            if x.shape == equation.outputs[0].shape and x.is_activation:
                try:
                    return _fit(_Probe(x), top, statistic, equation.name == "div", gains)
                except _NoNorm:
                    continue
    return None


class _NoNorm(Exception):
    pass


class _Probe:
    """Evaluates what depends on `x` alone, on a few rows. A statistic has one column."""

    def __init__(self, x: Value) -> None:
        self.x = x
        self.axes: tuple[int, ...] = ()
        self.known: dict[Value, np.ndarray] = {}

    def find_axes(self, value: Value) -> tuple[int, ...]:
        """Those of the nearest sum."""
        for _ in range(_MAX_DEPTH):
            equation = value.producer
            if value is self.x or equation is None:
                break
            if equation.name == "reduce_sum":
                return tuple(sorted(map(int, equation.params["axes"])))
            if equation.name not in (*_FUNCTIONS, *_MOVES, "select_n") and not is_identity(
                equation
            ):
                break
            value = equation.activations[0]
        raise _NoNorm

    def spread(self, value: Value) -> np.ndarray:
        """A value that broadcasts against `x` row by row."""
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.x.shape))
        if value.is_activation and value.shape not in (kept, self.x.shape):
            raise _NoNorm
        return self(value)

    def __call__(self, value: Value) -> np.ndarray:
        if value not in self.known:
            if len(self.known) > 4 * _MAX_DEPTH:
                raise _NoNorm
            self.known[value] = np.empty(0)  # It counts towards the limit from now on.
            self.known[value] = self._evaluate(value)
        return self.known[value]

    def _evaluate(self, value: Value) -> np.ndarray:
        if not value.is_activation:
            constant = compact(value)
            if constant.varying_axes or (array := fixed_value(constant.source)) is None:
                raise _NoNorm
            return array.astype(np.float64).reshape(1, 1)
        if (equation := value.producer) is None:
            raise _NoNorm
        first = equation.inputs[0]
        if is_identity(equation):
            return self(first)
        if equation.name == "reduce_sum" and first.shape == self.x.shape:
            if tuple(sorted(equation.params["axes"])) == self.axes:
                return np.broadcast_to(self(first), self.known[self.x].shape).sum(1, keepdims=True)
        elif equation.name in _MOVES and first.shape != self.x.shape:
            same = math.prod(first.shape) == math.prod(value.shape) and value.shape != self.x.shape
            return self(first) if same else self.spread(first)
        elif equation.name == "select_n" and not first.is_activation:  # As in `jnp.var`.
            return self(equation.inputs[1 + int(self(first).item())])
        elif equation.name == "integer_pow":
            return self(first) ** float(equation.params["y"])
        elif equation.name in _FUNCTIONS:
            read = self.spread if value.shape == self.x.shape else self
            if read is self and any(v.shape != value.shape for v in equation.activations):
                raise _NoNorm
            return _FUNCTIONS[equation.name](*map(read, equation.inputs))
        raise _NoNorm


def _fit(probe: _Probe, top: Value, statistic: Value, divides: bool, gains: list[Value]) -> Norm:
    probe.axes = probe.find_axes(statistic)
    if max(probe.axes, default=0) >= len(probe.x.shape) or not probe.axes:
        raise _NoNorm
    length = math.prod(probe.x.shape[axis] for axis in probe.axes)
    rows = (np.random.default_rng(0).normal(size=(len(_SIZES), length)) + 1) * np.c_[[*_SIZES]]
    probe.known[probe.x] = rows
    with np.errstate(all="ignore"):
        gain = probe.spread(statistic) ** (-1 if divides else 1)
        results = probe.spread(top) * gain
        for centred in (True, False):
            d = rows - rows.mean(1, keepdims=True) * centred
            energy = np.square(d).sum(1, keepdims=True)
            factor = float(results[-1] @ d[-1] / np.sqrt(energy[-1, 0]))
            epsilon = float(np.square(factor / gain[0, 0]))
            expected = factor * d / np.sqrt(energy + epsilon)
            if factor and np.allclose(results[1:], expected[1:], rtol=2e-3, atol=0):
                return Norm(probe.x, probe.axes, centred, _short(epsilon), _short(factor), gains)
    raise _NoNorm


def _before_casts(value: Value) -> Value:
    while value.producer is not None and is_identity(value.producer):
        value = value.producer.inputs[0]
    return value


def _short(number: float) -> float:
    """Without the last digits, which depend on the order of the host's sums."""
    return float(f"{number:.5e}")
