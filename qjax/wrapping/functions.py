"""`transform`: quantization for a plain function of a parameter tree."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.recipe import Recipe
from qjax.serving.weight import is_packed
from qjax.wrapping import calibration, calls, integer, serving
from qjax.wrapping.arguments import Arguments, Signature, split
from qjax.wrapping.calls import QuantizerState
from qjax.wrapping.fitting import replaced
from qjax.wrapping.settings import snapshot
from qjax.wrapping.subject import Call, Changes, Example, Leaf, Path, Prepared


def transform(
    function: Callable[..., Any],
    recipe: str | os.PathLike[str] | Recipe,
    *example: Any,
    **options: Any,
) -> "Transformed":
    """`function(params, *args, **kwargs)`, run through quantization. Its weights are in `params`.

    An integer recipe needs an example of the other arguments, with the options of eval mode.
    """
    return Transformed(function, Recipe.load(recipe), Example.of("__call__", example, options))


class WithSteps(NamedTuple):
    """A function's parameters, and those of its learned step sizes. An optimizer trains both."""

    params: Any
    qjax: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Transformed:
    """Static ranges are explicit state: `calibrate` and `train` return it, and calls take it."""

    function: Callable[..., Any]
    recipe: Recipe
    example: Example | None

    def __call__(
        self, params: Any, *args: Any, state: QuantizerState | None = None, **kwargs: Any
    ) -> Any:
        """The output, with frozen ranges."""
        return self._run(True, params, Arguments(*args, **kwargs), state)[0]

    def train(
        self, params: Any, *args: Any, state: QuantizerState | None = None, **kwargs: Any
    ) -> tuple[Any, QuantizerState]:
        """The output, and the state with its ranges moved towards this batch's."""
        output, _, moved = self._run(False, params, Arguments(*args, **kwargs), state)
        return output, moved

    def calibrate(
        self, params: Any, batches: Iterable[Any], *, progress: bool = True, **options: Any
    ) -> QuantizerState:
        if self.recipe.fits_weights:
            raise TypeError(
                "GPTQ changes the weights too: params, state = quantized.fit(params, batches)."
            )
        return self._calibrate(params, batches, options, progress, False)[1]

    def fit(
        self, params: Any, batches: Iterable[Any], *, progress: bool = True, **options: Any
    ) -> tuple[Any, QuantizerState]:
        """`calibrate`, which also returns `params` with fitted weights: see `qjax.calibrate`."""
        return self._calibrate(params, batches, options, progress, self.recipe.learns_weight_steps)

    def _calibrate(
        self, params: Any, batches: Iterable[Any], options: Any, progress: bool, fit: bool
    ) -> tuple[Any, QuantizerState]:
        def prepare(arguments: Arguments) -> Prepared:
            return self.prepare(
                params, self.example.signature.completing(arguments) if self.example else arguments
            )

        found = calibration.calibrate(prepare, batches, self.example, options, progress, fit, {})
        leaves, tree = jax.tree.flatten(params, is_packed)
        state = QuantizerState(found.ranges, jnp.zeros((), jnp.int32))
        return jax.tree.unflatten(tree, replaced(leaves, found.leaves)), state

    def with_steps(self, params: Any) -> WithSteps:
        """For a recipe that learns step sizes: what to pass and train in place of `params`.

        The steps start as calibrated, so call this again after calibrating anew.
        """
        if self.example is None:
            raise TypeError("To learn step sizes, give transform an example of the inputs.")
        params = params.params if isinstance(params, WithSteps) else params
        call, leaves, _ = self.prepare(params, Arguments())
        lifted = integer.lift_call(
            dataclasses.replace(call, signature=self.example.signature), leaves, self.example.inputs
        )
        return WithSteps(params, calls.initial_steps(lifted.learned))

    def convert(self, params: Any, state: QuantizerState | None = None) -> Any:
        """A function of the other arguments alone, ready to ship: see `qjax.convert`."""
        state = state or _NO_STATE
        if self.recipe.target == "xla":
            return serving.convert_function(self, params, state.ranges)
        call, leaves, _ = self.prepare(params, Arguments())
        return integer.convert(call, leaves, state.ranges)

    def prepare(self, params: Any, arguments: Arguments) -> Prepared:
        params, steps = params if isinstance(params, WithSteps) else (params, {})
        given, (leaves, tree) = split(arguments), jax.tree.flatten(params, is_packed)
        subject = _Function(self.function, snapshot([self.function]), tree, tuple(sorted(steps)))
        call = Call(subject, self.recipe, "__call__", given.signature, self.example)
        return call, leaves + jax.tree.leaves(steps) + given.keys, given.inputs

    def _run(
        self, frozen: bool, params: Any, arguments: Arguments, state: QuantizerState | None
    ) -> Any:
        call, leaves, inputs = self.prepare(params, arguments)
        return calls.run(
            call, calls.Mode(frozen, check_recipe=True), leaves, inputs, state or _NO_STATE
        )


_NO_STATE = QuantizerState({}, np.int32(0))


@dataclasses.dataclass(frozen=True)
class _Function:
    function: Callable[..., Any]
    settings: list[Any] = dataclasses.field(hash=False)  # A snapshot of `function`.
    tree: Any
    steps: tuple[str, ...]

    def leaves(self) -> list[Leaf]:
        paths = jax.tree.leaves_with_path(self.tree.unflatten([0] * self.tree.num_leaves))
        names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths)
        own = [Leaf(Path(("params", name or "params")), True, True) for name in names]
        return own + [Leaf(Path(("qjax", name)), True, False, name) for name in self.steps]

    def call(
        self,
        method: str,
        signature: Signature,
        state: Sequence[Any],
        inputs: Sequence[Any],
        *,
        as_shipped: bool = False,
    ) -> tuple[Any, Changes]:
        count = self.tree.num_leaves
        keys = (
            map(jax.random.key, itertools.count())
            if as_shipped
            else iter(state[count + len(self.steps) :])
        )
        arguments = signature.fill(inputs, keys, iter(()))
        return self.function(
            self.tree.unflatten(state[:count]), *arguments.args, **arguments.kwargs
        ), []
