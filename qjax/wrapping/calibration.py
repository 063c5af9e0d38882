"""The range of each activation, from the float model in eval mode."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from rich.console import Console
from rich.progress import track

from qjax.kernels.sharding import replicated
from qjax.wrapping.arguments import Arguments
from qjax.wrapping.calls import are_set, ranges_for
from qjax.wrapping.engines import Ranges, engine_for
from qjax.wrapping.subject import Call, Example

# From a batch to its call, the state and the inputs.
Prepare = Callable[[Arguments], tuple[Call, list[Any], list[Any]]]


def calibrate(
    prepare: Prepare,
    batches: Iterable[Any],
    example: Example | None,
    options: Mapping[str, Any],
    progress: bool,
) -> Ranges:
    """The extremes over all batches of the ranges that these calls use."""
    ranks = [len(x.shape) + 1 for x in example.inputs] if example else []
    if isinstance(batches, Mapping) or (hasattr(batches, "ndim") and [batches.ndim] != ranks):
        raise TypeError("calibrate takes an iterable of batches. For one batch x, pass [x].")
    console, call = Console(stderr=True), None
    hidden = not (progress and (console.is_terminal or console.is_jupyter))
    ranges: Ranges = {}
    total = operator.length_hint(batches) or None
    for batch in track(
        batches, "Calibrating", total, console=console, transient=True, disable=hidden
    ):
        call, state, inputs = prepare(Arguments.of(batch, **options))
        # Waiting keeps a lazy source of batches from running ahead and filling the memory.
        ranges = jax.block_until_ready(_union(ranges, _observe(call, state, inputs)))
    if call is None:
        raise ValueError("calibrate got no batches. Was the iterator used up already?")
    # A recipe for XLA may have branches that no batch took. Those use the data's own range.
    unset = [name for name, is_set in are_set(ranges).items() if not is_set]
    if unset and (call.recipe.target == "integer" or len(unset) == len(ranges) > 1):
        raise ValueError(
            f"Calibration saw no finite value in {unset[0]!r}. Check data and weights."
        )
    return ranges


@functools.partial(jax.jit, static_argnums=0)
def _observe(call: Call, state: list[Any], inputs: list[Any]) -> Ranges:
    engine = engine_for(call, state, inputs)
    # Each process reads the ranges, so each needs them whole.
    seen = jax.tree.map(replicated, engine.run(state, inputs, None)[1])
    return ranges_for(engine, seen, required=False)


def _union(ranges: Ranges, more: Ranges) -> Ranges:
    shared = ranges.keys() & more.keys()
    return (
        ranges | more | _widest(*({name: each[name] for name in shared} for each in (ranges, more)))
    )


@jax.jit
def _widest(first: Ranges, second: Ranges) -> Ranges:
    def widest(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.stack([jnp.minimum(a, b)[..., 0], jnp.maximum(a, b)[..., 1]], -1)

    return jax.tree.map(widest, first, second)
