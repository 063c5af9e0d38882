"""How much each layer with weights, quantized alone, changes a model's output."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.recipe.mixing import Cost, Trial, path_of
from qjax.recipe.rules import PRODUCTS
from qjax.reporting.integer import GatedIntegers
from qjax.reporting.measuring import Gated
from qjax.reporting.sizes import Parameters
from qjax.reporting.statistics import energies
from qjax.reporting.xla import GatedXla
from qjax.wrapping import calls
from qjax.wrapping.engines import ForXla, Ranges, engine_for
from qjax.wrapping.subject import Call

Prepared = tuple[Call, list[Any], list[Any]]  # A call, with its state and its inputs.


def held(batches: Iterable[Any]) -> list[Any]:
    """The batches in a list, since each format goes through them."""
    if isinstance(batches, Mapping) or hasattr(batches, "ndim"):
        raise TypeError("Expected an iterable of batches. For one batch x, pass [x].")
    if not (given := list(batches)):
        raise ValueError("Got no batches. Was the iterator used up already?")
    return given


def measure(batches: Sequence[Prepared], stored: Ranges, by_layer: bool) -> Trial:
    """Batches of one shape share one program, in which each layer has a switch."""
    programs: dict[Any, _Program] = {}
    noise: dict[str | None, float] = collections.defaultdict(float)
    for call, state, inputs in batches:
        key = call, *((x.shape, x.dtype) for x in inputs)
        if key not in programs:
            programs[key] = _Program(call, state, inputs, stored)
        program, arrays = programs[key], jax.device_put((state, inputs))
        in_float = program.run(arrays, np.zeros(program.paths.shape, bool))
        if not in_float:
            raise ValueError("The model returns no floating-point array to measure the error on.")
        for path in (None, *(program.sizes if by_layer else ())):
            outputs = program.run(arrays, (program.paths == path) | (path is None))
            noise[path] += float(_noise(in_float, outputs))
    layers = {path: Cost(size, noise[path]) for path, size in program.sizes.items()}
    return Trial(Cost(program.size, noise[None]), layers, program.kinds, program.input_bits)


class _Program:
    def __init__(self, call: Call, state: list[Any], inputs: list[Any], stored: Ranges) -> None:
        engine, parameters = engine_for(call, state, inputs), Parameters(call, state)
        ranges = calls.ranges_for(engine, stored, required=True)
        self.kinds, self.input_bits = engine.layers, {}
        model: Gated
        if isinstance(engine, ForXla):
            complete = all(calls.are_set(ranges).values())
            model = GatedXla(engine.engine, call.recipe, parameters, complete)
        else:
            model = GatedIntegers(engine.lifted, state, ranges, parameters)
            graph, bits = engine.lifted.graph, engine.lifted.graph.bits
            self.input_bits = {n.name: bits[x] for n in graph.nodes for x in n.inputs[:1]}

        self.size = model.findings.bytes_after
        self.sizes: dict[str, int] = collections.defaultdict(int)
        for layer in model.findings.layers:
            if self.kinds.get(layer.name) in PRODUCTS and any(
                tensor.role == "weights" for tensor in layer.tensors
            ):
                self.sizes[path_of(layer.name)] += layer.bytes_after
        self.paths = np.array([*map(path_of, model.stacks)], object)

        @jax.jit
        def run(ranges: Ranges, arrays: Any, switches: jax.Array) -> list[jax.Array]:
            gates = {
                name: jnp.broadcast_to(switch, stack)
                for (name, stack), switch in zip(model.stacks.items(), switches, strict=True)
            }
            output, _ = model.run(arrays[0], arrays[1], ranges, gates, False)
            return [y for y in jax.tree.leaves(output) if jnp.issubdtype(y.dtype, jnp.floating)]

        self.run = jax.tree_util.Partial(run, ranges)


@jax.jit
def _noise(reference: list[jax.Array], outputs: list[jax.Array]) -> jax.Array:
    return sum(map(energies, reference, outputs), jnp.zeros(2))[1]
