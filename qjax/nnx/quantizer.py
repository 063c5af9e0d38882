"""The state that wrapping adds to a model. Optimizers see only its learned step sizes."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import errors, nnx

from qjax.recipe import Recipe
from qjax.wrapping.calls import QuantizerState, empty_range
from qjax.wrapping.subject import Example


class ActivationRange(nnx.Variable):
    """float32, with a last axis for (low, high)."""


class LearnedStep(nnx.Param):
    """The logarithm of a correction to a calibrated step size. It starts at zero."""


class QuantizerStep(nnx.Variable):
    """How many calls there have been in train mode."""


@dataclasses.dataclass(frozen=True)
class Setup:
    """What `wrap` was given."""

    float_class: type
    recipe: Recipe
    example: Example
    others: tuple[Example, ...] = ()  # Of further methods.


class Quantizer(nnx.Module):
    def __init__(
        self,
        setup: Setup,
        shapes: Mapping[str, tuple[int, ...]],
        steps: Mapping[str, jax.Array],
        frozen: bool,
    ) -> None:
        self.setup = nnx.static(setup)
        self.ranges = nnx.data(
            {name: ActivationRange(empty_range(s)) for name, s in shapes.items()}
        )
        self.learned = nnx.data({name: LearnedStep(x) for name, x in steps.items()} or None)
        # Without ranges or a start to wait for, a call changes nothing, as in the float model.
        counts = bool(shapes or setup.recipe.start_step)
        self.step = nnx.data(QuantizerStep(jnp.zeros((), jnp.int32)) if counts else None)
        # Flax's train() and eval() set the attribute of this name, wherever they find it.
        self.use_running_average = frozen
        # Spares compiled calls a check. A restored model has its ranges without having this.
        self.calibrated = False

    def set_view(
        self, use_running_average: bool | None = None, deterministic: bool | None = None
    ) -> None:
        """For `nnx.view`."""
        if (
            frozen := deterministic if use_running_average is None else use_running_average
        ) is not None:
            self.use_running_average = frozen

    def read(self) -> QuantizerState:
        ranges = {name: variable.get_value() for name, variable in self.ranges.items()}
        return QuantizerState(ranges, None if self.step is None else self.step.get_value())

    def write(self, ranges: Mapping[str, jax.Array], step: jax.Array | None = None) -> None:
        if unknown := ranges.keys() - self.ranges.keys():
            raise ValueError(
                f"This call reaches {min(unknown)!r}, which the examples given to wrap do not, so "
                "the model has no place for its range. Add an example to wrap's `methods`."
            )
        try:
            for name, value in ranges.items():
                self.ranges[name].set_value(value)
            if step is not None and self.step is not None:
                self.step.set_value(step)
        except errors.TraceContextError as error:
            error.add_note(
                "In train mode a quantized model updates its ranges, as a batch norm does its "
                "statistics. Pass the model to an NNX transform, or merge it with copy=True and "
                "return its state. To train with frozen ranges, call model.qjax.eval()."
            )
            raise
