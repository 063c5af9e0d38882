"""An NNX model as a pure function of a flat list of arrays."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from qjax.nnx.quantizer import ActivationRange, LearnedStep, QuantizerStep
from qjax.nnx.sublayers import unguard
from qjax.serving.weight import is_packed
from qjax.wrapping.arguments import Signature
from qjax.wrapping.settings import snapshot
from qjax.wrapping.subject import Changes, Leaf, Path


@dataclasses.dataclass(frozen=True)
class Capture:
    """Everything but the arrays of a model, and of the NNX objects among a call's arguments."""

    float_class: type
    graphdef: Any = dataclasses.field(hash=False)  # Layers may keep lists, such as their padding.
    settings: list[Any] = dataclasses.field(hash=False)  # A snapshot of the plain attributes.
    paths: tuple[tuple[Any, ...], ...]
    tree: Any

    def leaves(self) -> list[Leaf]:
        records = nnx.Cache | nnx.Intermediate | nnx.RngState
        own = ActivationRange | LearnedStep | QuantizerStep
        return [
            Leaf(
                Path(path),
                isinstance(variable, nnx.Param),
                not isinstance(variable, records | own),
                path[-1] if isinstance(variable, LearnedStep) else None,
            )
            for path, variable in zip(
                self.paths, self.tree.unflatten([0] * self.tree.num_leaves), strict=True
            )
            for _ in jax.tree.leaves(variable)
        ]

    def call(
        self,
        method: str,
        signature: Signature,
        state: Sequence[Any],
        inputs: Sequence[Any],
        *,
        as_shipped: bool = False,
    ) -> tuple[Any, Changes]:
        variables = self.tree.unflatten(state[: self.tree.num_leaves])
        model, *others = nodes = nnx.unflatten(self.graphdef, variables)
        object.__setattr__(model, "__class__", self.float_class)
        unguard(nodes)
        keys: Iterator[Any] = iter(state[self.tree.num_leaves :])
        given: Iterator[Any] = iter(others)
        if as_shipped:
            enter_eval_mode(model)
            keys, given = map(jax.random.key, itertools.count()), map(nnx.Rngs, itertools.count())
        before = {path: jax.tree.leaves(x) for path, x in _variables(nodes)}
        arguments = signature.fill(inputs, keys, given)
        output = getattr(model, method)(*arguments.args, **arguments.kwargs)
        return output, [
            (Path(path), variable)
            for path, variable in _variables(nodes)
            if [*map(id, jax.tree.leaves(variable))] != [*map(id, before.get(path, ()))]
        ]


def capture(
    float_class: type, nodes: Sequence[Any], restore: Callable[[Any], Any] | None = None
) -> tuple[Capture, list[Any]]:
    """`nodes` is the model, and then the NNX objects among the arguments.

    `restore` gives the variable that the float model would have in place of each.
    """
    graphdef, flat = nnx.flatten(list(nodes), graph=True)
    variables = [*map(restore, flat.leaves)] if restore else flat.leaves
    leaves, tree = jax.tree.flatten(variables, is_packed if restore else None)
    settings = snapshot([x.value for _, x in graphdef.attributes if hasattr(x, "value")])
    return Capture(float_class, graphdef, settings, flat.paths, tree), leaves


def _variables(nodes: Sequence[Any]) -> Any:
    """With their paths. `nnx.state` sorts those, which fails on a list under `nnx.capture`."""
    return nnx.flatten(list(nodes), graph=True)[1]


def apply_changes(nodes: Sequence[Any], changes: Changes) -> None:
    if changes:
        nnx.update(list(nodes), nnx.from_flat_state([(path.parts, new) for path, new in changes]))


def is_node(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Rngs | nnx.RngStream | nnx.Module | nnx.Variable)


def enter_eval_mode(model: nnx.Module) -> None:
    model.eval()
    model.set_attributes(training=False, is_training=False, raise_if_not_found=False)
