"""GPTQ: choosing the codes and ranges of weights so that a model's outputs change least."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax.tuning.plans import Plan, plan, shared_weights
from qjax.tuning.sensitivity import measure, sensitivities
from qjax.tuning.sweep import Batch, Sweep
from qjax.xla.engine import XlaEngine

# Goes through items, and shows progress under a title.
Track = Callable[[Sequence[Any], str], Iterable[Any]]


def fit_weights(
    batches: Sequence[tuple[XlaEngine, Sequence[Any], Sequence[Any]]], track: Track
) -> tuple[dict[int, jax.Array], dict[str, jax.Array]]:
    """New state leaves by their number, with each weight on its grid, and the grids' ranges.

    Args:
      batches: for each, an engine whose function returns (output, changes), its state and inputs.
    """
    plans: dict[XlaEngine, Plan] = {}
    compiled: dict[bytes, Any] = {}
    for engine, state, inputs in batches:
        if engine not in plans:
            plans[engine] = plan(engine, state, inputs, compiled)
    first = next(iter(plans.values()))
    if len({tuple((u.site.name, u.index) for u in own.uses) for own in plans.values()}) > 1:
        raise ValueError("GPTQ needs batches that all run the same layers in the same order.")
    if not first.uses:
        return {}, {}
    weights = shared_weights(first)
    found, streams = sensitivities(first.uses, weights), []
    for seed, (engine, _, inputs) in enumerate(track(batches, "Measuring sensitivity")):
        arrays = dict(zip(plans[engine].inputs, map(jnp.asarray, inputs), strict=True))
        measure(plans[engine], dict(arrays), seed, found)
        streams.append(Batch(plans[engine], arrays, dict(arrays)))
    sweep = Sweep(streams, weights, found)
    for number in track(range(len(first.uses)), "Rounding layers"):
        sweep.visit(number)
    sweep.warn_of_little_data()
    return sweep.results.finished()
