"""An NNX model as a pure function of a flat list of arrays, which can be traced and lifted."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from qjax.integer.lifting import Lifted, lift
from qjax.nnx.arguments import Signature
from qjax.recipe import Recipe
from qjax.tracing.program import Program, trace


@dataclasses.dataclass(frozen=True)
class Setup:
    """What `wrap` was given."""

    float_class: type
    recipe: Recipe
    signature: Signature
    example: tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class Capture:
    """Everything but the arrays of a model and of the call's random streams. It is hashable."""

    setup: Setup
    graphdef: Any = dataclasses.field(hash=False)  # Layers may keep lists, such as their padding.
    paths: tuple[tuple[Any, ...], ...]
    tree: Any

    def lift(
        self, state: Sequence[Any], inputs: Sequence[Any], range_names: Collection[str] = ()
    ) -> Lifted:
        """The graph of the model in eval mode, with the options of the example.

        Once the model has ranges, the graph must need no others than `range_names`.
        """

        def call(state: list[jax.Array], inputs: list[jax.Array]) -> Any:
            model, *_ = self._merge(state)
            model.eval()
            unused = (_forever(lambda: jax.random.key(0)), _forever(lambda: nnx.Rngs(0)))
            args, kwargs = self.setup.signature.fill(inputs, *unused)
            return model(*args, **kwargs)

        program = trace(call, state, inputs)
        names = ["/".join(map(str, path[1:])) for path, _ in self._owners()]
        lifted = lift(
            program,
            jax.tree.leaves(program.result),
            names,
            lambda layer: self.setup.recipe.rule_for(layer).weights.top_code,
        )
        if range_names and (unknown := set(lifted.graph.range_names) - set(range_names)):
            raise ValueError(
                f"On inputs of shapes {[x.shape for x in inputs]} the model has a layer that it "
                f"lacks on the example: {min(unknown)!r}. Wrap it with an example of these shapes."
            )
        return lifted

    def trace(self, signature: Signature, state: Sequence[Any], inputs: Sequence[Any]) -> Program:
        """The model in its current mode. The result is its output and the state that it changed.

        `state` ends with the PRNG keys among the arguments.
        """

        def call(state: list[jax.Array], inputs: list[jax.Array]) -> Any:
            model, *rngs = nodes = self._merge(state)
            before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(nodes))}
            args, kwargs = signature.fill(inputs, iter(state[self.tree.num_leaves :]), iter(rngs))
            output = model(*args, **kwargs)
            changed = [
                (path, variable)
                for path, variable in nnx.to_flat_state(nnx.state(nodes))
                if [*map(id, jax.tree.leaves(variable))] != [*map(id, before.get(path, ()))]
            ]
            return output, nnx.from_flat_state(changed)

        return trace(call, state, inputs)

    @property
    def parameters(self) -> frozenset[int]:
        """Which of the state's arrays are trained."""
        owners = enumerate(self._owners())
        return frozenset(i for i, (_, variable) in owners if isinstance(variable, nnx.Param))

    def _owners(self) -> list[tuple[tuple[Any, ...], Any]]:
        variables = self.tree.unflatten([0] * self.tree.num_leaves)
        pairs = zip(self.paths, variables, strict=True)
        return [(path, variable) for path, variable in pairs for _ in jax.tree.leaves(variable)]

    def _merge(self, state: Sequence[jax.Array]) -> list[Any]:
        variables = self.tree.unflatten(state[: self.tree.num_leaves])
        flat = zip(self.paths, variables, strict=True)
        nodes = nnx.merge(self.graphdef, nnx.from_flat_state(list(flat)))
        object.__setattr__(nodes[0], "__class__", self.setup.float_class)
        return nodes


def capture(
    setup: Setup, model: nnx.Module, rngs: Sequence[nnx.Rngs] = ()
) -> tuple[Capture, list[jax.Array]]:
    graphdef, state = nnx.split([model, *rngs])
    flat = list(nnx.to_flat_state(state))
    leaves, tree = jax.tree.flatten([variable for _, variable in flat])
    return Capture(setup, graphdef, tuple(path for path, _ in flat), tree), leaves


def _forever(make: Callable[[], Any]) -> Iterator[Any]:
    return (make() for _ in itertools.count())
