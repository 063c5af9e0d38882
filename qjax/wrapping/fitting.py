"""Calibration that changes weights, for a recipe with the method "gptq"."""

from collections.abc import Sequence
from typing import Any

import jax

from qjax import tuning
from qjax.wrapping.engines import ForXla, Ranges
from qjax.wrapping.subject import Prepared

Leaves = dict[int, jax.Array]  # New arrays for some of a call's state, by their number in it.


def fit_weights(prepared: Sequence[Prepared], track: tuning.Track) -> tuple[Leaves, Ranges]:
    """From each batch's call, state and inputs. Batches of one shape share a trace."""
    engines: dict[Any, ForXla] = {}
    batches = []
    for call, state, inputs in prepared:
        if (form := (call, *map(jax.typeof, inputs))) not in engines:
            engines[form] = ForXla(call, state, inputs)
        batches.append((engines[form].engine, state, inputs))
    return tuning.fit_weights(batches, track)


def replaced(state: Sequence[Any], leaves: Leaves) -> list[Any]:
    if max(leaves, default=-1) >= len(state):
        raise ValueError("GPTQ rounds a model's own weights, not those among its arguments.")
    return [leaves.get(number, x) for number, x in enumerate(state)]
