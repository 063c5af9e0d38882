"""Converting a model under a recipe for XLA and calling the result, for any framework."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from qjax.errors import NotCalibratedError
from qjax.serving.conversion import pack_state
from qjax.serving.engine import ServingEngine
from qjax.serving.weight import is_packed
from qjax.wrapping.arguments import Arguments
from qjax.wrapping.calls import are_set
from qjax.wrapping.engines import Ranges
from qjax.wrapping.subject import Call, Changes, Example, Prepared, required


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ConvertedFunction:
    """A function with its parameters, of which the quantized ones are packed. It is a pytree."""

    params: Any
    ranges: Ranges
    transformed: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, state, inputs = self.transformed.prepare(self.params, Arguments(*args, **kwargs))
        return run(call, None, state, inputs, self.ranges)[0]


def convert_function(transformed: Any, params: Any, ranges: Ranges) -> ConvertedFunction:
    prepared = transformed.prepare(params, arguments_of(transformed.example))
    state, ranges = convert([prepared], ranges)
    return ConvertedFunction(prepared[0].subject.tree.unflatten(state), ranges, transformed)


def arguments_of(example: Example | None, make_node: Callable[[int], Any] = int) -> Arguments:
    """Stand-ins for the arguments of an example."""
    example = required(example)
    keys, nodes = (map(make, itertools.count()) for make in (jax.random.key, make_node))
    return example.signature.fill(example.inputs, keys, nodes)


def convert(
    calls: Sequence[Prepared],
    ranges: Ranges,
    adapters: Collection[int] = (),
    unfit: Collection[int] = (),
) -> tuple[list[Any], Ranges]:
    """The first call's leaves, packed where the calls quantize them, and the ranges still needed.

    With arrays of its own, the result outlives a step to which the wrapped model is donated.

    Args:
      calls: of one model, with whose leaves their states start.
      adapters: leaves that are to stay trainable.
      unfit: leaves that cannot hold a `PackedWeight`.
    """
    engines = [_engine(*each) for each in calls]
    calibrated = {name for name, is_set in are_set(ranges).items() if is_set}
    for engine, (call, _, _) in zip(engines, calls, strict=True):
        if missing := engine.xla.range_shapes.keys() - calibrated:
            raise NotCalibratedError(f"range for {min(missing)!r}")
        engine.uses.changing |= {*unfit, *_rewritten(engine, call)}
    call, state, _ = calls[0]
    paths = [str(leaf.path) for leaf in call.subject.leaves()]
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in state):
        raise TypeError(
            "convert needs the model's weights themselves: not abstract, nor under jit."
        )
    packed, kept = pack_state(engines, state, paths, ranges, adapters)
    leaves = [packed.get(leaf) or _copied(state[leaf]) for leaf in range(len(paths))]
    return leaves, jax.tree.map(_copied, dict(kept))


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(
    call: Call, known: frozenset[str] | None, state: list[Any], inputs: list[Any], ranges: Ranges
) -> tuple[Any, Changes]:
    """A call of a converted model, which had the leaves `known` when it was converted."""
    engine, leaves = _engine(call, state, inputs, known), call.subject.leaves()
    for leaf in engine.uses.changing | _rewritten(engine, call):
        if is_packed(state[leaf]):
            raise TypeError(
                f"{call.method}() changes {state[leaf].path!r}, which is packed. Call it before "
                "you convert the model."
            )
    output, changes = engine.run(jax.lax.stop_gradient(ranges))
    packed = {leaf.path for leaf, x in zip(leaves, state, strict=False) if is_packed(x)}
    return output, [(path, new) for path, new in changes if path not in packed]


def _rewritten(engine: ServingEngine, call: Call) -> set[int]:
    """The leaves that get new values. A lifted scan merely hands back those that it was given."""
    changed = dict(engine.results()[1])
    return {
        index
        for index, leaf in enumerate(call.subject.leaves())
        if leaf.path in changed and index not in jax.tree.leaves(changed[leaf.path])
    }


def _copied(x: Any) -> Any:
    return x.copy() if isinstance(x, jax.Array) else x


def _engine(
    call: Call, state: Sequence[Any], inputs: Sequence[Any], known: frozenset[str] | None = None
) -> ServingEngine:
    leaves = call.subject.leaves()
    paths = [
        x.path if is_packed(x) else str(leaf.path) for leaf, x in zip(leaves, state, strict=False)
    ]
    return ServingEngine(
        call.in_float,
        state,
        inputs,
        paths,
        frozenset(index for index, leaf in enumerate(leaves) if leaf.is_weight),
        call.recipe,
        frozenset(index for index, path in enumerate(paths) if known and path not in known),
    )
