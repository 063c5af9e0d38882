"""A whole model as a .tosa file."""

import jax
import numpy as np

from qjax.files.refusing import check_int8
from qjax.files.tosa.block import Block
from qjax.files.tosa.factors import factor_of
from qjax.files.tosa.operators import SUPPORT, write_op
from qjax.integer import ops
from qjax.integer.graph import tensor_shapes
from qjax.integer.model import IntegerModel


def encode(model: IntegerModel, name: str) -> dict[str, bytearray]:
    check_int8(model.graph, SUPPORT, ".tosa")
    graph, numbers, block = model.graph, jax.device_get(model.numbers), Block()
    shapes, tensors = tensor_shapes(graph, numbers), {}
    for label, port in zip(model.input_names, graph.inputs, strict=True):
        block.scope = label
        tensors[port.name] = block.tensor(port.shape, np.int8)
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
        if isinstance(node.op, ops.Accumulating) and type(node.op) in SUPPORT:
            factor = factor_of(node.op, numbers.site(node))
            if factor.inexact_channels:
                found[node.name] = (
                    f"at most 1 step, for sums next to a tie: {factor.inexact_channels} of its "
                    f"{factor.shift.size} float64 factors have no equal in 31 bits"
                )
    return found
