"""What a format says of a model that it cannot hold."""

from collections.abc import Collection

from qjax.errors import UnsupportedOpError
from qjax.integer import ops
from qjax.integer.graph import Graph

# The ops that read and write int8 alone, and take their operands element by element.
INT8_OPS = tuple(
    op
    for name, op in ops.BY_NAME.items()
    if not name.endswith("16") and op not in (ops.Lookup, ops.MatMul, ops.Rescale)
)


def check_int8(graph: Graph, supported: Collection[type[ops.Op]], where: str) -> None:
    """Raises unless all ops are `supported`, and all codes are int8."""
    problems = [
        f"{n.name!r} is a {ops.name_of(n.op)}" for n in graph.nodes if type(n.op) not in supported
    ]
    problems += [f"{name!r} is int{bits}" for name, bits in graph.bits.items() if bits > 8]
    if problems:
        raise UnsupportedOpError(
            f"{problems[0]}, which qjax cannot write for {where}. Export to .tflite, .mlir or "
            ".safetensors."
        )
