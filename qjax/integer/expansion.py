"""Replacing each composite op by the ops that ship."""

import dataclasses

import jax

from qjax.integer import ops
from qjax.integer.graph import Graph, Node, Quantization


def expand(graph: Graph, numbers: Quantization) -> tuple[Graph, Quantization]:
    """The numbers are on the host. A step is named after its op, with its number."""
    nodes, grids, constants = [], dict(numbers.grids), dict(numbers.constants)
    for node in graph.nodes:
        if not isinstance(node.op, ops.Composite):
            nodes.append(node)
            continue
        node.op.check(node.name, numbers.site(node))
        steps, names = jax.device_get(_steps(node.op, numbers.site(node))), list(node.inputs)
        for count, step in enumerate(steps, 1):
            name = node.name if count == len(steps) else f"{node.name}:{count}"
            nodes.append(Node(name, step.op, tuple(names[i] for i in step.inputs), 16))
            grids[name], constants[name] = step.site.output, step.site.constants
            names.append(name)
    return dataclasses.replace(graph, nodes=tuple(nodes)), Quantization(grids, constants)


_steps = jax.jit(ops.Composite.expand, static_argnums=0)
