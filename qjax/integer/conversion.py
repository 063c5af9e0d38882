"""From a lifted model and its state to the graph and the numbers that ship."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.integer import derivation, ops
from qjax.integer.expansion import expand
from qjax.integer.graph import Graph, Node, Quantization, Shape
from qjax.integer.learned import Ranges
from qjax.integer.lifting import Lifted
from qjax.integer.simplification import simplify
from qjax.numerics.exact import TINY
from qjax.tracing.constants import Fingerprints
from qjax.tracing.program import Value


def convert(
    example: Lifted,
    lift: Callable[[Sequence[Shape]], Lifted],
    state: Sequence[jax.Array],
    ranges: Ranges,
) -> tuple[Graph, Quantization]:
    """`lift` lifts the model for inputs of other shapes than the example's."""
    lifted, graph = _lift_for_any_batch(example, lift)

    @jax.jit
    def derive(state: Sequence[jax.Array], ranges: Ranges) -> tuple[Quantization, dict]:
        params, numbers = derivation.derive(lifted, state, ranges)
        return numbers, derivation.soundness(params, lifted.learned.stretches(state))

    numbers, finite = jax.device_get(derive(state, ranges))
    if unsound := [node.name for node in graph.nodes if not finite.get(node.name, True)]:
        raise ValueError(f"The parameters of {unsound[0]!r} hold NaN or infinity.")
    (graph, numbers), constants = expand(graph, numbers), {}
    for node in graph.nodes:
        site = numbers.site(node)
        constants[node.name] = site.constants | node.op.describe(site)
        if not np.all(constants[node.name].get("weight_scale", 1) >= TINY):
            raise ValueError(f"The input and output ranges of {node.name!r} are too far apart.")

    graph = simplify(graph, Quantization(numbers.grids, constants))
    grids = {name: numbers.grids[name] for name in graph.tensor_names}
    constants = {node.name: constants[node.name] for node in graph.nodes if constants[node.name]}
    return graph, jax.device_put(Quantization(grids, constants))


def _lift_for_any_batch(
    lifted: Lifted, lift: Callable[[Sequence[Shape]], Lifted]
) -> tuple[Lifted, Graph]:
    """Two batch sizes show which sizes follow the batch. Neither is 1, where axes can vanish."""
    example = lifted.graph.input_shapes()
    batch_sizes = {shape[0] if shape else 0 for shape in example}
    if len(batch_sizes) > 1 or 0 in batch_sizes:
        return lifted, lifted.graph
    (batch_size,) = batch_sizes
    sizes = max(batch_size, 2), max(batch_size, 2) + 1
    try:
        first, second = (
            lifted if size == batch_size else lift([(size, *shape[1:]) for shape in example])
            for size in sizes
        )
    except Exception:  # The user's code can refuse another batch size in any way.
        return lifted, lifted.graph

    if len(first.graph.outputs) != len(lifted.graph.outputs):
        return lifted, lifted.graph
    nodes = [
        _for_any_batch(*pair) for pair in zip(first.graph.nodes, second.graph.nodes, strict=False)
    ]
    outputs = [
        dataclasses.replace(port, shape=own.shape)
        for port, own in zip(first.graph.outputs, lifted.graph.outputs, strict=True)
        if len(port.shape) == len(own.shape)
    ]
    if (
        len(first.graph.nodes) != len(second.graph.nodes)
        or None in nodes
        or len(outputs) < len(first.graph.outputs)
        or set(first.graph.range_names) != set(lifted.graph.range_names)
        or not _param_recipes(lifted) == _param_recipes(first) == _param_recipes(second)
    ):
        return lifted, lifted.graph
    return first, Graph(lifted.graph.inputs, tuple(filter(None, nodes)), tuple(outputs), True)


def _for_any_batch(first: Node, second: Node) -> Node | None:
    if isinstance(first.op, ops.Reshape) and isinstance(second.op, ops.Reshape):
        if len(first.op.shape) != len(second.op.shape):
            return None
        pairs = zip(first.op.shape, second.op.shape, strict=True)
        shape = tuple(a if a == b else -1 for a, b in pairs)
        if shape.count(-1) <= 1:
            first, second = (dataclasses.replace(n, op=ops.Reshape(shape)) for n in (first, second))
    return first if first == second else None


def _param_recipes(lifted: Lifted) -> list[Any]:
    """How each param is computed. Dividing by the batch size, say, shows here."""
    fingerprint, used = Fingerprints(), []

    def resolve(value: Value) -> jax.Array:
        used.append(fingerprint(value))
        return jnp.zeros(value.shape, value.dtype)

    shapes = jax.eval_shape(lambda: [make(resolve) for make in lifted.params.values()])
    return used + [x.shape for x in jax.tree.leaves(shapes)]
