"""What a recipe takes from data: the ranges of activations, and the weights that GPTQ fits."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import track

from qjax.kernels.sharding import replicated
from qjax.numerics.ranges import flipped, moving_average
from qjax.tuning.integer import feedback_from, input_moments
from qjax.wrapping.arguments import Arguments, each_batch
from qjax.wrapping.calls import are_set, initial_steps, ranges_for
from qjax.wrapping.engines import ForIntegers, Ranges, engine_for
from qjax.wrapping.fitting import (
    Leaves,
    check_not_rounded,
    fit_integer_layers,
    fit_weights,
    replaced,
)
from qjax.wrapping.subject import Call, Example, Prepared
from qjax.xla.roundings import FITTED


class Calibration(NamedTuple):
    ranges: Ranges  # Those that the calls use.
    steps: dict[str, jax.Array]  # The zeros at which learned step sizes start.
    leaves: Leaves


def calibrate(
    prepare: Callable[[Arguments], Prepared],
    batches: Iterable[Any],
    example: Example | None,
    options: Mapping[str, Any],
    progress: bool,
    fit: bool,
    stored: Ranges,
) -> Calibration:
    """A range is the extremes over all batches, or if it is learned, the mean of their best."""
    rank = len(example.inputs[0].shape) if example and len(example.inputs) == 1 else None
    console = Console(stderr=True)
    hidden = not (progress and (console.is_terminal or console.is_jupyter))
    show = functools.partial(track, console=console, transient=True, disable=hidden)
    total = operator.length_hint(batches) or None
    calls: Any = (prepare(Arguments.of(x, **options)) for x in each_batch(batches, rank))
    first = next(calls)
    recipe, calls = first[0].recipe, itertools.chain([first], calls)
    leaves: Leaves = {}
    fitted: Ranges = {}
    if fit and not recipe.fits_weights:
        if not recipe.learns_weight_steps:
            raise ValueError(
                "fit_weights needs weights with `learned: true`, as in the preset w4a4. "
                "For XLA, give them `method: gptq`."
            )
        return Calibration(*fit_integer_layers(list(calls), _activation_ranges, show))
    if recipe.fits_weights:
        check_not_rounded(first, stored)
        leaves, fitted = fit_weights(calls := list(calls), show)
        if not any(rule.activations for rule in recipe.rules):
            return Calibration(fitted, {}, leaves)
        calls = [(call, replaced(state, leaves), inputs) for call, state, inputs in calls]
    ranges, steps = _activation_ranges(show(calls, "Calibrating", total))
    return Calibration(ranges | fitted, steps, leaves)


def _activation_ranges(calls: Iterable[Prepared]) -> tuple[Ranges, Ranges]:
    ranges: Ranges = {}
    means: Ranges = {}
    totals: dict[str, np.ndarray] = {}
    for count, (call, state, inputs) in enumerate(calls):
        extremes, best, moments, steps = _observe(call, state, inputs)
        means = _mean(means, best, count / (count + 1)) if means else best
        totals |= {name: totals.get(name, 0) + np.asarray(x, float) for name, x in moments.items()}
        # Waiting keeps a lazy source of batches from running ahead and filling the memory.
        ranges = jax.block_until_ready(_union(ranges, extremes))
    ranges |= means
    # A recipe for XLA may have branches that no batch took. Those use the data's own range.
    unset = [name for name, is_set in are_set(ranges).items() if not is_set]
    if unset and (call.recipe.target == "integer" or len(unset) == len(ranges) > 1):
        raise ValueError(
            f"Calibration saw no finite value in {unset[0]!r}. Check data and weights."
        )
    return ranges | feedback_from(totals), steps


@functools.partial(jax.jit, static_argnums=0)
def _observe(call: Call, state: list[Any], inputs: list[Any]) -> tuple[Ranges, ...]:
    engine = engine_for(call, state, inputs)
    # Each process reads the ranges, so each needs them whole.
    seen = jax.tree.map(replicated, engine.run(state, inputs, None)[1])
    ranges = ranges_for(engine, seen, required=False)
    ranges = {name: x for name, x in ranges.items() if engine.range_kinds[name] != FITTED}
    best = {name: ranges.pop(name) for name in engine.learned.range_shapes}
    moments = input_moments(engine.lifted, state, inputs) if isinstance(engine, ForIntegers) else {}
    return ranges, best, moments, initial_steps(engine.learned)


@jax.jit
def _mean(means: Ranges, more: Ranges, kept: float) -> Ranges:
    def mean(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.stack(moving_average((a[..., 0], a[..., 1]), (b[..., 0], b[..., 1]), kept), -1)

    return jax.tree.map(mean, means, more)


def _union(ranges: Ranges, more: Ranges) -> Ranges:
    shared = ranges.keys() & more.keys()
    return (
        ranges | more | _widest(*({name: each[name] for name in shared} for each in (ranges, more)))
    )


@jax.jit
def _widest(first: Ranges, second: Ranges) -> Ranges:
    return jax.tree.map(lambda a, b: flipped(jnp.maximum(flipped(a), flipped(b))), first, second)
