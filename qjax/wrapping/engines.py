"""The two ways to run a call through quantization, behind one interface."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from qjax.errors import NotCalibratedError, RecipeError, UnsupportedOpError
from qjax.integer import conversion
from qjax.integer.graph import Shape
from qjax.integer.learned import Learned
from qjax.integer.lifting import Lifted, lift
from qjax.integer.lifting.widths import kind_of
from qjax.integer.model import IntegerModel
from qjax.integer.schedule import check_outputs, schedule
from qjax.integer.simulation import Simulation
from qjax.kernels.sharding import replicated
from qjax.tracing.program import ancestry, trace
from qjax.wrapping.subject import Call, Example
from qjax.xla.engine import XlaEngine
from qjax.xla.survey import ACTIVATION, survey

Ranges = dict[str, jax.Array]


class ForXla:
    needs_all_ranges = False
    has_live_layers = False
    learned = Learned()

    def __init__(self, call: Call, state: Sequence[Any], inputs: Sequence[Any]) -> None:
        leaves = call.subject.leaves()
        self.engine = XlaEngine(
            functools.partial(call.subject.call, call.method, call.signature),
            state,
            inputs,
            [str(leaf.path) for leaf in leaves],
            frozenset(index for index, leaf in enumerate(leaves) if leaf.is_weight),
            call.recipe,
        )
        self.range_shapes = self.engine.range_shapes
        self.layers = {site.name: site.kind for site in self.engine.sites}
        self.quantizes = any(self.engine.roundings.values())
        for site in self.engine.sites:
            if site.kind == "unreachable":
                warnings.warn(f"{site.name!r} stays float: {site.obstacle}.", stacklevel=2)

    def run(
        self,
        state: Sequence[Any],
        inputs: Sequence[Any],
        known: Ranges | None,
        complete: bool = True,
        started: jax.Array | None = None,
    ) -> tuple[Any, Ranges]:
        sites = self.engine.sites
        gates = (
            None if started is None else {s.name: lax.broadcast(started, s.stack) for s in sites}
        )
        return self.engine.run(state, inputs, known, complete=complete, gates=gates)[:2]

    def check_ships(self) -> None:
        pass


class ForIntegers:
    needs_all_ranges = True
    quantizes = True

    def __init__(self, call: Call, state: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.lifted = lift_call(call, state, inputs)
        self.program = trace(
            functools.partial(call.subject.call, call.method, call.signature), state, inputs
        )
        trained = frozenset(i for i, leaf in enumerate(call.subject.leaves()) if leaf.is_trained)
        self.steps = schedule(self.lifted, self.program, trained)
        self.has_live_layers = any(step.is_live for step in self.steps)
        graph, self.learned = self.lifted.graph, self.lifted.learned
        self.range_shapes = dict.fromkeys(graph.range_names, (2,)) | self.learned.range_shapes
        self.layers = {n.name: kind_of(n.op) for n in graph.nodes if not n.op.keeps_grid}
        self.layers.setdefault("output", "output")

    def run(
        self,
        state: Sequence[Any],
        inputs: Sequence[Any],
        known: Ranges | None,
        complete: bool = True,
        started: jax.Array | None = None,
    ) -> tuple[Any, Ranges]:
        if started is not None:
            quantized, in_float = (
                functools.partial(self.run, state, inputs, r) for r in (known, None)
            )
            return lax.cond(started, quantized, in_float)
        run = Simulation(self.lifted, self.program, self.steps, state, inputs, known)
        return run.result, run.observed

    def check_ships(self) -> None:
        check_outputs(self.lifted, self.program, self.steps)


Engine = ForXla | ForIntegers


def engine_for(call: Call, state: Sequence[Any], inputs: Sequence[Any]) -> Engine:
    return (ForXla if call.recipe.target == "xla" else ForIntegers)(call, state, inputs)


def computes_products(call: Call, state: Sequence[Any]) -> bool:
    """For a method that takes no arrays: whether it runs layers, as a sampler does."""

    def run(state: Sequence[Any]) -> None:
        call.subject.call(call.method, call.signature, state, [])

    try:
        closed = jax.make_jaxpr(run)(list(state))
    except Exception:  # It is host code, such as saving a file, and can fail in any way.
        return False
    return any(survey(closed, [ACTIVATION] * len(state), []).all_sites())


def check_recipe_fits(call: Call, engines: Sequence[Engine]) -> None:
    call.recipe.check_all_rules_apply({k: v for e in engines for k, v in e.layers.items()})
    if not any(engine.quantizes for engine in engines):
        raise RecipeError("The recipe quantizes nothing in this model.")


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
    example = call.example
    if example is None:
        raise TypeError("To convert a model, give an example of its inputs when you wrap it.")

    call = dataclasses.replace(call, method=example.method, signature=example.signature)

    def lift_at(shapes: Sequence[Shape]) -> Lifted:
        inputs = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in example.inputs))
        return lift_call(call, state, list(inputs))

    lifted = lift_at([x.shape for x in example.inputs])
    for name in (*lifted.graph.range_names, *lifted.learned.range_shapes):
        if name not in ranges or not (ranges[name][..., 0] <= ranges[name][..., 1]).all():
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
