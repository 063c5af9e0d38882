"""Graphs that take each op to its corners, for the formats that must be exact on all of them."""

import dataclasses
import functools
import os
import pathlib

import jax
import numpy as np
import pytest

import qjax
from qjax.integer import ops
from qjax.integer.graph import Graph, Node, Quantization, tensor_shapes
from qjax.integer.model import IntegerModel
from qjax.kernels.windows import Window
from tests.formats import one_op as make

MLPERF = ("anomaly_int8", "kws_int8", "resnet8_int8")
ODD_NAME = 'int */ ??/ "\\\n#error ??= \u00e9\u6a21 %s {0}\0'
IMAGES = (2, 7, 9, 5)


def published(name):
    path = pathlib.Path(os.environ.get("QJAX_TFLITE_MODELS", "absent"), f"{name}.tflite")
    if not path.exists():
        pytest.skip("QJAX_TFLITE_MODELS does not name a folder with the MLPerf Tiny models")
    return path


def mlperf(name):
    return qjax.load(published(name)).with_batch_size(4)


def expected(model, codes):
    return jax.tree.leaves(jax.device_get(model.run(*model.input_tree.unflatten(codes))))


def assert_exact(run, model, codes=None):
    codes = make.random_codes(model) if codes is None else codes
    for name, *pair in zip(model.output_names, run(*codes), expected(model, codes), strict=True):
        np.testing.assert_array_equal(*pair, name, strict=True)


def assembled(inputs, nodes, outputs, grids=None, constants=None):
    """`inputs` are shapes by name, and `outputs` tensor names by the model's output keys."""
    grids = grids or dict.fromkeys([*inputs, *(node.name for node in nodes)], make.grid(0.5, 3))
    ports = tuple(make.port(name, shape, grids[name]) for name, shape in inputs.items())
    graph = Graph(ports, tuple(dataclasses.replace(n, bits=grids[n.name].bits) for n in nodes), ())
    numbers = Quantization(grids, constants or {})
    shapes = tensor_shapes(graph, numbers)
    results = tuple(make.port(name, shapes[name], grids[name]) for name in jax.tree.leaves(outputs))
    trees = jax.tree.structure(tuple(inputs)), jax.tree.structure(outputs)
    return IntegerModel(numbers, dataclasses.replace(graph, outputs=results), *trees)


def side_by_side(models):
    """One model that holds them all, so that a compiler runs once. Its outputs have their keys."""
    inputs, nodes, outputs, grids, constants = {}, [], {}, {}, {}
    for key, model in models.items():
        own = f"{key}/{{}}".format
        inputs |= {own(port.name): port.shape for port in model.graph.inputs}
        nodes += [Node(own(n.name), n.op, tuple(map(own, n.inputs))) for n in model.graph.nodes]
        outputs[key] = [own(port.name) for port in model.graph.outputs]
        grids |= {own(name): grid for name, grid in model.numbers.grids.items()}
        constants |= {own(name): arrays for name, arrays in model.numbers.constants.items()}
    return assembled(inputs, nodes, outputs, grids, constants)


def oddly_named():
    nodes = [Node(ODD_NAME, ops.Transpose((1, 0)), ("x",)), Node("?", ops.Concat(0), ("x", "x"))]
    return assembled({"x": (3, 4)}, nodes, {ODD_NAME: ODD_NAME, "a-b": "?", "A_B": "x"})


def near_float64_ties():
    """Every sum from -765 to 765, at factors whose products only reach a tie by being rounded."""
    weights = np.repeat(np.int8([[1, 3, -3]]), 40, 1)
    model = make.weighted(ops.Dense(rounding="float64"), (256, 1), weights, 1, np.zeros(120))
    # The factors are k / 6, 10, ...: the output scale divides, and has no exact inverse.
    scales = np.float32(np.tile(np.arange(1, 41), 3))
    numbers = model.numbers.constants["layer"] | {"weight_scale": scales}
    grids = [make.grid(1, 3), make.grid(2 * 3 * 5 * 7, -7)]
    return make.one_op(model.graph.nodes[0].op, (256, 1), grids=grids, **numbers)


def every_code():
    return np.arange(-128, 128, dtype=np.int8)[:, None]


def _extreme_factors(rounding):
    factors = np.tile([2.0**-40, 2.0**-31, 2.0**-25, 0.25, 0.5, 1, 1.7, 300, 2.0**25], 3)
    bias = np.repeat([0, 2**31 - 1, -(2**31)], 9)
    weights = np.resize(np.int8([1, -1, -128, 127]), (1, 27))
    return make.weighted(ops.Dense(rounding=rounding), (200, 1), weights, factors, bias)


def _shared_and_constant_tensors():
    nodes = [
        Node("stored", ops.Constant(), ()),
        Node("shown", ops.Constant(), ()),
        Node("view", ops.Reshape((6, 4)), ("x",)),
        Node("first", ops.Table(), ("x",)),
        Node("second", ops.Table(), ("view",)),
        Node("third", ops.Table(), ("stored",)),
        Node("joined", ops.Concat(1), ("second", "third", "stored")),
        Node("flat", ops.Reshape((-1,)), ("shown",)),
    ]
    rng = np.random.default_rng(1)
    constants = {
        name: {"codes": rng.integers(-128, 128, (6, 2), np.int8)} for name in ("stored", "shown")
    }
    for name in ("first", "second", "third"):
        constants[name] = {"entries": rng.permutation(every_code().ravel())}
    inputs = {"x": (2, 3, 4), "unused": (5,), "passed": (3,)}
    return assembled(
        inputs, nodes, ["first", "joined", "flat", "joined", "passed"], None, constants
    )


@functools.cache
def corners():
    padding, clamp = ((2, 1), (0, 3)), np.int8([-20, 35])
    dense, pooled = ops.Dense(rounding="double"), Window((3, 4), (2, 1), padding)
    return side_by_side(
        {
            "conv": make.conv(IMAGES, (3, 4), 7, strides=(2, 1), padding=padding),
            "dilated": make.conv(IMAGES, (2, 3), 5, dilation=(3, 2), padding=((9, 0), (1, 8))),
            "grouped": make.conv((1, 5, 5, 36), (3, 3), 10, 2, padding=padding),
            "depthwise": make.conv((2, 6, 5, 19), (3, 2), 19, 19, dilation=(1, 2), padding=padding),
            "multiplier": make.conv(IMAGES, (3, 3), 15, 5),
            "large dense": make.weighted(dense, (2, 3, 301), (301, 67), clamp=clamp),
            "vector": make.weighted(dense, (40,), (40, 6)),
            "double factors": _extreme_factors("double"),
            "float64 factors": _extreme_factors("float64"),
            "float64 sum": make.weighted(ops.ScaledSum(pooled, rounding="float64"), IMAGES, (5,)),
            "add": make.add((2, 1, 9, 5), (1, 7, 9, 1)),
            "subtract": make.add((3, 50), (3, 50), subtract=True),
            "portable add": make.portable_add((99, 1), (1, 99)),
            "mul": make.mul((1, 1), (30, 8)),
            "scalars": make.mul((), ()),
            "mean": make.mean(IMAGES, (1, 3)),
            "average": make.one_op(ops.AveragePool(pooled), IMAGES, clamp=clamp),
            "max": make.one_op(ops.MaxPool(pooled), IMAGES),
            "max of padding": make.one_op(ops.MaxPool(Window((2, 2), (1, 2), padding)), IMAGES),
            "softmax": make.softmax((300, 7), 0.02),
            "softmax of one": make.softmax((3, 1)),
            "flat softmax": make.softmax((2, 1000), 0.001),
            "softmax whose sum passes int32": make.softmax((1, 8193), 1e-9),
            "transpose": make.one_op(ops.Transpose((5, 2, 3, 0, 4, 1)), (2, 3, 4, 2, 1, 3)),
            "slice": make.one_op(ops.Slice(((None, None, -1), (5, 0, -2), (-4, 99, 3))), IMAGES),
            "empty slice": make.one_op(ops.Slice(((-9, None, -1),)), (3, 4)),
            "pad": make.one_op(ops.Pad(((1, 0), (0, 0), *padding)), IMAGES, value=np.int8(-9)),
            "concat": make.one_op(ops.Concat(1), (2, 3, 4), (2, 0, 4), (2, 1, 4)),
            "row sums": make.weighted(
                ops.ScaledSum(Window((1, 9)), rounding="double"), IMAGES, (5,)
            ),
            "row maxima": make.one_op(ops.MaxPool(Window((1, 9))), (2, 3, 9, 1)),
            "sharing": _shared_and_constant_tensors(),
        }
    )
