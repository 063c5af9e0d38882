"""Giving each tensor its width.

A rule names the format in which a layer reads its inputs. A tensor gets the widest format that any
reader asks for, and a reader that asks for less gets a table of its own in front.
"""

import collections
import dataclasses

from qjax.integer import ops
from qjax.integer.graph import Graph, Node
from qjax.integer.lifting.builder import Builder
from qjax.integer.scales import grid_groups
from qjax.recipe import Width

_KINDS = {"scaled_sum": "pool"}


def kind_of(op: ops.Op) -> str:
    """What a rule's `ops` calls it."""
    return _KINDS.get(ops.NAMES[type(op)], ops.NAMES[type(op)])


def assign_widths(builder: Builder, graph: Graph) -> dict[str, Width]:
    """The width of every tensor. The builder's nodes get their `bits`, and tables where needed."""
    recipe, groups = builder.recipe, grid_groups(graph)
    reads: dict[tuple[str, int], Width] = {}
    raw = {port.name for port in graph.inputs}  # No layer with weights has acted on these.
    for node in graph.nodes:
        kind = kind_of(node.op)
        for position, name in enumerate(() if node.op.keeps_grid else node.inputs):
            reads[node.name, position] = recipe.input_width(node.name, kind, first=name in raw)
        if kind not in ("conv", "dense") and raw.issuperset(node.inputs):
            raw.add(node.name)

    asked: dict[str, list[Width]] = collections.defaultdict(list)
    inputs = {node.name: node.inputs for node in graph.nodes}
    for (reader, position), width in reads.items():
        asked[groups.of(inputs[reader][position])].append(width)
    for port in graph.inputs:
        asked[groups.of(port.name)].append(Width())
    for port in graph.outputs:
        asked[groups.of(port.name)].append(recipe.input_width("output", "output"))
    widths = {name: max(asked[groups.of(name)], default=Width()) for name in graph.tensor_names}

    for layer in builder.layers:
        nodes = []
        for node in layer.nodes:
            sources = list(node.inputs)
            for position, source in enumerate(node.inputs):
                width = reads.get((node.name, position), widths[source])
                if width.bits < widths[source].bits:
                    name = sources[position] = builder.unique(f"{node.name}/narrow")
                    nodes.append(Node(name, ops.Table(), (source,), width.bits))
                    widths[name] = width
            bits = widths[node.name].bits
            nodes.append(dataclasses.replace(node, inputs=tuple(sources), bits=bits))
        layer.nodes = nodes
    return widths
