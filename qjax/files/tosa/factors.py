"""The multipliers and shifts with which RESCALE gives an op's own rounding."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from qjax.files.factors import float64_factors, weight_sums
from qjax.integer import ops
from qjax.numerics.host import round_away

MAX_CENTRED, MAX_WIDE = 255, 2**15  # The farthest that int8 and int16 codes lie from zero points.
_CHANNELS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Factor:
    """`multiplier / 2^shift` in int64 arrays, with one entry or one for each channel."""

    multiplier: np.ndarray
    shift: np.ndarray
    rounds_twice: bool
    inexact_channels: int = 0

    @classmethod
    def of(cls, multiplier: ArrayLike, shift: ArrayLike, double: bool) -> "Factor":
        multiplier, shift = np.broadcast_arrays(np.ravel(multiplier), np.ravel(shift))
        twice = double and bool(np.any(shift > 31))
        return cls(multiplier.astype(np.int64), shift.astype(np.int64), twice)

    @property
    def limit(self) -> np.ndarray:
        """The size of input from which TOSA leaves the result undefined."""
        if self.rounds_twice:  # The second step takes one bit less where it has nothing to shift.
            return 2.0 ** np.where(self.shift > 31, 30, self.shift - 2)
        return 2.0 ** (self.shift - 1)

    def part(self, channels: slice) -> "Factor":
        if self.shift.size == 1:
            return self
        return Factor(self.multiplier[channels], self.shift[channels], self.rounds_twice)


def factor_of(op: ops.Accumulating, site: ops.Site) -> Factor:
    c = site.constants
    factor = Factor.of(c["multiplier"], c["shift"], op.rounding == "double")
    if op.rounding != "float64":
        return factor
    assert isinstance(op, ops.Weighted)
    return _nearest_to_float64(factor, site, sum_bound(op, c))


def sum_bound(op: ops.Weighted, constants: ops.Constants) -> np.ndarray:
    """For each channel, a size that no sum passes."""
    largest = MAX_WIDE if isinstance(op, ops.Weighted16) else MAX_CENTRED
    return largest * weight_sums(op, constants) + np.abs(constants["bias"].astype(np.int64))


def _nearest_to_float64(factor: Factor, site: ops.Site, bound: np.ndarray) -> Factor:
    """For each channel, a multiplier that steps at the same sums as the float64 product does.

    The nearest one nearly always does, and if not, one of its neighbours mostly does.
    """
    real, nearest, shift, bound = np.broadcast_arrays(
        float64_factors(site), factor.multiplier, factor.shift, np.minimum(bound, 2**31 - 1)
    )
    chosen, pending = nearest.copy(), np.arange(real.size)
    for change in (0, 1, -1):
        candidate = np.clip(nearest + change, 0, 2**31 - 1)
        agrees = np.zeros(real.size, bool)
        for start in range(0, pending.size, _CHANNELS_AT_ONCE):
            part = pending[start : start + _CHANNELS_AT_ONCE]
            agrees[part] = _steps_agree(real[part], candidate[part], shift[part], bound[part], site)
        chosen[agrees], pending = candidate[agrees], pending[~agrees[pending]]
    return Factor(chosen, shift, False, pending.size)


def _steps_agree(
    real: np.ndarray, multiplier: np.ndarray, shift: np.ndarray, bound: np.ndarray, site: ops.Site
) -> np.ndarray:
    """Both roundings are monotonic, so they are equal if they are next to each tie."""
    low, high = site.constants["clamp"].astype(np.int64) - int(site.output.zero_point)
    ties = np.rint((np.arange(low, high)[:, None] + 0.5) / np.maximum(real, 2.0**-64))
    sums = np.clip(np.concatenate([ties - 1, ties, ties + 1]), -bound, bound)
    single = (sums.astype(np.int64) * multiplier + (1 << (shift - 1))) >> shift
    return np.all(single.clip(low, high) == round_away(sums * real).clip(low, high), 0)
