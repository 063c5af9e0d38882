"""Which ranges of a lifted model are learned, and how their parameters reach the graph."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from qjax.integer import feedback, learning
from qjax.integer.ops import Params

Ranges = Mapping[str, jax.Array]  # (low, high) by tensor.


def weights_key(layer: str) -> str:
    """The name of the range of a layer's weights, and of its parameter."""
    return f"{layer}:kernel"


def feedback_key(layer: str) -> str:
    """The name under which the ranges hold a layer's statistics for the method "gptq"."""
    return f"{layer}:feedback"


@dataclasses.dataclass(frozen=True)
class Learned:
    """Attributes:
    activations: for each learned range, its parameter's name. Tensors on one grid share one.
    weights: for each layer whose weights have learned steps, the number of channels.
    with_gptq: for those of them with the method "gptq", the number of groups and of a sum's terms.
    leaves: where in the model's state each parameter is. Calibration needs none.
    """

    activations: Mapping[str, str] = dataclasses.field(default_factory=dict)
    weights: Mapping[str, int] = dataclasses.field(default_factory=dict)
    with_gptq: Mapping[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    leaves: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the parameters: one number for each end of an activation's range, or each channel."""
        by_channel = {weights_key(layer): (count,) for layer, count in self.weights.items()}
        return {**dict.fromkeys(self.activations.values(), (2,)), **by_channel}

    @property
    def range_shapes(self) -> dict[str, tuple[int, ...]]:
        by_channel = {weights_key(layer): (count, 2) for layer, count in self.weights.items()}
        return {**dict.fromkeys(self.activations, (2,)), **by_channel}

    @property
    def feedback_shapes(self) -> dict[str, tuple[int, ...]]:
        layers = self.with_gptq.items()
        return {feedback_key(layer): feedback.stored_shape(*sizes) for layer, sizes in layers}

    def calibrated(self, layer: str, known: Ranges) -> Params:
        """The params that a layer with learned steps takes from the ranges."""
        own = {"feedback": known[feedback_key(layer)]} if layer in self.with_gptq else {}
        return own | {"limit": known[weights_key(layer)][:, 1]}

    def stretches(self, state: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """For each learned range, its correction in octaves."""
        for name, shape in self.shapes.items():
            if name not in self.leaves:
                raise ValueError(
                    f"The recipe learns the step size of {name!r}, and the parameters hold none. "
                    "In Linen, init and qjax.linen.calibrate add them; for a transformed "
                    "function, pass the parameters that its with_steps returns."
                )
            if (found := state[self.leaves[name]].shape) != shape:
                raise ValueError(f"The step size of {name!r} has the shape {found}, not {shape}.")
        owners = {name: name for name in self.shapes} | dict(self.activations)
        return {key: learning.stretch_of(state[self.leaves[name]]) for key, name in owners.items()}

    def apply(
        self, state: Sequence[jax.Array], params: Mapping[str, Params], known: Ranges
    ) -> tuple[dict[str, Params], dict[str, jax.Array]]:
        """The params and the ranges of the graph, with what has been learned."""
        stretches, params = self.stretches(state), dict(params)
        for layer in self.weights:
            stretch = stretches[weights_key(layer)]
            params[layer] = params[layer] | self.calibrated(layer, known) | {"stretch": stretch}
        moved = {key: learning.stretched(known[key], stretches[key]) for key in self.activations}
        return params, {**known, **moved}
