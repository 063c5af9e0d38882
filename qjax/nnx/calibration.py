"""`calibrate`: the range of each activation, from the float model in eval mode."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from rich.console import Console
from rich.progress import track

from qjax.integer.schedule import schedule
from qjax.integer.simulation import Simulation
from qjax.nnx import arguments
from qjax.nnx.capture import Capture, capture
from qjax.nnx.quantizer import Ranges
from qjax.nnx.wrapped import check_inputs, quantizer_of, spread
from qjax.numerics.ranges import EMPTY


def calibrate(model: nnx.Module, batches: Iterable[Any], *, progress: bool = True) -> None:
    """Sets each activation range of a wrapped model to the extremes that `batches` produce.

    Nothing else changes: not the mode, the batch statistics or the random streams. NaN,
    infinities and mask values such as -1e30 do not count.

    Args:
      batches: an iterable of inputs, or of tuples of inputs.
      progress: whether to show a progress bar on a terminal.
    """
    own = quantizer_of(model)
    if hasattr(batches, "shape") and np.ndim(batches) == own.setup.example[0].ndim:  # type: ignore
        raise TypeError("calibrate takes an iterable of batches. For one batch x, pass [x].")
    captured, state = capture(own.setup, model)
    empty: Ranges = {name: jnp.array(EMPTY, jnp.float32) for name in own.ranges}
    ranges = empty
    console = Console(stderr=True)
    hidden = not (progress and console.is_terminal)
    total = operator.length_hint(batches) or None
    for batch in track(
        batches, "Calibrating", total, console=console, transient=True, disable=hidden
    ):
        given = arguments.split(spread(batch), {})
        check_inputs(own.setup, given)
        # Waiting keeps a lazy source of batches from running ahead and filling the memory.
        ranges = jax.block_until_ready(_widen(captured, state, given.inputs, ranges))
    if ranges is empty:
        raise ValueError("calibrate got no batches. Was the iterator used up already?")
    for name, (low, high) in jax.device_get(ranges).items():
        if not low <= high:
            raise ValueError(
                f"Calibration saw no finite value in {name!r}. Check data and weights."
            )
    own.write(ranges)
    own.calibrated = True


@functools.partial(jax.jit, static_argnums=0)
def _widen(
    captured: Capture, state: list[jax.Array], inputs: list[jax.Array], ranges: Ranges
) -> Ranges:
    lifted = captured.lift(state, inputs, ranges)
    steps = schedule(lifted, lifted.program, captured.parameters)
    observed = Simulation(lifted, lifted.program, steps, state, inputs, None).observed
    return ranges | {
        name: jnp.stack([jnp.minimum(ranges[name][0], low), jnp.maximum(ranges[name][1], high)])
        for name, (low, high) in observed.items()
    }
