"""Recognizing a layer, group or RMS norm by its values, however it was written."""

import dataclasses

import numpy as np

from qjax.tracing.pointwise import is_identity
from qjax.tracing.program import Equation, Value
from qjax.tracing.rows import NotByRow, Probe
from qjax.tracing.views import View

_SIZES = (0, 1e-2, 1e-1, 1, 1e1, 1e4)  # Of the rows that probe it.


@dataclasses.dataclass(frozen=True)
class Norm:
    """`factor * d / sqrt(sum(d^2) + epsilon)` times the `gains`, where d is `x` less any mean."""

    x: Value
    shape: tuple[int, ...]  # That of `x`, but in a group norm the channels are split in two axes.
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
                    return _fit(Probe(x, statistic), top, statistic, equation.name == "div", gains)
                except NotByRow:
                    continue
    return None


def _fit(probe: Probe, top: Value, statistic: Value, divides: bool, gains: list[Value]) -> Norm:
    noise = np.random.default_rng(0).normal(size=(len(_SIZES), probe.length))
    rows = probe.known[probe.x] = (noise + 1) * np.array(_SIZES)[:, None]
    with np.errstate(all="ignore"):
        gain = probe.against(statistic, probe.x.shape) ** (-1 if divides else 1)
        results = probe.against(top, probe.x.shape) * gain
        for centred in (True, False):
            d = rows - rows.mean(1, keepdims=True) * centred
            energy = np.square(d).sum(1, keepdims=True)
            factor = float(results[-1] @ d[-1] / np.sqrt(energy[-1, 0]))
            epsilon = float(np.square(factor / gain[0, 0]))
            expected = factor * d / np.sqrt(energy + epsilon)
            if factor and np.allclose(results[1:], expected[1:], rtol=2e-3, atol=0):
                epsilon, factor = _short(epsilon), _short(factor)
                return Norm(probe.x, probe.shape, probe.axes, centred, epsilon, factor, gains)
    raise NotByRow


def _before_casts(value: Value) -> Value:
    while value.producer is not None and is_identity(value.producer):
        value = value.producer.inputs[0]
    return value


def _short(number: float) -> float:
    """Without the last digits, which depend on the order of the host's sums."""
    return float(f"{number:.5e}")
