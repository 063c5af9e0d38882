"""The state that wrapping adds to a model: the range of each activation."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from qjax.errors import NotCalibratedError
from qjax.nnx.capture import Setup
from qjax.numerics import ranges

Ranges = dict[str, jax.Array]


class ActivationRange(nnx.Variable):
    """(low, high) in float32. Being no `nnx.Param`, it is left alone by optimizers."""


class Quantizer(nnx.Module):
    def __init__(self, setup: Setup, names: Iterable[str], frozen: bool) -> None:
        self.setup = nnx.static(setup)
        empty = np.array(ranges.EMPTY, np.float32)
        self.ranges = nnx.data({name: ActivationRange(jnp.array(empty)) for name in names})
        # Flax's train() and eval() set the attribute of this name, wherever they find it.
        self.use_running_average = frozen
        # Spares compiled calls a check. A restored model has its ranges without having this.
        self.calibrated = False

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def read(self) -> Ranges:
        return {name: variable.get_value() for name, variable in self.ranges.items()}

    def write(self, values: Mapping[str, jax.Array]) -> None:
        for name, value in values.items():
            self.ranges[name].set_value(value)


def all_known(values: Ranges) -> jax.Array:
    low, high = jnp.stack(list(values.values())).T
    return jnp.all(low <= high)


def check_known(values: Ranges) -> None:
    if not all(low <= high for low, high in jax.device_get(list(values.values()))):
        raise NotCalibratedError(
            "The model has no activation ranges yet. Call qjax.calibrate(model, batches), or train "
            "it, or restore a checkpoint, before you evaluate, convert or export it."
        )


def check_known_when_run(values: Ranges) -> Ranges:
    """`values`, through a check that compiled code cannot drop."""

    def fail(values: Ranges) -> Ranges:
        check_known(values)
        return values

    values = lax.stop_gradient(values)
    return lax.cond(
        all_known(values),
        lambda: values,
        lambda: jax.pure_callback(fail, values, values, vmap_method="sequential"),
    )


def moving_average(current: Ranges, observed: Ranges, momentum: float) -> Ranges:
    """`current`, with each range that was observed moved towards that by `1 - momentum`."""
    return current | {name: _move(current[name], seen, momentum) for name, seen in observed.items()}


@jax.jit
def _move(current: jax.Array, seen: jax.Array, momentum: float) -> jax.Array:
    return jnp.stack(ranges.moving_average(tuple(current), tuple(seen), momentum))
