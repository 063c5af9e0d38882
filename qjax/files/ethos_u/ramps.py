"""A table as a sum of ramps, which convolutions can compute.

A table that climbs smoothly is a few straight runs, each of them rounded exactly as the table is.
"""

import functools
from typing import NamedTuple

import numpy as np

from qjax.integer import portable
from qjax.integer.grid import HIGHEST

MAX_RAMPS = 64


class Ramp(NamedTuple):
    """`sign * clip((rise * index + start) // run, 0, height)`, at each index of the table."""

    rise: int
    run: int
    start: int
    height: int
    sign: int


def as_ramps(entries: np.ndarray) -> list[Ramp] | None:
    """Ramps that add up to `entries - entries[0]`, unless that takes more than `MAX_RAMPS`."""
    rest = entries.astype(np.int64) - int(entries[0])
    ramps: list[Ramp] = []
    while rest.any():
        if len(ramps) == MAX_RAMPS:
            return None
        foot = int(np.flatnonzero(rest)[0]) - 1
        sign = int(np.sign(rest[foot + 1]))
        heights = sign * rest[foot:]
        # A weight is at most 127, so a higher jump takes several ramps.
        rise, run, start, height = _longest(heights if heights[1] <= HIGHEST else [0, HIGHEST])
        ramps.append(Ramp(rise, run, start - rise * foot, height, sign))
        rest -= sign * np.clip((rise * (np.arange(len(rest)) - foot) + start) // run, 0, height)
    return ramps or [Ramp(1, 1, 0, 0, 1)]


def _longest(heights: np.ndarray | list[int]) -> tuple[int, int, int, int]:
    """The line that rounds down to the longest prefix of `heights`, and its last height."""
    rise, run = _slopes()
    low, high, last = np.zeros_like(run), run - 1, 0  # The range of starts that each slope allows.
    for index, height in enumerate(heights):
        least = run * height - rise * index
        new_low, new_high = np.maximum(low, least), np.minimum(high, least + run - 1)
        fits = new_low <= new_high
        if not fits.any():
            break
        rise, run, low, high, last = rise[fits], run[fits], new_low[fits], new_high[fits], height
    return int(rise[0]), int(run[0]), int(low[0]), int(last)


@functools.cache
def _slopes() -> tuple[np.ndarray, np.ndarray]:
    """Each weight over each divisor that all runtimes round alike."""
    divisors = portable.FOR_WEIGHTS.all
    rise, run = np.meshgrid(np.arange(1, HIGHEST + 1), [1, *divisors[divisors <= 256]])
    return rise.ravel(), run.ravel()
