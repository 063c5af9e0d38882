"""Exported files in outside runtimes, on one thread."""

import functools
import os
import pathlib
import re
import tempfile
import types
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.quantization import QuantType, quantize_static

import qjax
from benchmarks.speed import models
from benchmarks.speed.feature import Call, Feature, normal, sizes
from examples.demo import ResidualCnn
from examples.resnet18 import ResNet18
from qjax.files.onnx.builder import Builder
from qjax.files.onnx.windows import fields_of
from qjax.integer import ops
from qjax.integer.model import IntegerModel
from qjax.runtimes.c import open_c, read_header


def in_float32(model: IntegerModel) -> onnx.ModelProto:
    """The same network as other frameworks export it: NCHW, with batch norm folded."""
    add, numbers, (port,) = Builder(), jax.device_get(model.numbers), model.graph.inputs
    values = {port.name: add("Transpose", "input_0", perm=(0, 3, 1, 2))}
    for node in model.graph.nodes:
        op, site, xs = node.op, numbers.site(node), [values[name] for name in node.inputs]
        if isinstance(op, ops.Conv | ops.Dense):
            scale = site.constants["weight_scale"]
            weights = site.constants["weights"] * scale
            bias = np.float32(site.constants["bias"] * scale * site.inputs[0].scale)
        if isinstance(op, ops.Conv):
            y = add("Conv", *xs, weights.transpose(3, 2, 0, 1), bias, **fields_of(op.window))
        elif isinstance(op, ops.Dense):
            y = add("Gemm", *xs, weights, bias)
        elif isinstance(op, ops.MaxPool):
            y = add("MaxPool", *xs, **fields_of(op.window))
        elif isinstance(op, ops.ScaledSum):
            y = add("Flatten", add("GlobalAveragePool", *xs))
        else:
            y = add({ops.Add: "Add", ops.Reshape: "Identity"}[type(op)], *xs)
        values[node.name] = add("Relu", y) if getattr(op, "bounds", [None])[0] == 0 else y
    graph, kind = add.model.graph, onnx.TensorProto.FLOAT
    graph.name = "float32"
    graph.input.append(helper.make_tensor_value_info("input_0", kind, [None, *port.shape[1:]]))
    graph.output.append(helper.make_tensor_value_info(y, kind, [None, None]))
    return add.model


def in_onnx_runtime(batch: int, side: int) -> dict[str, Call]:
    """Beside the QDQ form of its own quantizer. Unless exact, that saturates without VNNI."""
    model, x = (
        models.converted(ResNet18, "int8", side, side, 3)[1],
        np.asarray(normal(batch, side, side, 3)),
    )

    def session(path: pathlib.Path, x: np.ndarray, exact: bool = False) -> Call:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
        opened = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return Call(opened.run, (None, {"input_0": x}), is_jax=False)

    with tempfile.TemporaryDirectory() as folder:
        ours, floats, qdq = (pathlib.Path(folder, f"{name}.onnx") for name in ("a", "b", "c"))
        qjax.export(model, ours)
        onnx.save(in_float32(model), floats)
        batches = iter([{"input_0": x}])
        reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
        quantize_static(floats, qdq, reader, per_channel=True, activation_type=QuantType.QUInt8)
        return {
            "float": session(floats, x),
            "qjax": session(ours, np.asarray(model.quantize_inputs(x))),
            "QDQ": session(qdq, x),
            "exact QDQ": session(qdq, x, exact=True),
        }


def arena_use(micro: Any) -> dict[str, int]:
    """Its allocation report, which C++ prints: the `total`, and the `head` that tensors take."""
    with tempfile.TemporaryFile("w+") as report:
        stderr = os.dup(2)
        os.dup2(report.fileno(), 2)
        try:
            micro.print_allocations()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        report.seek(0)
        return {k: int(v) for k, v in re.findall(r"Arena allocation (\w+) (\d+)", report.read())}


def in_c(name: str, build: Any, recipe: str, *shape: int) -> dict[str, Call]:
    """Beside the reference kernels of tflite-micro. Memory is each one's arena."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter  # Only on x86-64 Linux.

    model = models.converted(build, recipe, *shape)[1]
    codes = np.asarray(model.quantize_inputs(normal(1, *shape)))
    with tempfile.TemporaryDirectory() as folder:
        source, file = pathlib.Path(folder, "net.c"), pathlib.Path(folder, "net.tflite")
        qjax.export(model, source)
        qjax.export(model, file)
        micro = Interpreter.from_file(str(file), arena_size=2**26)
        fast, small = open_c(source, ["-O2"]), open_c(source, ["-Os"])
        arena = read_header(source.with_suffix(".h")).arena_bytes

    def run_micro(codes: np.ndarray) -> np.ndarray:
        micro.set_input(codes, 0)
        micro.invoke()
        return micro.get_output(0)

    if not all(np.array_equal(run(codes)[0], run_micro(codes)) for run in (fast, small)):
        raise SystemExit(f"The C for the {name} differs from tflite-micro.")
    return {
        "qjax": Call(fast, (codes,), False, arena),
        "with `-Os`": Call(small, (codes,), False),
        "tflite-micro": Call(run_micro, (codes,), False, arena_use(micro)["total"]),
    }


FEATURES = [
    Feature(
        "ONNX Runtime",
        in_onnx_runtime,
        "ResNet-18, {0}x{1}x{1}",
        sizes((1, 32), (1, 97), (1, 224)),
    ),
    Feature(
        "C",
        in_c,
        "`{2}` {0}",
        {
            "small": ("demo network", functools.partial(ResidualCnn, 28), "int8", 28, 28, 1),
            "odd": ("vision transformer", models.vision_transformer, "int8", 28, 28, 1),
            "odd, wide": ("vision transformer", models.vision_transformer, "int16x8", 28, 28, 1),
            "large": ("ResNet-18", ResNet18, "int8", 224, 224, 3),
        },
    ),
]
