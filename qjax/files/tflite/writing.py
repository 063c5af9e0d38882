"""A whole model as a .tflite file."""

import jax

from qjax.files.tflite.flatbuffer import Writer
from qjax.files.tflite.operators import write_op
from qjax.files.tflite.tensors import MAX_RANK, Activation
from qjax.integer import ops
from qjax.integer.graph import tensor_shapes
from qjax.integer.model import IntegerModel

SUPPORT = dict.fromkeys(ops.NAMES, "") | dict.fromkeys(
    (ops.Add, ops.Mul, ops.Concat, ops.Pad, ops.Reshape, ops.Slice, ops.Transpose),
    f"up to {MAX_RANK} axes",
)


def inexact(model: IntegerModel) -> dict[str, str]:
    """Imported ops keep their scales, on which LiteRT's kernels disagree among themselves."""
    return {
        node.name: "1 code from one runtime to another"
        for node in model.graph.nodes
        if isinstance(node.op, ops.Softmax | ops.AveragePool)
        or (isinstance(node.op, ops.Accumulating) and node.op.rounding != "portable")
    }


def encode(model: IntegerModel, name: str) -> dict[str, bytearray]:
    graph, numbers, writer = model.graph, jax.device_get(model.numbers), Writer()
    shapes = tensor_shapes(graph, numbers)
    others = (
        tensor_shapes(graph, numbers, graph.inputs[0].shape[0] + 1) if graph.any_batch else shapes
    )

    def activation(name: str) -> Activation:
        signature = tuple(
            a if a == b else -1 for a, b in zip(shapes[name], others[name], strict=True)
        )
        return Activation(name, shapes[name], signature, numbers.grids[name]).declare(writer)

    tensors = {port.name: activation(port.name) for port in graph.inputs}
    inputs = [tensor.index for tensor in tensors.values()]
    for node in graph.nodes:
        tensors[node.name] = activation(node.name)
        constants = numbers.constants.get(node.name, {})
        write_op(node.op, writer, constants, [tensors[n] for n in node.inputs], tensors[node.name])

    outputs: list[int] = []
    for position, port in enumerate(graph.outputs):
        tensor = tensors[port.name]
        if tensor.index in (*inputs, *outputs):  # Runtimes want a buffer for each.
            source, tensor = tensor, tensor.declare(writer, f":output{position}")
            write_op(ops.Reshape(source.signature), writer, {}, [source], tensor)
        outputs.append(tensor.index)
    data = writer.pack(
        dict(zip(model.input_names, inputs, strict=True)),
        dict(zip(model.output_names, outputs, strict=True)),
    )
    return {".tflite": data}
