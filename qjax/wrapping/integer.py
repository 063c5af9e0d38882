"""The one call that an integer model ships: lifting it to a graph, and converting that."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from qjax.errors import NotCalibratedError, UnsupportedOpError
from qjax.integer import conversion
from qjax.integer.graph import Shape
from qjax.integer.lifting import Lifted, lift
from qjax.integer.model import IntegerModel
from qjax.kernels.sharding import replicated
from qjax.numerics.ranges import is_set
from qjax.tracing.program import ancestry, trace
from qjax.wrapping.subject import Call, Example, required


def lift_call(call: Call, state: Sequence[Any], inputs: Sequence[Any]) -> Lifted:
    """The graph of the model in eval mode, with the options of the example."""
    example = call.example or Example(call.method, call.signature, tuple(inputs))
    _check_like_example(call, example, inputs)
    function = functools.partial(
        call.subject.call, example.method, example.signature, as_shipped=True
    )
    program, leaves = trace(function, state, inputs), call.subject.leaves()
    output, changes = program.result
    outputs = jax.tree.leaves(output)
    rewritten = {
        path for path, new in changes if any(v.is_activation for v in jax.tree.leaves(new))
    }
    read = {v for equation in ancestry(outputs, lambda value: False) for v in equation.inputs}
    for leaf, value in zip(leaves, program.state, strict=False):
        if leaf.path in rewritten and value in read:
            raise UnsupportedOpError(
                f"The model carries {str(leaf.path)!r} from one call to the next in eval mode, and "
                "an integer model has no state. Pass it in as an input, and return its new value."
            )
    steps = {leaf.step_of: index for index, leaf in enumerate(leaves) if leaf.step_of}
    return lift(program, outputs, [str(leaf.path) for leaf in leaves], call.recipe, steps)


def convert(call: Call, state: Sequence[Any], ranges: Mapping[str, jax.Array]) -> IntegerModel:
    example = required(call.example)
    call = dataclasses.replace(call, method=example.method, signature=example.signature)

    def lift_at(shapes: Sequence[Shape]) -> Lifted:
        inputs = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in example.inputs))
        return lift_call(call, state, list(inputs))

    lifted = lift_at([x.shape for x in example.inputs])
    learned = lifted.learned
    for name in (*lifted.graph.range_names, *learned.range_shapes, *learned.feedback_shapes):
        if name not in ranges or not is_set(ranges[name]).all():
            raise NotCalibratedError(f"range for {name!r}")
    graph, numbers = conversion.convert(lifted, lift_at, [*map(_within_reach, state)], ranges)
    output_tree = jax.tree.structure(lifted.program.result[0])
    return IntegerModel(numbers, graph, example.signature.input_tree(), output_tree)


def _within_reach(x: Any) -> Any:
    """Each process makes the whole integer model, so it needs the shards of the others."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return jax.jit(replicated)(x)
    return x


def _check_like_example(call: Call, example: Example, inputs: Sequence[Any]) -> None:
    if call.method != example.method:
        raise TypeError(
            f"An integer model is one method, here {example.method}(); {call.method}() would run "
            "in float. Name it in wrap's `methods` instead, or use the float model."
        )
    trees = example.signature.input_tree(), call.signature.input_tree()
    expected, got = ([(len(x.shape), x.dtype) for x in xs] for xs in (example.inputs, inputs))
    if trees[0] != trees[1] or expected != got:
        wrapped_with, given = (
            tree.unflatten(f"{x.dtype}{list(x.shape)}" for x in xs)
            for tree, xs in zip(trees, (example.inputs, inputs), strict=True)
        )
        raise TypeError(f"The model was wrapped with inputs {wrapped_with}; got {given}.")
