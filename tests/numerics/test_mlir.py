import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from numpy.testing import assert_array_equal

from qjax import Spec, dequantize, quantize
from qjax.interop import UniformType, mlir_type, parse_mlir_type, quantize_constant
from tests.numerics.helpers import normal, vectors


@pytest.mark.parametrize("case", vectors("mlir_types"), ids=lambda case: case["text"])
def test_types_parse_and_print_as_in_mlir(case):
    if case["printed"] is None:
        with pytest.raises(ValueError, match=r"\w"):
            parse_mlir_type(case["text"])
        return
    parsed = parse_mlir_type(case["text"])
    assert parsed == parse_mlir_type(case["printed"])
    assert parse_mlir_type(str(parsed)).scales.tolist() == parsed.scales.tolist()
    # Where six decimals lose digits, MLIR writes 17, and we the fewest that lose none.
    assert str(parsed) == case["printed"] or "e" not in case["printed"].split(",")[-1]


def test_fields_of_a_parsed_type():
    parsed = parse_mlir_type("tensor<?x3x!quant.uniform<si8<-127:127>:bf16:1, {0.1,0.2:3,0.3}>>")
    assert parsed == UniformType(
        "si8", [0.1, 0.2, 0.3], [0, 3, 0], 1, None, (-127, 127), "bf16", (None, 3)
    )


@pytest.mark.parametrize(
    "spec",
    [
        Spec("uint8"),
        Spec("int8", -1),
        Spec("uint4", 1, 4),
        Spec("e4m3", (0, 2)),
        Spec("int3", (0, 1), (2, 4)),
    ],
    ids=str,
)
def test_a_qarray_survives_its_type_as_text(spec):
    q = quantize(normal(4, 8, 3), spec)
    assert_array_equal(
        dequantize(parse_mlir_type(str(mlir_type(q))).qarray(q.codes)), dequantize(q)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: parse_mlir_type("!quant.uniform<i8:f32, 1e-3>"),
            "character 23: expected a scale with a decimal",
        ),
        (lambda: parse_mlir_type("!quant.uniform<i8:f32, 1.0> x"), "the end of the type"),
        (lambda: parse_mlir_type("!quant.uniform<i8:f32:0, " + "{" * 10**6), "at most 32 axes"),
        (lambda: parse_mlir_type("!quant.uniform<i8:f32, 1.0:" + "9" * 10**6), "an integer"),
        (
            lambda: parse_mlir_type("tensor<3x!quant.uniform<i8:f32:0, {1.0,2.0}>>"),
            "length 3, but 2 scales",
        ),
        (lambda: mlir_type(quantize(normal(4), Spec("nf4"))), "not uniform"),
        (lambda: mlir_type(quantize(normal(5), Spec("int4", 0, 2))), "blocks of 2"),
        (
            lambda: quantize_constant(sparse.eye(3), "!quant.uniform<i8:f32:1, {1.0,2.0}>"),
            "but 2 scales",
        ),
        (
            lambda: quantize_constant(sparse.eye(2), "!quant.uniform<i8:f32:2, {1.0,2.0}>"),
            "out of range",
        ),
        (
            lambda: quantize_constant(normal(2), "tensor<3x!quant.uniform<i8:f32, 1.0>>"),
            "is for shape",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("case", vectors("sparse_per_axis"), ids=lambda case: case["name"])
def test_sparse_vectors(case):
    x = sparse.BCOO((jnp.array(case["values"]), jnp.array(case["indices"])), shape=case["shape"])
    found, expected = quantize_constant(x, case["type"]), case["expected"]
    assert found.dtype == case["dtype"]
    if expected["format"] == "sparse":
        assert (found.indices.tolist(), found.data.tolist()) == (
            expected["indices"],
            expected["values"],
        )
        found = found.todense()
    assert (
        found.tolist() == quantize_constant(x.todense(), case["type"]).tolist() == expected["dense"]
    )


def test_a_huge_sparse_constant_is_never_made_dense():
    indices = jnp.array([[10**9 - 1, 5, 1], [7, 10**9 - 1, 0]])
    x = sparse.BCOO((jnp.array([2.5, -2.5]), indices), shape=(10**9, 10**9, 2))
    found = jax.jit(lambda x: quantize_constant(x, "!quant.uniform<i8:f32:2, {1.0,0.5}>"))(x)
    assert (found.data.tolist(), found.shape) == ([5, -3], x.shape)


def test_repeated_indices_are_summed_before_rounding():
    x = sparse.BCOO((jnp.array([0.4, 7, 0.4, 9]), jnp.array([[1], [0], [1], [3]])), shape=(3,))
    assert quantize_constant(x, "!quant.uniform<i8:f32, 1.0>").data.tolist() == [1, 7, 0, 0]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: sparse.BCOO.fromdense(x, n_batch=1, n_dense=1),
        lambda x: sparse.BCSR.fromdense(x, n_batch=1),
        lambda x: sparse.BCOO.fromdense(0 * x),
    ],
)
def test_sparse_layouts_agree_with_dense(make):
    x = make(np.where(normal(3, 4, 2, seed=1) > 0.5, normal(3, 4, 2), 0))
    blocked = UniformType(
        "i6", np.geomspace(0.01, 0.2, 6).reshape(3, 2, 1), block_sizes=((0, 1), (1, 2))
    )
    found = quantize_constant(x, blocked)
    assert type(found) is type(x)
    assert_array_equal(found.todense(), quantize_constant(x.todense(), blocked))


def test_only_8_bit_constants_add_the_zero_point_before_rounding():
    assert quantize_constant([-0.5], "!quant.uniform<i8:f32, 1.0:3>").tolist() == [3]
    assert quantize_constant([-0.5], "!quant.uniform<i16:f32, 1.0:3>").tolist() == [2]
