"""Other tools' .tflite files run in JAX as in LiteRT's reference kernels, and export again."""

import jax
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import qjax
from qjax.files.tflite.flatbuffer import Scales
from qjax.runtimes.litert import open_litert
from tests.formats.op_cases import published
from tests.formats.tflite_files import Network
from tests.models.support import assert_runtimes_agree

RELU6, SAME, VALID = schema.ActivationFunctionType.RELU6, schema.Padding.SAME, schema.Padding.VALID
SHAPE = (1, 9, 10, 6)


def assert_runs_as_in_litert(path, codes):
    """As one batch in JAX, and one by one in LiteRT."""
    model, reference = qjax.load(path), open_litert(path, "BUILTIN_REF")
    expected = map(np.concatenate, zip(*(reference(row[None]) for row in codes), strict=True))
    for position, pair in enumerate(zip(jax.tree.leaves(model.run(codes)), expected, strict=True)):
        assert len(np.unique(pair[1])) > 3
        np.testing.assert_array_equal(*pair, f"output {position}", strict=True)
    return model


def layers(n):
    x, two = n.input, {"strideH": 2, "strideW": 2}
    pool = {"filterHeight": 3, "filterWidth": 2, **two}
    yield n.op(
        "CONV_2D",
        [x, *n.weights_and_bias(x, (8, 3, 2, 6), 0)],
        n.tensor((1, 5, 5, 8)),
        "Conv2D",
        fusedActivationFunction=RELU6,
        **two,
    )
    yield n.op(
        "DEPTHWISE_CONV_2D",
        [x, *n.weights_and_bias(x, (1, 3, 3, 12), 3)],
        n.tensor((1, 5, 8, 12)),
        "DepthwiseConv2D",
        padding=VALID,
        strideH=1,
        strideW=1,
        dilationHFactor=2,
        depthMultiplier=2,
    )
    for per_channel in (True, False):
        yield n.op(
            "FULLY_CONNECTED",
            [x, *n.weights_and_bias(x, (40, 6), 0, per_channel)],
            n.tensor((90, 40)),
            "FullyConnected",
        )
    yield n.op(
        "MAX_POOL_2D", [x], n.like(x, (1, 5, 5, 6)), "Pool2D", fusedActivationFunction=RELU6, **pool
    )
    yield n.op("AVERAGE_POOL_2D", [x], n.like(x, (1, 4, 5, 6)), "Pool2D", padding=VALID, **pool)
    yield n.op("SOFTMAX", [x], n.tensor(SHAPE, 1 / 256, n.offset - 128), "Softmax", beta=0.9)
    if n.dtype == "int8":
        yield n.op("AVERAGE_POOL_2D", [x], n.like(x, (1, 5, 5, 6)), "Pool2D", **pool)
        yield n.op(
            "CONV_2D",
            [x, *n.weights_and_bias(x, (4, 1, 1, 3), 0)],
            n.tensor((1, 5, 5, 4)),
            "Conv2D",
            **two,
        )
        for padding, shape in ((SAME, (1, 18, 20, 4)), (VALID, (1, 19, 22, 4))):
            weights, bias = n.weights_and_bias(x, (4, 3, 4, 6), 0)
            yield n.op(
                "TRANSPOSE_CONV",
                [list(shape), weights, x, bias],
                n.tensor(shape),
                "TransposeConv",
                padding=padding,
                **two,
            )


def arithmetic(n):
    x = n.input
    mean = n.op("MEAN", [x, [1, 2]], n.tensor((1, 1, 1, 6), 0.01), "Reducer", keepDims=True)
    yield mean
    yield n.op("MEAN", [x, [-1]], n.tensor(SHAPE[:3]), "Reducer")
    yield n.op("REDUCE_MAX", [x, [2]], n.like(x, (1, 9, 6)), "Reducer")
    for name in ("Add", "Sub", "Mul"):
        yield n.op(name.upper(), [x, mean], n.tensor(SHAPE), name, fusedActivationFunction=RELU6)
        constant = n.constant((10, 6), Scales(0.013, n.offset + 5))
        yield n.op(name.upper(), [constant, x], n.tensor(SHAPE), name)


def tables(n):
    x = n.input
    for code in ("QUANTIZE", "RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH"):
        yield n.op(code, [x], n.tensor(SHAPE))
    yield n.op("LEAKY_RELU", [x], n.tensor(SHAPE), "LeakyRelu", alpha=0.3)
    yield n.op("LOGISTIC", [x], n.tensor(SHAPE, 1 / 256, n.offset - 128))
    yield n.op("TANH", [x], n.tensor(SHAPE, 1 / 128, n.offset))
    yield n.op("GELU", [x], n.tensor(SHAPE), "Gelu", approximate=True)
    yield n.op("MAXIMUM", [n.constant((), Scales(*x[2:])), x], n.like(x, SHAPE))
    other = "uint8" if n.dtype == "int8" else "int8"
    yield n.op("QUANTIZE", [x], n.tensor(SHAPE, zero_point=100, dtype=other))


def moves(n):
    x = n.input
    yield n.op("TRANSPOSE", [x, [0, 3, 1, 2]], n.like(x, (1, 6, 9, 10)))
    yield n.op("RESHAPE", [x, [-1, 60]], n.like(x, (9, 60)))
    yield n.op("PAD", [x, [[0, 0], [1, 2], [0, 0], [3, 0]]], n.like(x, (1, 12, 10, 9)))
    yield n.op("SLICE", [x, [0, 2, 0, 1], [1, 3, -1, 4]], n.like(x, (1, 3, 10, 4)))
    yield n.op(
        "STRIDED_SLICE",
        [x, [0, -2, 7, 0], [1, 0, 1, 0], [1, 1, -2, 2]],
        n.like(x, (1, 3, 3)),
        "StridedSlice",
        shrinkAxisMask=2,
        endMask=8,
    )
    yield n.op("CONCATENATION", [x, x], n.like(x, (1, 9, 20, 6)), "Concatenation", axis=-2)
    yield n.op("PACK", [x, x], n.like(x, (1, 9, 2, 10, 6)), "Pack", axis=2, valuesCount=2)
    yield n.op(
        "RESIZE_NEAREST_NEIGHBOR",
        [x, [18, 30]],
        n.like(x, (1, 18, 30, 6)),
        "ResizeNearestNeighbor",
        halfPixelCenters=True,
    )
    spread = n.op("SPACE_TO_BATCH_ND", [x, [2, 3], [[1, 0], [0, 2]]], n.like(x, (6, 5, 4, 6)))
    yield spread
    yield n.op("BATCH_TO_SPACE_ND", [spread, [3, 2], [[2, 0], [1, 1]]], n.like(x, (1, 13, 6, 6)))
    yield n.op("TILE", [x, [1, 2, 1, 3]], n.like(x, (1, 18, 10, 18)))
    halves = [n.like(x, (1, 9, 10, 3)) for _ in range(2)]
    n.op("SPLIT", [[3], x], halves[0], "Split", numSplits=2)
    n.writer._operators[-1].outputs.append(halves[1][0])
    yield halves[1]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("operators", [layers, arithmetic, tables, moves])
def test_operators(operators, dtype, tmp_path):
    network = Network(SHAPE, dtype=dtype)
    path = network.save(tmp_path / "theirs.tflite", *operators(network))
    codes = (
        np.random.default_rng(1).integers(-128, 128, (100, *SHAPE[1:])) + network.offset
    ).astype(dtype)
    model = assert_runs_as_in_litert(path, codes)

    qjax.export(model, tmp_path / "ours.safetensors")
    stored = qjax.load(tmp_path / "ours.safetensors")
    assert stored.graph == model.graph
    signed = (codes[:4] - np.int16(network.offset)).astype(np.int8)
    assert_runtimes_agree(stored.with_int8_codes(), signed, imported=True)


@pytest.mark.parametrize("name", ["resnet8_int8", "kws_int8", "anomaly_int8"])
def test_mlperf_tiny_models(name):
    (port,), rng = qjax.load(published(name)).graph.inputs, np.random.default_rng(0)
    noise = rng.normal(size=(64, *port.shape[1:])).T * rng.uniform(1, 40, 64)
    codes = (noise + rng.uniform(-100, 100, 64)).T.clip(-128, 127).astype(np.int8)
    model = assert_runs_as_in_litert(published(name), codes)
    assert_runtimes_agree(model, codes[:8], imported=True)


def test_a_file_with_float_ends_rounds_its_input_as_litert_does(tmp_path):
    n = Network((1, 512))
    codes, real = n.tensor((1, 512), 0.25, 3), (n.writer.tensor("y", (1, 512), None, "float32"),)
    n.input = (n.writer.tensor("x", (1, 512), None, "float32"),)
    n.op(
        "DEQUANTIZE",
        [n.op("RELU6", [n.op("QUANTIZE", [n.input], codes)], n.tensor((1, 512)))],
        real,
    )
    path, x = (
        n.save(tmp_path / "float.tflite", real),
        np.arange(-256, 256, dtype=np.float32)[None] / 8,
    )
    np.testing.assert_array_equal(qjax.load(path)(x), open_litert(path, "BUILTIN_REF")(x)[0])


def test_a_file_that_takes_codes_gets_them_with_ties_to_even(tmp_path):
    n = Network((1, 3))
    n.input = n.tensor((1, 3), 1, 1)
    model = qjax.load(n.save(tmp_path / "m.tflite", n.op("RELU", [n.input], n.tensor((1, 3)))))
    assert model.quantize_inputs(np.float32([[0.5, 1.5, 2.5]])).tolist() == [[1, 3, 3]]


def test_sizes_that_the_converter_left_open(tmp_path):
    n = Network((1, 4, 6, 2))

    def stale(shape, signature):
        return n.writer.tensor("t", shape, Scales(*n.input[2:]), signature=signature), shape

    spread = n.op(
        "SPACE_TO_BATCH_ND", [n.input, [2, 2], [[0, 0], [0, 0]]], stale((1, 2, 3, 2), (-1, 2, 3, 2))
    )
    whole = n.op(
        "BATCH_TO_SPACE_ND", [spread, [4, 1], [[0, 0], [0, 0]]], stale((1, 8, 3, 2), (-1, 8, 3, 2))
    )
    y = n.op("RESHAPE", [whole, [1, -1, 2]], stale((1, 1, 2), (-1, -1, 2)))
    codes = n.rng.integers(-128, 128, (5, 4, 6, 2), np.int8)
    assert_runs_as_in_litert(n.save(tmp_path / "open.tflite", y), codes)


def test_a_model_that_mixes_its_examples_keeps_its_batch_size(tmp_path):
    n = Network((1, 4))
    model = qjax.load(
        n.save(tmp_path / "m.tflite", n.op("TRANSPOSE", [n.input, [1, 0]], n.like(n.input, (4, 1))))
    )
    with pytest.raises(ValueError, match="which is fixed"):
        model.run(np.zeros((2, 4), np.int8))


def test_an_unknown_operator_is_named(tmp_path):
    n = Network((1, 4))
    with pytest.raises(qjax.UnsupportedOpError, match=r"L2_NORMALIZATION \('t'\) is not among"):
        qjax.load(
            n.save(tmp_path / "m.tflite", n.op("L2_NORMALIZATION", [n.input], n.tensor((1, 4))))
        )


def test_the_constants_of_a_mixed_precision_model():
    path = published("kws_hybrid")
    with pytest.raises(qjax.UnsupportedOpError, match=r"is FLOAT32.*read_constants"):
        qjax.load(path)
    constants, interpreter = qjax.read_constants(path), Interpreter(str(path))
    assert {constant.values.dtype.name for constant in constants.values()} >= {"int8", "float32"}
    details = {tensor["name"]: tensor for tensor in interpreter.get_tensor_details()}
    for name, constant in constants.items():
        values, scales = (
            interpreter.get_tensor(details[name]["index"]),
            details[name]["quantization"],
        )
        np.testing.assert_array_equal(constant.dequantize(), values * np.float32(scales[0] or 1))


def in_litert_and_read(n, tensor, shape, code, path):
    """A constant as LiteRT's DEQUANTIZE or DENSIFY gives it, and as qjax reads it."""
    real = n.op(code, [tensor], (n.writer.tensor("y", shape, None, "float32"),))
    (expected,) = open_litert(n.save(path, real), "BUILTIN_REF")(np.zeros(1, np.int8))
    return expected, qjax.read_constants(path)["c"].dequantize()


@pytest.mark.parametrize(
    ("dtype", "size"), [("int4", 8), ("int2", 4), ("int16", 30), ("uint8", 15), ("float16", 30)]
)
def test_constants_of_other_types(dtype, size, tmp_path):
    n = Network((1,))
    by_channel = Scales([0.5, 0.3, 0.01], 1, 0) if dtype in ("int4", "uint8") else Scales(0.3)
    index = n.writer.tensor("c", (3, 5), None if dtype == "float16" else by_channel, dtype)
    n.writer.fill(index, n.rng.integers(0, 120 if dtype == "float16" else 256, size, np.uint8))
    np.testing.assert_array_equal(
        *in_litert_and_read(n, index, (3, 5), "DEQUANTIZE", tmp_path / "c.tflite")
    )


def test_a_block_sparse_constant(tmp_path):
    n = Network((1,))
    index = n.writer.tensor("c", (4, 6), None, "float32")
    n.writer.fill(index, n.rng.normal(size=12).astype(np.float32))
    kind, vector = schema.SparseIndexVector.Int32Vector, schema.Int32VectorT
    rows = schema.DimensionMetadataT(1, 0, kind, vector([0, 2, 3]), kind, vector([0, 2, 1]))
    two = schema.DimensionMetadataT(0, 2)
    n.writer._tensors[index].sparsity = schema.SparsityParametersT(
        [0, 1, 2, 3], [0, 1], [two, rows, two, two]
    )
    np.testing.assert_array_equal(
        *in_litert_and_read(n, index, (4, 6), "DENSIFY", tmp_path / "c.tflite")
    )


def test_weights_scaled_by_block(tmp_path):
    n = Network((1,))
    scales, weights = (
        n.writer.tensor(*a, None, t) for *a, t in (("s", (8, 2), "float16"), ("c", (8, 64), "int4"))
    )
    n.writer.fill(scales, n.rng.choice([0.5, 0.25, 2, 1], (8, 2)).astype(np.float16))
    n.writer.fill(weights, n.rng.integers(0, 256, 256, np.uint8))
    n.writer._tensors[weights].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales, -1, 32),
    )
    n.input, y = ((n.writer.tensor("x", shape, None, "float32"),) for shape in ((64, 64), (64, 8)))
    path = n.save(
        tmp_path / "c.tflite", n.op("FULLY_CONNECTED", [n.input, weights, -1], y, "FullyConnected")
    )
    (expected,) = open_litert(path, "AUTO")(np.eye(64, dtype=np.float32))
    np.testing.assert_allclose(qjax.read_constants(path)["c"].dequantize(), expected.T, rtol=0.01)
