"""A whole model as a .tosa file."""

import jax

from qjax.files.tosa.block import Block
from qjax.files.tosa.factors import factor_of
from qjax.files.tosa.operators import write_op
from qjax.integer import ops
from qjax.integer.graph import tensor_shapes
from qjax.integer.model import IntegerModel


def encode(model: IntegerModel, name: str, double_round: bool = False) -> dict[str, bytearray]:
    """`double_round` allows that extension, with which the same results take fewer operators."""
    graph, numbers, block = model.graph, jax.device_get(model.numbers), Block(double_round)
    shapes, tensors = tensor_shapes(graph, numbers), {}
    for label, port in zip(model.input_names, graph.inputs, strict=True):
        block.scope = label
        tensors[port.name] = block.tensor(port.shape, numbers.grids[port.name].dtype)
    inputs = list(tensors.values())
    for node in graph.nodes:
        block.scope, xs = node.name, [tensors[name] for name in node.inputs]
        tensors[node.name] = write_op(node.op, block, numbers.site(node), xs, shapes[node.name])
    outputs = []
    for label, port in zip(model.output_names, graph.outputs, strict=True):
        block.scope = label
        outputs.append(block.operator("IDENTITY", [tensors[port.name]], shapes[port.name]))
    return {".tosa": block.pack(inputs, outputs)}


def inexact(model: IntegerModel) -> dict[str, str]:
    """The nodes whose result in a .tosa file can differ from the model's, each with the bound."""
    numbers, found = jax.device_get(model.numbers), {}
    for node in model.graph.nodes:
        if isinstance(node.op, ops.Weighted) and node.op.rounding == "float64":
            factor = factor_of(node.op, numbers.site(node))
            if factor.inexact_channels:
                found[node.name] = (
                    f"at most 1 step, for sums next to a tie: {factor.inexact_channels} of its "
                    f"{factor.shift.size} float64 factors have no equal in 31 bits"
                )
    return found
