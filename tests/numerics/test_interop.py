import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qjax.interop import dequantize_buffer, quantize_v2
from tests.numerics.helpers import normal, vectors

ATTRIBUTES = ("T", "mode", "round_mode", "narrow_range", "axis", "ensure_minimum_range")


def run(case, **options):
    x = np.float32(case["input"]).reshape(case["shape"])
    return quantize_v2(
        x, case["min_range"], case["max_range"], *(case[key] for key in ATTRIBUTES), **options
    )


def assert_expected(found, expected):
    assert np.ravel(found[0]).tolist() == expected["output"]
    assert_array_equal(found[1], np.float32(expected["output_min"]), strict=True)
    assert_array_equal(found[2], np.float32(expected["output_max"]), strict=True)


@pytest.mark.parametrize("case", vectors("quantize_v2"), ids=lambda case: case["name"])
def test_quantize_v2_vectors(case):
    assert_expected(run(case), case["expected"])
    assert_expected(run(case, kernel="onednn"), case.get("expected_onednn", case["expected"]))
    if "expected_mkl_2019" in case:
        assert_expected(run(case, kernel="mkl"), case["expected_mkl_2019"])


@pytest.mark.parametrize(
    ("case", "message"),
    list(
        zip(
            vectors("quantize_v2", "error_cases"),
            ["below min_range", "needs mode SCALED", "no axis"],
            strict=True,
        )
    ),
)
def test_quantize_v2_refuses_what_tensorflow_does(case, message):
    with pytest.raises(ValueError, match=message):
        run(case)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"T": "int8"}, "Did you mean 'qint8'"),
        ({"mode": "scaled"}, "Did you mean 'SCALED'"),
        ({"axis": -2}, "out of range"),
        ({"axis": 1}, r"shape \(3,\)"),
        ({"min_range": [0, 0]}, "one value"),
    ],
)
def test_quantize_v2_errors(options, message):
    with pytest.raises(ValueError, match=message):
        quantize_v2(normal(2, 3), **{"min_range": 0, "max_range": 1, "T": "qint8"} | options)


def test_quantize_v2_with_traced_ranges():
    traced = jax.jit(lambda low, high: quantize_v2(normal(99), low, high, "quint8"))
    assert_array_equal(traced(-1.3, 2.0)[0], quantize_v2(normal(99), -1.3, 2.0, "quint8")[0])
    assert np.isnan(traced(2.0, -1.3)[1:]).all()


@pytest.mark.parametrize("type_key", ["dtype", "armnn_type"])
def test_armnn_vectors(type_key):
    for case in vectors("dequantize_buffers"):
        arguments = (case[key] for key in (type_key, "shape", "scales", "zero_point", "axis"))
        found = dequantize_buffer(bytes.fromhex(case["bytes_hex"]), *arguments)
        assert_allclose(found, np.reshape(case["expected"], case["shape"]), rtol=1e-6)
    (case,) = vectors("dequantize_buffers", "error_cases")
    with pytest.raises(ValueError, match="Unknown buffer type"):
        dequantize_buffer(bytes.fromhex(case["bytes_hex"]), case[type_key], case["shape"], 1.0)


def test_buffers_do_not_wrap_around():
    assert dequantize_buffer(b"\x00\xff", np.uint8, [2], 0.5, 128).tolist() == [-64, 63.5]
    assert dequantize_buffer(np.int64(2**40 + 3).tobytes(), "int64", [], 1.0, 3) == 2.0**40


def test_buffer_sizes_are_checked():
    with pytest.raises(ValueError, match="takes 24 bytes; got 23"):
        dequantize_buffer(bytes(23), "int32", [2, 3], 1.0)
    with pytest.raises(ValueError, match="needs 3 scales; got 2"):
        dequantize_buffer(bytes(6), "int8", [2, 3], [1.0, 2.0], axis=1)
