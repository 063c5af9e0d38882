"""Where in one block of memory each tensor lies. Tensors that are never alive together share."""

import collections
import dataclasses
import math
from collections.abc import Mapping

from qjax.integer import ops
from qjax.integer.graph import Graph, Shape

_IN_PLACE = (ops.Add, ops.Add16, ops.Mul, ops.Mul16, ops.Rescale, ops.Table, ops.Table16)


@dataclasses.dataclass(frozen=True)
class Plan:
    size: int
    offsets: dict[str, int]  # Constants that are no output stay where they are, and have none.


@dataclasses.dataclass(eq=False)
class _Block:
    """Bytes that are in use from one step to another, both included."""

    size: int
    width: int  # Of a code. The offset is a multiple of it.
    first: int
    last: int
    is_constant: bool = False
    offset: int = 0


def plan(graph: Graph, shapes: Mapping[str, Shape]) -> Plan:
    blocks = _blocks(graph, shapes)
    blocks = {n: b for n, b in blocks.items() if not b.is_constant or b.last == len(graph.nodes)}
    placed: dict[int, list[_Block]] = collections.defaultdict(list)
    # The largest first, each in the lowest gap that stays free for as long as it lives.
    for block in sorted(dict.fromkeys(blocks.values()), key=lambda block: -block.size):
        steps = range(block.first, block.last + 1)
        for other in sorted({b for step in steps for b in placed[step]}, key=lambda b: b.offset):
            if block.offset + block.size <= other.offset:
                break
            block.offset = max(block.offset, other.offset + other.size)
            block.offset += -block.offset % block.width
        for step in steps:
            placed[step].append(block)
    size = max((block.offset + block.size for block in blocks.values()), default=0)
    return Plan(max(size, 1), {name: block.offset for name, block in blocks.items()})


def _blocks(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, _Block]:
    last_use = {name: step for step, node in enumerate(graph.nodes) for name in node.inputs}
    last_use |= {port.name: len(graph.nodes) for port in graph.outputs}
    for node in reversed(graph.nodes):  # A reshape is another name for the same bytes.
        if isinstance(node.op, ops.Reshape):
            (source,) = node.inputs
            last_use[source] = max(last_use[source], last_use.get(node.name, -1))

    widths = {name: max(bits, 8) // 8 for name, bits in graph.bits.items()}
    sizes = {name: (math.prod(shapes[name]) * width, width) for name, width in widths.items()}
    blocks = {p.name: _Block(*sizes[p.name], -1, last_use.get(p.name, -1)) for p in graph.inputs}
    for step, node in enumerate(graph.nodes):
        size, last = sizes[node.name], last_use.get(node.name, step)
        sources = [blocks[name] for name in node.inputs]
        spent = [b for b in sources if b.last == step and (b.size, b.width) == size]
        spent = [b for b in spent if not b.is_constant]
        if isinstance(node.op, ops.Reshape):
            blocks[node.name] = sources[0]
        elif type(node.op) in _IN_PLACE and spent:
            blocks[node.name] = spent[0]
            spent[0].last = last
        else:
            blocks[node.name] = _Block(*size, step, last, type(node.op) is ops.Constant)
    return blocks
