"""Time and memory. Candidates take turns, so a slow spell of the machine hits all of them."""

import ctypes
import functools
import math
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from benchmarks.speed.feature import ON_CPU, Call

_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 15, 1.0
_SHORTEST_SAMPLE = 0.005  # A quicker call is repeated.
_SEES_MEMORY = ON_CPU and platform.libc_ver()[0] == "glibc"


class Result(NamedTuple):
    seconds: float
    bytes: int | None
    first: float | None = None  # The CPU time to trace and compile.


def jitted(calls: Mapping[str, Call]) -> dict[str, Result]:
    """Memory is what XLA sets aside for arguments, results and temporaries."""
    runs, found = {}, {}
    for name, call in calls.items():
        run, found[name] = call.function, (call.bytes, None)
        if call.is_jax:
            jax.clear_caches()
            start, function = time.process_time(), jax.jit(run, compiler_options=call.options)
            run = function.lower(*call.arguments).compile()
            first, use = time.process_time() - start, run.memory_analysis()
            kinds = ("argument", "output", "temp")
            found[name] = sum(getattr(use, f"{kind}_size_in_bytes") for kind in kinds), first
        runs[name] = functools.partial(run, *call.arguments)
    return {name: Result(seconds, *found[name]) for name, seconds in _medians(runs).items()}


def eager(calls: Mapping[str, Call]) -> dict[str, Result]:
    runs = {k: functools.partial(c.function, *c.arguments) for k, c in calls.items() if c.is_jax}
    return {name: Result(seconds, None) for name, seconds in _medians(runs).items()}


def once(run: Callable[[], Any]) -> tuple[Result, Any]:
    """From cold, with its value. Memory is how far the process grows meanwhile."""
    jax.clear_caches()
    if _SEES_MEMORY:
        ctypes.CDLL(None).malloc_trim(0)
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before, start = _high_water_mark(), time.perf_counter()
    value = jax.block_until_ready(run())
    return Result(time.perf_counter() - start, _high_water_mark() - before or None), value


def _high_water_mark() -> int:
    if not _SEES_MEMORY:
        return 0
    return 1024 * int(
        re.findall(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0]
    )


def _seconds_per_call(run: Callable[[], Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    jax.block_until_ready(run())
    seconds = (time.perf_counter() - start) / calls
    # XLA frees temporaries after it returns. This waits for that, or the next candidate would.
    jax.block_until_ready(_nothing(0))
    return seconds


def _medians(runs: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    calls = {}
    for name, run in runs.items():
        first = _seconds_per_call(run)
        is_slow = first > 20 * _SHORTEST_SAMPLE and _is_compiled(run)
        calls[name] = 1 if is_slow else math.ceil(_SHORTEST_SAMPLE / _seconds_per_call(run))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + _ENOUGH_SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > end:
            break
        for name, run in runs.items():
            samples[name].append(_seconds_per_call(run, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _is_compiled(run: Any) -> bool:
    return isinstance(run.func, jax.stages.Compiled)


_nothing = jax.jit(lambda x: x + 1).lower(0).compile()
