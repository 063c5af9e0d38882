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
from qjax.numerics.guard import if_calibrated
from qjax.wrapping.engines import Engine, Ranges, check_recipe_fits, engine_for
from qjax.wrapping.subject import Call, Changes
from qjax.xla.roundings import FITTED, HISTORY, STATIC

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
    empty: frozenset[str] = frozenset()  # The ranges of which no part is set, as far as is known.


def run(
    call: Call, mode: Mode, state: list[Any], inputs: list[Any], quantizer: QuantizerState
) -> tuple[Any, Changes, QuantizerState | None]:
    """The output, the variables that changed, and the quantizer's new state unless it is frozen."""
    mode = mode._replace(frozen=mode.frozen or call.recipe.fits_weights)
    reads_ranges = mode.frozen or call.recipe.has_gptq
    if reads_ranges and not mode.complete and not _are_traced(quantizer.ranges):
        found = in_eval_mode(quantizer.ranges)
        mode = mode._replace(complete=found.complete, empty=found.empty)
    return _run(call, mode, state, inputs, quantizer)


def in_eval_mode(ranges: Ranges) -> Mode:
    """The mode of a frozen call, with what can be read from its ranges."""
    found = {name: numeric.is_set(np.asarray(x)) for name, x in ranges.items()}
    empty = frozenset(name for name, is_set in found.items() if not is_set.any())
    return Mode(True, all(is_set.all() for is_set in found.values()), empty=empty)


def empty_range(shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(np.broadcast_to(np.array(numeric.EMPTY, np.float32), shape))


def are_set(ranges: Ranges) -> dict[str, bool]:
    return {name: bool(numeric.is_set(x).all()) for name, x in jax.device_get(ranges).items()}


def checked(engine: Engine, ranges: Ranges, mode: Mode) -> Ranges:
    """`ranges`, if eval mode can run on them.

    A static range that is empty gives way to the data's own, so some may be. A fitted one cannot.
    """
    engine.check_ships()
    return _if_set(engine, ranges, mode)


def _if_set(engine: Engine, ranges: Ranges, mode: Mode) -> Ranges:
    fitted = _of_kind(FITTED, engine, ranges)
    if mode.complete or not (needed := fitted or _of_kind(STATIC, engine, ranges)):
        return ranges
    enough, missing = (jnp.all, engine.fitted) if fitted else (jnp.any, "activation ranges")
    if (any if fitted else all)(name in mode.empty for name in needed):
        raise NotCalibratedError(missing)
    return ranges | if_calibrated(enough(_which_are_set(needed)), needed, missing)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    call: Call, mode: Mode, state: list[Any], inputs: list[Any], quantizer: QuantizerState
) -> tuple[Any, Changes, QuantizerState | None]:
    engine, recipe = engine_for(call, state, inputs), call.recipe
    if mode.check_recipe:
        check_recipe_fits(call, [engine])
    ranges = lax.stop_gradient(ranges_for(engine, quantizer.ranges, mode.frozen or recipe.has_gptq))

    def from_this_batch(ranges: Ranges) -> Ranges:
        seen = engine.run(*lax.stop_gradient((state, inputs)), None)[1]
        return {k: numeric.or_else(x, seen[k]) if k in seen else x for k, x in ranges.items()}

    # One test for the whole model: a layer that chose for itself would have to find its maximum
    # before it could round, which is the pass that a history saves.
    if histories := _of_kind(HISTORY, engine, ranges):
        ranges |= _unless_set(jax.tree.map(_informative, histories), from_this_batch, jnp.all)
    if mode.frozen:
        ranges = checked(engine, ranges, mode)
        (output, changes), _ = engine.run(state, inputs, ranges, mode.complete)
        return output, changes, None

    if _of_kind(FITTED, engine, ranges):  # Training cannot find those.
        ranges = _if_set(engine, ranges, mode)
    elif engine.needs_all_ranges and not mode.complete:
        ranges = _unless_set(ranges, from_this_batch, jnp.any)
    step = quantizer.step
    started = step >= recipe.start_step if recipe.start_step else None
    (output, changes), observed = engine.run(state, inputs, ranges, mode.complete, started)
    momentum: Any = recipe.range_momentum
    if recipe.freeze_step is not None:
        momentum = jnp.where(step >= recipe.freeze_step, 1, momentum)
    settling = (step < _SETTLING_STEPS) & (momentum < 1) if engine.has_live_layers else None
    moved = {
        name: _push(ranges[name], seen, momentum)
        if name in histories
        else _move(ranges[name], seen, momentum, settling)
        for name, seen in observed.items()
    }
    step += (step < 2**31 - 1).astype(step.dtype)
    return output, changes, QuantizerState(ranges | moved, step)


def ranges_for(engine: Engine, stored: Mapping[str, jax.Array], required: bool) -> Ranges:
    """The ranges that a call uses. Those that are not stored are empty, unless `required`."""
    for name, shape in engine.range_shapes.items():
        if name in stored and stored[name].shape != shape:
            raise ValueError(
                f"The range of {name!r} has the shape {stored[name].shape}, not {shape}."
            )
        if name not in stored and required and engine.range_kinds[name] != HISTORY:
            raise NotCalibratedError(f"range for {name!r}")
    shapes = engine.range_shapes.items()
    return {name: stored[name] if name in stored else empty_range(shape) for name, shape in shapes}


def initial_steps(learned: Learned) -> dict[str, jax.Array]:
    """The parameters of learned step sizes. They correct the ranges, so they start at zero."""
    return {name: jnp.zeros(shape, jnp.float32) for name, shape in learned.shapes.items()}


def _are_traced(ranges: Ranges) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in ranges.values())


def _of_kind(kind: str, engine: Engine, ranges: Ranges) -> Ranges:
    return {name: x for name, x in ranges.items() if engine.range_kinds[name] == kind}


def _informative(history: jax.Array) -> jax.Array:
    """Empty if it holds only zeros, which say nothing of the scale that the next call needs."""
    return jnp.where(history.any((-2, -1), keepdims=True), history, empty_range(history.shape))


def _which_are_set(ranges: Ranges) -> jax.Array:
    return numeric.is_set(jnp.concatenate([x.reshape(-1, 2) for x in ranges.values()]))


def _unless_set(ranges: Ranges, otherwise: Any, enough: Any) -> Ranges:
    return lax.cond(enough(_which_are_set(ranges)), lambda ranges: ranges, otherwise, ranges)


@jax.jit
def _push(history: jax.Array, seen: jax.Array, momentum: Any) -> jax.Array:
    """`history` with the range of this call in front, unless it is frozen or saw nothing."""
    newest = seen[..., :1, :]
    pushed = jnp.concatenate([newest, history[..., :-1, :]], -2)
    moves = (momentum < 1) & numeric.is_set(newest)[..., None]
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
