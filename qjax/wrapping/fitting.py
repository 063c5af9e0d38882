"""Calibration that changes weights: by GPTQ for XLA, or layer by layer for an integer model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax import tuning
from qjax.tuning import integer
from qjax.wrapping.calls import are_set, ranges_for
from qjax.wrapping.engines import ForXla, Ranges
from qjax.wrapping.integer import lift_call
from qjax.wrapping.subject import Prepared
from qjax.xla.roundings import FITTED
from qjax.xla.sites import Site

Leaves = dict[int, jax.Array]  # New arrays for some of a call's state, by their number in it.


def fit_weights(prepared: Sequence[Prepared], track: tuning.Track) -> tuple[Leaves, Ranges]:
    """From each batch's call, state and inputs."""
    traced = _traced(prepared, ForXla)
    return tuning.fit_weights([(own.engine, state, x) for own, state, x in traced], track)


def check_not_rounded(prepared: Prepared, stored: Ranges) -> None:
    """A second fit would take the rounded weights for the float model, and add to their error."""
    if not any(are_set(stored).values()):
        return
    engine = ForXla(*prepared)
    ranges = ranges_for(engine, stored, required=False)

    def probe(site: Site, xs: list[Any], rounded: list[Any], *_: Any) -> jax.Array:
        fitted = [r.position for r in engine.engine.roundings[site] if r.suffix == FITTED]
        sums = (
            [jnp.abs(y).sum(dtype="float32") for y in (xs[i], rounded[i] - xs[i])] for i in fitted
        )
        return sum(map(jnp.stack, sums), jnp.zeros(2, jnp.float32))

    run = jax.jit(lambda *arrays: engine.engine.run(*arrays, complete=False, probe=probe)[2])
    found = run(*prepared[1:], ranges).values()
    size, moved = jnp.concatenate([x.reshape(-1, 2) for x in found]).sum(0)
    if moved < 1e-6 * size:
        raise ValueError("GPTQ has already rounded these weights. Wrap the float model again.")


def fit_integer_layers(
    prepared: Sequence[Prepared],
    observe: Callable[[Iterable[Prepared]], tuple[Ranges, Ranges]],
    track: tuning.Track,
) -> tuple[Ranges, Ranges, Leaves]:
    """The ranges and steps that `observe` calibrates, and the leaves that are fitted to them."""
    call, state, _ = prepared[0]
    batches = [integer.Batch(lifted, inputs) for lifted, _, inputs in _traced(prepared, lift_call)]
    trained = frozenset(n for n, leaf in enumerate(call.subject.leaves()) if leaf.is_trained)
    editor = integer.Editor(batches[0].lifted, state, trained)
    integer.equalize(editor, batches)
    equalized = [(own, replaced(x, editor.changed), inputs) for own, x, inputs in prepared]
    ranges, steps = observe(track(equalized, "Calibrating"))
    return ranges | integer.round_layers(editor, batches, ranges, track), steps, editor.changed


def _traced(prepared: Sequence[Prepared], trace: Callable[..., Any]) -> list[tuple[Any, Any, Any]]:
    """Each batch, with its trace in place of its call. Batches of one shape share a trace."""
    if any(isinstance(x, jax.Array) and not x.is_fully_addressable for x in prepared[0][1]):
        raise ValueError("Fitting runs in one process. Calibrate there, and restore the result.")
    traces: dict[Any, Any] = {}
    batches = []
    for call, state, inputs in prepared:
        if (form := (call, *map(jax.typeof, inputs))) not in traces:
            traces[form] = trace(call, state, inputs)
        batches.append((traces[form], state, inputs))
    return batches


def replaced(state: Sequence[Any], leaves: Leaves) -> list[Any]:
    if max(leaves, default=-1) >= len(state):
        raise ValueError("GPTQ rounds a model's own weights, not those among its arguments.")
    return [leaves.get(number, x) for number, x in enumerate(state)]
