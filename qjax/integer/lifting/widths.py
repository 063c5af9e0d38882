"""Giving each tensor of up to 8 bits its width.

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

_KINDS = {"scaled_sum": "pool", "lookup": "embedding", "rescale": "table", "constant": "table"}


def kind_of(op: ops.Op) -> str:
    """What a rule's `ops` calls it."""
    name = ops.name_of(op).removesuffix("16")
    return _KINDS.get(name, name)


def assign_widths(builder: Builder, graph: Graph) -> dict[str, Width]:
    """The width of every tensor. The builder's nodes get their `bits`, and tables where needed."""
    recipe, groups, stored = builder.recipe, grid_groups(graph), graph.bits
    reads: dict[tuple[str, int], Width] = {}
    raw = {port.name for port in graph.inputs}  # No layer with weights has acted on these.
    for node in graph.nodes:
        kind = kind_of(node.op)
        for position, name in enumerate(() if node.op.keeps_grid else node.inputs):
            if stored[name] <= 8:
                width = recipe.input_width(node.name, kind, first=name in raw)
                is_exempt = isinstance(node.op, ops.Rescale) or width.bits > 8
                reads[node.name, position] = Width() if is_exempt else width
        if kind not in ("conv", "dense", "embedding") and raw.issuperset(node.inputs):
            raw.add(node.name)

    asked: dict[str, list[Width]] = collections.defaultdict(list)
    inputs = {node.name: node.inputs for node in graph.nodes}
    for (reader, position), width in reads.items():
        asked[groups.of(inputs[reader][position])].append(width)
    for port in graph.inputs:
        asked[groups.of(port.name)].append(Width())
    for port in graph.outputs:
        width = recipe.input_width("output", "output")
        asked[groups.of(port.name)].append(width if width.bits <= 8 else Width())
    for name in builder.lookups.keys() - builder.flags:
        asked[groups.of(name)] = [Width(recipe.weight_width(name, "embedding").bits)]
    widths = {
        name: max(asked[groups.of(name)], default=Width()) if bits <= 8 else Width(bits)
        for name, bits in stored.items()
    }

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
