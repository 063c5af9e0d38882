"""Freeing the batch size of an imported graph, where its ops keep the examples apart."""

import dataclasses
from collections.abc import Mapping

from qjax.integer import ops
from qjax.integer.graph import Graph, Node, Shape


def for_any_batch(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """`graph` with a free batch size, if the first axis of every tensor lists the examples."""
    sizes = {port.shape[:1] for port in graph.inputs}
    if len(sizes) > 1 or () in sizes:
        return graph
    ((batch,),) = sizes
    batched, nodes = {port.name for port in graph.inputs}, []
    for node in graph.nodes:
        if batched.intersection(node.inputs):
            if not _keeps_examples_apart(node, shapes, batched) or shapes[node.name][0] % batch:
                return graph
            batched.add(node.name)
            if isinstance(node.op, ops.Reshape):
                node = dataclasses.replace(node, op=ops.Reshape((-1, *shapes[node.name][1:])))
        nodes.append(node)
    if not all(port.name in batched for port in graph.outputs):
        return graph
    return dataclasses.replace(graph, nodes=tuple(nodes), any_batch=True)


def _keeps_examples_apart(node: Node, shapes: Mapping[str, Shape], batched: set[str]) -> bool:
    op, shape = node.op, shapes[node.name]
    if isinstance(op, ops.Reshape) or not shape:
        return bool(shape)
    if isinstance(op, ops.MatMul | ops.MatMul16):
        return batched.issuperset(node.inputs)
    if isinstance(op, ops.Binary | ops.Add16 | ops.Mul16):
        return all(shapes[x][:1] == (shape[0] if x in batched else 1,) for x in node.inputs)
    if isinstance(op, ops.Concat):
        return op.axis != 0 and batched.issuperset(node.inputs)
    if isinstance(op, ops.Transpose):
        return op.permutation[0] == 0
    if isinstance(op, ops.Slice):
        return op.slices[0] == (None, None, 1)
    if isinstance(op, ops.Pad):
        return op.widths[0] == (0, 0)
    if isinstance(op, ops.Mean):
        return 0 not in op.axes
    return len(shape) > 1 or not isinstance(op, ops.Dense | ops.Softmax)
