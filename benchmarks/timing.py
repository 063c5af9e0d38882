"""Timing that survives a noisy machine: candidates take turns, and each reports its median."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import jax


def seconds_per_call(run: Callable[[], object], calls: int = 1) -> float:
    """The mean time of `calls` calls in a row, waiting for the last result."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    jax.block_until_ready(run())
    return (time.perf_counter() - start) / calls


def median_seconds(
    candidates: Mapping[str, Callable[[], object]], rounds: int = 9, min_sample: float = 0.005
) -> dict[str, float]:
    """The median seconds per call of each candidate, compilation excluded.

    Every round times each candidate once, so a slow spell of the machine hits all of them. A
    quick candidate is repeated until one sample lasts `min_sample` seconds.
    """
    calls = {}
    for name, run in candidates.items():
        seconds_per_call(run)
        calls[name] = math.ceil(min_sample / seconds_per_call(run))
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, run in candidates.items():
            samples[name].append(seconds_per_call(run, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}
