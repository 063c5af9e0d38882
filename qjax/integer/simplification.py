"""Making a converted graph shorter, with the same results."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import jax
import numpy as np

from qjax.integer import ops
from qjax.integer.graph import Graph, Node, Quantization, Shape, tensor_shapes
from qjax.integer.grid import EVERY_CODE
from qjax.integer.lifting import layout


def simplify(graph: Graph, numbers: Quantization) -> Graph:
    """Merges runs of reshapes and of transposes, and drops what repeats or changes nothing."""
    batch_sizes = (2, 3) if graph.any_batch else (None,)
    shapes = [tensor_shapes(graph, numbers, size) for size in batch_sizes]
    nodes: dict[str, Node] = {}
    same_as: dict[str, str] = {}
    seen: dict[Hashable, str] = {}
    for node in graph.nodes:
        op, inputs = (
            _as_reshape(node, shapes),
            tuple(same_as.get(name, name) for name in node.inputs),
        )
        before = nodes.get(inputs[0]) if inputs else None
        if before and isinstance(op, ops.Reshape) and isinstance(before.op, ops.Reshape):
            inputs = before.inputs
        if before and isinstance(op, ops.Transpose) and isinstance(before.op, ops.Transpose):
            order = tuple(before.op.permutation[axis] for axis in op.permutation)
            op, inputs = ops.Transpose(order), before.inputs
        node = Node(node.name, op, inputs, node.bits)
        if _changes_nothing(node, numbers.site(node), shapes):
            same_as[node.name] = inputs[0]
        elif (
            first := seen.setdefault(_contents(node, numbers.site(node)), node.name)
        ) != node.name:
            same_as[node.name] = first
        else:
            nodes[node.name] = node

    outputs = tuple(dataclasses.replace(p, name=same_as.get(p.name, p.name)) for p in graph.outputs)
    needed = {port.name for port in outputs}
    for node in reversed(nodes.values()):
        needed.update(node.inputs if node.name in needed else ())
    kept = tuple(node for node in nodes.values() if node.name in needed)
    return dataclasses.replace(graph, nodes=kept, outputs=outputs)


def _changes_nothing(node: Node, site: ops.Site, shapes: Sequence[Mapping[str, Shape]]) -> bool:
    if isinstance(node.op, ops.Reshape):
        return all(of[node.name] == of[node.inputs[0]] for of in shapes)
    if isinstance(node.op, ops.Transpose):
        return not layout.transpose(node.op.permutation)
    return (
        isinstance(node.op, ops.Table)
        and site.inputs[0] == site.output
        and np.array_equal(site.constants["entries"], EVERY_CODE)
    )


def _as_reshape(node: Node, shapes: Sequence[Mapping[str, Shape]]) -> ops.Op:
    """A transpose that moves only axes of length 1 need not copy anything."""
    if isinstance(node.op, ops.Transpose):
        sizes = [{*each} for each in zip(*(of[node.name] for of in shapes), strict=True)]
        long = [axis for axis, size in zip(node.op.permutation, sizes, strict=True) if size != {1}]
        shape = tuple(min(size) if len(size) == 1 else -1 for size in sizes)
        if long == sorted(long) and shape.count(-1) <= 1:
            return ops.Reshape(shape)
    return node.op


def _contents(node: Node, site: ops.Site) -> Hashable:
    """Equal for nodes that give equal codes. Each layer with weights keeps its name."""
    if isinstance(node.op, ops.Weighted):
        return node.name
    arrays, tree = jax.tree.flatten((site.output, site.constants))
    return node.op, node.inputs, tree, *((x.shape, x.tobytes()) for x in map(np.asarray, arrays))
