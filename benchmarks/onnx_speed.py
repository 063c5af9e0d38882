"""ResNet-18 in ONNX Runtime: qjax's file, float32, and the QDQ form of its own quantizer.

python -m benchmarks.onnx_speed [FILE.safetensors]
"""

import argparse
import functools
import pathlib
import tempfile
import types

import jax
import numpy as np
import onnx
import onnxruntime
from flax import nnx
from onnx import helper
from onnxruntime.quantization import QuantType, quantize_static

import qjax
from benchmarks.c_speed import converted
from benchmarks.timing import median_seconds
from examples.resnet18 import ResNet18
from qjax.files.onnx.builder import Builder
from qjax.files.onnx.operators import window_fields
from qjax.integer import ops
from qjax.integer.model import IntegerModel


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
            y = add("Conv", *xs, weights.transpose(3, 2, 0, 1), bias, **window_fields(op.window))
        elif isinstance(op, ops.Dense):
            y = add("Gemm", *xs, weights, bias)
        elif isinstance(op, ops.MaxPool):
            y = add("MaxPool", *xs, **window_fields(op.window))
        elif isinstance(op, ops.ScaledSum):
            y = add("Flatten", add("GlobalAveragePool", *xs))
        else:
            y = add({ops.Add: "Add", ops.Reshape: "Identity"}[type(op)], *xs)
        values[node.name] = add("Relu", y) if getattr(op, "bounds", [None])[0] == 0 else y
    graph, kind = add.model.graph, onnx.TensorProto.FLOAT
    graph.name = "float32"
    graph.input.append(helper.make_tensor_value_info("input_0", kind, port.shape))
    graph.output.append(helper.make_tensor_value_info(y, kind, model.graph.outputs[0].shape))
    return add.model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a converted ResNet-18; by default a new one")
    file = parser.parse_args().file
    model = qjax.load(file) if file else converted(ResNet18(nnx.Rngs(0)), 224, 224, 3)
    x = np.random.default_rng(0).normal(size=model.graph.inputs[0].shape).astype(np.float32)
    codes = np.asarray(model.quantize_inputs(x))

    with tempfile.TemporaryDirectory() as folder:
        ours, floats, qdq = (pathlib.Path(folder, f"{name}.onnx") for name in ("a", "b", "c"))
        qjax.export(model, ours)
        onnx.save(in_float32(model), floats)
        batches = iter([{"input_0": x}])
        reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
        quantize_static(floats, qdq, reader, per_channel=True, activation_type=QuantType.QUInt8)

        def session(path: pathlib.Path, x: np.ndarray, *entry: str) -> functools.partial:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            if entry:
                options.add_session_config_entry(*entry)
            opened = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            return functools.partial(opened.run, None, {"input_0": x})

        candidates = {
            "qjax": session(ours, codes),
            "float32": session(floats, x),
            "QDQ": session(qdq, x),
            "QDQ, x64quantprecision": session(qdq, x, "session.x64quantprecision", "1"),
        }
    for name, seconds in median_seconds(candidates, rounds=21).items():
        print(f"{name:23} {seconds * 1e3:5.1f} ms")
    pairs = {
        "qjax and JAX": (candidates["qjax"]()[0], model.run(codes)),
        "the two QDQ sessions": (candidates["QDQ"]()[0], candidates["QDQ, x64quantprecision"]()[0]),
    }
    for name, (a, b) in pairs.items():
        print(f"{np.sum(a != b)} of {a.size} logits differ between {name}.")


if __name__ == "__main__":
    main()
