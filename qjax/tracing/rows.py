"""Evaluating what a program computes from the rows of one value, on a few rows of our choosing."""

import math
from collections.abc import Callable

import numpy as np

from qjax.tracing.constants import compact, fixed_value
from qjax.tracing.pointwise import RESHAPING, is_identity
from qjax.tracing.program import Equation, Value

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "pow": np.power,
    "integer_pow": np.power,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_MAX_DEPTH = 24


class NotByRow(Exception):
    """The value depends on more than one row, or on something else."""


class Probe:
    """A row of `x`, seen in `shape`, runs along `axes`: those of the sum nearest to `statistic`.

    A value of the size of `x` evaluates to [rows, length], and a statistic to [rows, 1].
    """

    def __init__(self, x: Value, statistic: Value) -> None:
        total = _nearest_sum(statistic, x)
        self.x, self.shape = x, total.inputs[0].shape
        self.axes = tuple(sorted(map(int, total.params["axes"])))
        self.length = math.prod(self.shape[axis] for axis in self.axes)
        kept = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        # For each statistic, and for each shape of the whole: which row each element belongs to.
        self._rows: dict[Value, np.ndarray] = {}
        self._whole = {self.shape: np.arange(math.prod(kept)).reshape(kept)}
        if self.shape != x.shape:  # A group norm splits the channels.
            if self.shape[:-2] != x.shape[:-1] or kept[-2:] != [self.shape[-2], 1]:
                raise NotByRow
            self._whole[x.shape] = self._whole[self.shape][..., 0].repeat(self.shape[-1], -1)
        self.known: dict[Value, np.ndarray] = {}

    def against(self, value: Value, shape: tuple[int, ...]) -> np.ndarray:
        """A value that broadcasts against the whole, in this shape, row by row."""
        result = self(value)
        if value in self._rows:
            _check_same(self._rows[value], self._whole.get(shape))
        elif value.is_activation and value.shape != shape:
            raise NotByRow
        return result

    def __call__(self, value: Value) -> np.ndarray:
        if value not in self.known:
            if len(self.known) > 4 * _MAX_DEPTH:
                raise NotByRow
            self.known[value] = np.empty(0)  # It counts towards the limit from now on.
            self.known[value] = self._evaluate(value) if value.is_activation else _number(value)
        return self.known[value]

    def _evaluate(self, value: Value) -> np.ndarray:
        if (equation := value.producer) is None:
            raise NotByRow
        name, first = equation.name, equation.inputs[0]
        if name == "select_n" and not first.is_activation:  # As in `jnp.var`.
            name, first = "reshape", equation.inputs[1 + int(self(first).item())]
        if name == "reduce_sum":
            if tuple(sorted(equation.params["axes"])) != self.axes or first.shape != self.shape:
                raise NotByRow
            self._rows[value] = self._whole[self.shape].squeeze(self.axes)
            terms = np.broadcast_to(self.against(first, self.shape), self.known[self.x].shape)
            return terms.sum(1, keepdims=True)
        if equation.name == "reshape" and equation.params["dimensions"]:  # It also transposes.
            raise NotByRow
        if name in RESHAPING or is_identity(equation):
            result = self(first)
            if first in self._rows:
                self._rows[value] = _moved(self._rows[first], equation)
            elif value.shape not in self._whole:
                raise NotByRow
            return result
        if name not in _FUNCTIONS:
            raise NotByRow
        operands = [*map(self, equation.inputs)]
        operands += [equation.params["y"]] if name == "integer_pow" else []
        if all(x in self._rows for x in equation.activations):
            rows, *others = (self._rows[x] for x in equation.activations)
            for other in others:
                _check_same(rows, other)
            self._rows[value] = np.broadcast_to(rows, value.shape)
        else:
            for x in equation.activations:
                self.against(x, value.shape)
        return _FUNCTIONS[name](*operands)


def _nearest_sum(value: Value, x: Value) -> Equation:
    for _ in range(_MAX_DEPTH):
        if value is x or (equation := value.producer) is None or not equation.activations:
            break
        if equation.name == "reduce_sum" and equation.params["axes"]:
            return equation
        if equation.name not in (*_FUNCTIONS, *RESHAPING, "select_n") and not is_identity(equation):
            break
        value = equation.activations[0]
    raise NotByRow


def _number(value: Value) -> np.ndarray:
    constant = compact(value)
    if constant.varying_axes or (array := fixed_value(constant.source)) is None:
        raise NotByRow
    return array.astype(np.float64).reshape(1, 1)


def _moved(rows: np.ndarray, equation: Equation) -> np.ndarray:
    shape = equation.outputs[0].shape
    if equation.name != "broadcast_in_dim":
        return rows.reshape(shape)
    new = [a for a in range(len(shape)) if a not in equation.params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(rows, new), shape)


def _check_same(rows: np.ndarray, others: np.ndarray | None) -> None:
    if others is None or rows.ndim not in (0, others.ndim) or np.any(rows != others):
        raise NotByRow
