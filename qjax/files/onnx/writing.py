"""A whole model as an .onnx file."""

import jax
import numpy as np
import onnx
from onnx import helper

from qjax.files.onnx import rounding
from qjax.files.onnx.builder import Builder, Tensor, carried, unsigned
from qjax.files.onnx.operators import write_op
from qjax.integer.graph import Port, tensor_shapes
from qjax.integer.grid import Grid
from qjax.integer.model import IntegerModel

BATCH = "batch"
_SIGN_BIT = unsigned(0)


def encode(model: IntegerModel, name: str) -> dict[str, bytes]:
    graph, numbers, add = model.graph, jax.device_get(model.numbers), Builder()
    batch_size = graph.inputs[0].shape[0] if graph.any_batch else None
    shapes = tensor_shapes(graph, numbers)
    others = shapes if batch_size is None else tensor_shapes(graph, numbers, batch_size + 1)

    def dimension(size: int, other: int) -> int | str | None:
        return size if size == other else BATCH if (size, other) == (batch_size, size + 1) else None

    def declare(label: str, port: Port) -> onnx.ValueInfoProto:
        scale, zero_point = numbers.grids[port.name]
        add.model.metadata_props.add(key=f"{label}.scale", value=repr(float(scale)))
        add.model.metadata_props.add(key=f"{label}.zero_point", value=str(zero_point))
        dtype = np.dtype(numbers.grids[port.name].dtype)
        shape = list(map(dimension, shapes[port.name], others[port.name]))
        return helper.make_tensor_value_info(label, helper.np_dtype_to_tensor_dtype(dtype), shape)

    codes = {}
    for label, port in zip(model.input_names, graph.inputs, strict=True):
        add.scope = label
        add.model.graph.input.append(declare(label, port))
        codes[port.name] = _enter(add, label, numbers.grids[port.name])
    for node in graph.nodes:
        add.scope, site = node.name, numbers.site(node)
        inputs = [Tensor(codes[n], shapes[n], numbers.grids[n]) for n in node.inputs]
        codes[node.name] = write_op(node.op, add, site, inputs)
        if "clamp" in site.constants:
            bounds = site.constants["clamp"]
            codes[node.name] = rounding.clamp(add, codes[node.name], bounds, site.output)
    for label, port in zip(model.output_names, graph.outputs, strict=True):
        add.scope = label
        add.model.graph.output.append(declare(label, port))
        _leave(add, codes[port.name], numbers.grids[port.name], label)
    add.model.graph.name = name.encode(errors="replace").decode() or "model"
    return {".onnx": add.model.SerializeToString()}


def _enter(add: Builder, label: str, grid: Grid) -> str:
    codes = add.cast(label, carried(0, grid).dtype)
    return add("BitwiseXor", codes, _SIGN_BIT) if grid.bits <= 8 else codes


def _leave(add: Builder, codes: str, grid: Grid, label: str) -> None:
    add.cast(add("BitwiseXor", codes, _SIGN_BIT) if grid.bits <= 8 else codes, grid.dtype, label)
