"""One layer's codes, steps and bias, with the least squared error in its output.

The layer reads the quantized model's codes and should give what the float model does, so it also
makes up for the layers before it. Weights are laid out as [group, input, output]. The arithmetic
is NumPy's: for the layers of a small model, compiling it would take far longer than running it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from qjax.integer import ops
from qjax.integer.grid import Grid
from qjax.integer.signals import Signal
from qjax.kernels.windows import grouped, ungrouped

MAX_TERMS = 2**13  # The covariance of a layer's inputs has the square of this many numbers.
# What the top code is tried at, as shares of a channel's largest weight.
_SHARES = np.array([1.18, 1.09, 1, 0.93, 0.86, 0.8, 0.74, 0.67], np.float32)
_TERNARY_SHARES = np.geomspace(1, 0.24, 8, dtype=np.float32)
_DAMPING = 0.01
_ROWS = 2**12  # As many are in float64 at once.
_PANEL = 32  # Inputs whose errors are passed on in one matmul.


class Fit(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray
    limit: np.ndarray  # By channel, the weight that gets the top code.


def fit(
    op: ops.Weighted, params: ops.Params, site: ops.Site, inputs: Sequence[Signal], has_bias: bool
) -> Fit | None:
    """None if the inputs or the params are not finite."""
    shape, (lowest, top) = params["weights"].shape, op.ends(params["weights"])
    original = grouped(params["weights"].astype(float), inputs[0].real.shape[-1] // shape[-2])
    count, mean, mean_error, covariance, cross = _moments(op, original, site.inputs[0], inputs)
    if not all(np.isfinite(x).all() for x in (covariance, cross, *params.values())):
        return None
    if has_bias:
        covariance -= mean.swapaxes(1, 2) * mean
        cross -= mean.swapaxes(1, 2) * mean_error
    terms = covariance.shape[-1]
    variance = covariance.trace(0, 1, 2) / terms + float(site.inputs[0].scale) ** 2 / 1000
    diagonal = np.eye(terms) * variance[:, None, None]
    covariance += _DAMPING * diagonal
    # With few samples for its inputs, a layer stays nearer to the weights that it has.
    best = original + np.linalg.solve(covariance + terms / count * diagonal, cross)
    largest = np.asarray(_largest(op, params | {"weights": _ungrouped(best, shape)}), float)
    largest, rounder = largest.reshape(len(best), 1, -1), _Rounder(covariance, lowest, top)

    def steps_for(weights: np.ndarray, limit: np.ndarray) -> np.ndarray:
        given = {"weights": _ungrouped(weights, shape), "limit": limit.ravel().astype(np.float32)}
        rate = np.asarray(_rate(op, params | given, site), float)
        return 1 / np.copysign(np.maximum(np.abs(rate), 1e-30), rate).reshape(limit.shape)

    # A limit just under the top code's weight gives the same factor, whichever way floats round.
    reach = top * (1 - 2.0**-16)
    least, weights, limit = np.full_like(largest, np.inf), original, largest
    for share in _SHARES if top > 1 else _TERNARY_SHARES:
        steps = steps_for(best * max(share, 1), largest * share)
        rounded = rounder(best / steps) * steps
        # A channel that has not used its top code may ship with another factor.
        steps = steps_for(rounded, abs(steps) * reach)
        rounded = np.rint(rounded / steps).clip(lowest, top) * steps
        error = ((rounded - best) * (covariance @ (rounded - best))).sum(1, keepdims=True)
        weights = np.where(error < least, rounded, weights)
        limit, least = np.where(error < least, abs(steps) * reach, limit), np.minimum(error, least)

    # Behind a gain near zero the codes are zeros too. Such weights stay, or they could not learn.
    is_alive = largest * 4 > limit
    shift = np.where(is_alive & has_bias, mean_error + mean @ (original - weights), 0).ravel()
    return Fit(
        _ungrouped(np.where(is_alive, weights, original), shape),
        params["bias"] + shift * params.get("gain", 1),
        np.where(is_alive.ravel(), limit.ravel(), params["limit"]).astype(np.float32),
    )


def error_shares(covariance: np.ndarray) -> np.ndarray:
    """[..., input, earlier input]: how much of the earlier one's rounding error an input takes."""
    factor = np.linalg.cholesky(covariance[..., ::-1, ::-1])[..., ::-1, ::-1]
    return np.tril((factor / factor.diagonal(0, -2, -1)[..., None, :]).swapaxes(-1, -2), -1)


class _Rounder:
    """GPTQ (Frantar et al., 2022): each input's weights make up for the errors of earlier ones."""

    def __init__(self, covariance: np.ndarray, lowest: int, top: int) -> None:
        order = np.argsort(covariance.diagonal(0, 1, 2).sum(0))[::-1]
        self._shares = np.ascontiguousarray(error_shares(covariance[:, order][:, :, order]))
        self._order, self._ends = order, (lowest, top)

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        scaled, errors = scaled[:, self._order], np.zeros(scaled.shape)
        for start in range(0, len(self._order), _PANEL):
            panel = slice(start, start + _PANEL)
            targets = scaled[:, panel] + self._shares[:, panel, :start] @ errors[:, :start]
            for row, target in enumerate(targets.swapaxes(0, 1), start):
                owed = self._shares[:, row, None, start:row] @ errors[:, start:row]
                codes = np.rint(target + owed[:, 0]).clip(*self._ends)
                errors[:, row] = scaled[:, row] - codes
        return np.rint(scaled - errors)[:, np.argsort(self._order)]


def _moments(
    op: ops.Weighted, weights: np.ndarray, grid: Grid, inputs: Sequence[Signal]
) -> tuple[np.ndarray, ...]:
    """The count of rows; the means of the quantized inputs x and of the error e that they cause
    with these weights; and the means of x'x and x'e."""
    sums: list[np.ndarray] = [np.zeros(())] * 5
    for real, codes in inputs:
        exact, centred = jax.device_get(_rows(op, len(weights), real, codes, grid.zero_point))
        for start in range(0, exact.shape[1], _ROWS):
            x = centred[:, start : start + _ROWS] * float(grid.scale)
            error, turned = (exact[:, start : start + _ROWS] - x) @ weights, x.swapaxes(1, 2)
            firsts = x.shape[1], x.sum(1, keepdims=True), error.sum(1, keepdims=True)
            more = *firsts, turned @ x, turned @ error
            sums = [old + new for old, new in zip(sums, more, strict=True)]
    return sums[0], *(total / sums[0] for total in sums[1:])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _rows(
    op: ops.Weighted, groups: int, real: jax.Array, codes: jax.Array, zero_point: jax.Array
) -> list[jax.Array]:
    """What each output reads, as [group, row, input]: reals, and codes less the zero point."""
    return [op.rows(x, groups) for x in (real, codes.astype(zero_point.dtype) - zero_point)]


@functools.partial(jax.jit, static_argnums=0)
def _rate(op: ops.Weighted, params: ops.Params, site: ops.Site) -> jax.Array:
    return op.rate(params, site)


@functools.partial(jax.jit, static_argnums=0)
def _largest(op: ops.Weighted, params: ops.Params) -> jax.Array:
    return op.largest(params)


def _ungrouped(weights: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return ungrouped(weights, shape).astype(np.float32)
