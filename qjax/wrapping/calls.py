"""A quantized call, and how it moves the quantizer's state."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.errors import NotCalibratedError
from qjax.integer.learned import Learned
from qjax.kernels.sharding import replicated
from qjax.numerics import ranges as numeric
from qjax.wrapping.engines import Engine, Ranges, check_recipe_fits, engine_for
from qjax.wrapping.subject import Call, Changes
from qjax.xla.roundings import FITTED, HISTORY

# Calibration sees a batch norm's running statistics, and training the batch's. In a new model the
# two are far apart, so for this many steps a range that is this many times off is replaced.
_SETTLING_STEPS, _FAR_OFF = 32, 3


class QuantizerState(NamedTuple):
    ranges: Ranges  # By layer, with a last axis for (low, high). The empty range is (inf, -inf).
    step: Any  # How many calls there have been in train mode.


class Mode(NamedTuple):
    frozen: bool
    complete: bool = False  # Whether every range is known to be set, which spares a check.
    check_recipe: bool = False


def run(
    call: Call, mode: Mode, state: list[Any], inputs: list[Any], quantizer: QuantizerState
) -> tuple[Any, Changes, QuantizerState | None]:
    """The output, the variables that changed, and the quantizer's new state unless it is frozen."""
    mode = mode._replace(frozen=mode.frozen or call.recipe.fits_weights)
    calibrated = _calibrated(quantizer.ranges)
    arrays = list(calibrated.values())
    if (
        mode.frozen
        and not mode.complete
        and not any(isinstance(x, jax.core.Tracer) for x in arrays)
    ):
        mode = mode._replace(complete=all(are_set(calibrated).values()))
        if arrays and not mode.complete:
            check_calibrated(calibrated)
    return _run(call, mode, state, inputs, quantizer)


def empty_range(shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(np.broadcast_to(np.array(numeric.EMPTY, np.float32), shape))


def are_set(ranges: Ranges) -> dict[str, bool]:
    return {k: bool((x[..., 0] <= x[..., 1]).all()) for k, x in jax.device_get(ranges).items()}


def check_calibrated(ranges: Ranges) -> Ranges:
    if not any((x[..., 0] <= x[..., 1]).any() for x in jax.device_get(list(ranges.values()))):
        raise NotCalibratedError()
    return ranges


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    call: Call, mode: Mode, state: list[Any], inputs: list[Any], quantizer: QuantizerState
) -> tuple[Any, Changes, QuantizerState | None]:
    engine, recipe = engine_for(call, state, inputs), call.recipe
    if mode.check_recipe:
        check_recipe_fits(call, [engine])
    ranges = lax.stop_gradient(ranges_for(engine, quantizer.ranges, mode.frozen))

    def from_this_batch(ranges: Ranges) -> Ranges:
        seen = engine.run(*lax.stop_gradient((state, inputs)), None)[1]
        return {k: numeric.or_else(x, seen[k]) if k in seen else x for k, x in ranges.items()}

    # One test for the whole model: a layer that chose for itself would have to find its maximum
    # before it could round, which is the pass that a history saves.
    if histories := {k: _informative(x) for k, x in ranges.items() if k.endswith(HISTORY)}:
        ranges |= _unless_set(histories, from_this_batch, jnp.all)
    if mode.frozen:
        engine.check_ships()
        fitted = {name: x for name, x in ranges.items() if name.endswith(FITTED)}
        # A static range that is empty gives way to the data's own. A fitted one cannot.
        if (needed := fitted or _calibrated(ranges)) and not mode.complete:
            ranges |= _unless_set(needed, _fail_when_run, jnp.all if fitted else jnp.any)
        (output, changes), _ = engine.run(state, inputs, ranges, mode.complete)
        return output, changes, None

    if engine.needs_all_ranges and not mode.complete:
        ranges = _unless_set(ranges, from_this_batch)
    step = quantizer.step
    started = step >= recipe.start_step if recipe.start_step else None
    (output, changes), observed = engine.run(state, inputs, ranges, mode.complete, started)
    momentum: Any = recipe.range_momentum
    if recipe.freeze_step is not None:
        momentum = jnp.where(step >= recipe.freeze_step, 1, momentum)
    settling = (step < _SETTLING_STEPS) & (momentum < 1) if engine.has_live_layers else None
    moved = {
        name: (_push if name in histories else _move)(ranges[name], seen, momentum, settling)
        for name, seen in observed.items()
    }
    return (
        output,
        changes,
        QuantizerState(ranges | moved, step + (step < 2**31 - 1).astype(step.dtype)),
    )


def ranges_for(engine: Engine, stored: Mapping[str, jax.Array], required: bool) -> Ranges:
    """The ranges that a call uses. Those that are not stored are empty, unless `required`."""
    for name, shape in engine.range_shapes.items():
        if name in stored and stored[name].shape != shape:
            raise ValueError(
                f"The range of {name!r} has the shape {stored[name].shape}, not {shape}."
            )
        if name not in stored and required and not name.endswith(HISTORY):
            raise NotCalibratedError(f"range for {name!r}")
    shapes = engine.range_shapes.items()
    return {name: stored[name] if name in stored else empty_range(shape) for name, shape in shapes}


def initial_steps(learned: Learned) -> dict[str, jax.Array]:
    """The parameters of learned step sizes. They correct the ranges, so they start at zero."""
    return {name: jnp.zeros(shape, jnp.float32) for name, shape in learned.shapes.items()}


def _calibrated(ranges: Ranges) -> Ranges:
    """Those that eval mode cannot do without."""
    return {name: x for name, x in ranges.items() if not name.endswith(HISTORY)}


def _informative(history: jax.Array) -> jax.Array:
    """Empty if it holds only zeros, which say nothing of the scale that the next call needs."""
    return jnp.where(history.any((-2, -1), keepdims=True), history, empty_range(history.shape))


def _unless_set(ranges: Ranges, otherwise: Any, enough: Any = jnp.any) -> Ranges:
    low, high = jnp.concatenate([x.reshape(-1, 2) for x in ranges.values()]).T
    return lax.cond(enough(low <= high), lambda ranges: ranges, otherwise, ranges)


def _fail_when_run(ranges: Ranges) -> Ranges:
    def fail(ranges: Ranges) -> Ranges:
        for name, is_set in are_set(check_calibrated(ranges)).items():
            if not is_set and name.endswith(FITTED):
                raise NotCalibratedError(f"range for {name!r}")
        return ranges

    return jax.pure_callback(fail, ranges, ranges, vmap_method="sequential")


@jax.jit
def _push(history: jax.Array, seen: jax.Array, momentum: Any, _: None) -> jax.Array:
    """`history` with the range of this call in front, unless it is frozen or saw nothing."""
    newest = seen[..., :1, :]
    pushed = jnp.concatenate([newest, history[..., :-1, :]], -2)
    moves = (momentum < 1) & (newest[..., :1] <= newest[..., 1:])
    return replicated(jnp.where(moves, pushed, history))


@jax.jit
def _move(
    current: jax.Array, seen: jax.Array, momentum: Any, settling: jax.Array | None
) -> jax.Array:
    old, new = (current[..., 0], current[..., 1]), (seen[..., 0], seen[..., 1])
    if settling is not None:
        before, after = old[1] - old[0], new[1] - new[0]
        far_off = (after > before * _FAR_OFF) | (after * _FAR_OFF < before)
        momentum = jnp.where(settling & far_off, 0, momentum)
    return replicated(jnp.stack(numeric.moving_average(old, new, momentum), -1))
