import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qjax import lut
from tests.numerics.helpers import normal, run_litert, vectors

GRID_KEYS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")
GRIDS = (0.03, -5, 0.02, -100)


def every_code(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def random_grids(name, dtype, rng):
    """Grids that cover the function's range roughly, within what LiteRT accepts."""
    count, lowest = 2 ** np.iinfo(dtype).bits, np.iinfo(dtype).min
    span = np.exp(rng.uniform(0, 3))
    out_span = rng.uniform(0.3, 2) * {"exp": np.exp(span / 3), "rsqrt": 16 / np.sqrt(span)}.get(
        name, span
    )
    zero_points = (0, 0) if dtype == "int16" else lowest + rng.integers(0, (200, 60))
    if name in ("logistic", "tanh"):
        out_span, zero_points[1] = (1, lowest) if name == "logistic" else (2, lowest + 128)
    return span / count, zero_points[0], out_span / count, zero_points[1]


def test_litert_vectors():
    for case in (
        vectors("activations_int8") + vectors("rsqrt_int8") + vectors("rsqrt_int8", "partial_cases")
    ):
        table = lut.build(case.get("op", "rsqrt"), *(case[key] for key in GRID_KEYS))
        assert table.entries[-len(case["table"]) :].tolist() == case["table"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(
            (name, "int8")
            for name in ("rsqrt", "logistic", "tanh", "gelu", "gelu_tanh", "exp", "hard_swish")
        ),
        *((name, "uint8") for name in ("logistic", "tanh", "gelu", "gelu_tanh", "hard_swish")),
        *((name, "int16") for name in ("rsqrt", "gelu", "gelu_tanh", "exp")),
    ],
)
def test_named_tables_equal_litert_on_every_input(name, dtype):
    rng = np.random.default_rng(0)
    for _ in range(40):
        grids, codes = random_grids(name, dtype, rng), every_code(dtype)
        first = grids[1] - np.iinfo(dtype).min if name == "rsqrt" else 0  # LiteRT fails below zero.
        found = np.asarray(lut.build(name, *grids, dtype)(codes))
        assert_array_equal(
            found[first:], run_litert(name, codes[first:], grids[:2], grids[2:]), str(grids)
        )


@pytest.mark.parametrize("fn", ["hard_swish", jax.nn.silu])
def test_grids_may_be_traced_and_batched(fn):
    scales = jnp.array([0.03, 0.05])
    batched = jax.jit(jax.vmap(lambda s, z: lut.build(fn, s, z, 0.02, -100), (0, None)))(scales, -5)
    assert_array_equal(batched.entries, [lut.build(fn, s, -5, 0.02, -100).entries for s in scales])


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -7), ("uint8", 121)])
def test_any_function_saturates_and_sends_nan_to_the_zero_point(dtype, zero):
    table = lut.build(jnp.log, 0.25, zero, 0.02, zero + 2, dtype)
    assert table.entries.dtype == dtype
    found = table(np.array([zero - 1, zero, zero + 4, zero + 8, 1000]))
    assert found.tolist() == [
        zero + 2,
        np.iinfo(dtype).min,
        zero + 2,
        zero + 37,
        np.iinfo(dtype).max,
    ]


def test_the_int16_identity_rises_to_the_end():
    table, codes = lut.build(lambda x: x, 1.0, 0, 1.0, 0, "int16"), every_code("int16")
    assert table.entries.shape == (513,)
    assert_array_equal(table(codes)[:-64], codes[:-64])
    assert table(codes)[-1] == 32766  # The last entry, 32768, saturates.
    halved = lut.build(lambda x: x, 1.0, 0, 2.0, 0, "int16")
    assert halved.entries[-1] == 16384


@pytest.mark.parametrize("name", ["tanh", "logistic"])
def test_int16_tables_that_litert_lacks_are_near_its_kernels(name):
    codes, grids = every_code("int16"), (2.0**-12, 0, 2.0**-15, 0)
    found = np.int32(lut.build(name, *grids, "int16")(codes))
    assert np.abs(found - run_litert(name, codes, grids[:2], grids[2:])).max() <= 8


def test_slope_and_base_words():
    table = lut.build(jnp.sin, 1e-4, 0, 2.0**-15, 0, "int16")
    base, slope = table.slope_base_words().astype("<u4").view("<i2").reshape(512, 2).T
    assert_array_equal(base, table.entries[:-1])
    assert_array_equal(base + slope, table.entries[1:])


def test_the_gradient_of_rsqrt_is_finite_from_zero_down():
    gradient = jax.vmap(jax.grad(lambda x: lut.activation(x, "rsqrt", *GRIDS)))
    assert_allclose(gradient(jnp.array([-1.0, 0, 4])), [0, 0, -1 / 16], rtol=1e-6)


def test_rsqrt_gives_the_top_code_at_zero():
    assert lut.build("rsqrt", 0.05, -60, 0.5, -128)(np.int8([-61, -60, -59])).tolist() == [
        127,
        127,
        -119,
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lut.build("sigmoid", *GRIDS), "Choices: rsqrt, logistic"),
        (lambda: lut.build("hardswish", *GRIDS), "Did you mean 'hard_swish'"),
        (lambda: lut.build("tanh", *GRIDS, "int4"), "Unknown table dtype"),
        (lambda: lut.build("tanh", *GRIDS, "uint8"), r"in_zero_point .* 0\.\.255"),
        (lambda: lut.build("tanh", 0.1, 0, -1, 0), "out_scale must be a positive"),
        (lambda: lut.build("tanh", np.ones(2), 0, 1, 0), "scalars"),
        (lambda: lut.build(jnp.sum, *GRIDS), "elementwise"),
        (lambda: lut.build("rsqrt", 0.1, 127, 0.1, 0), "positive inputs"),
        (lambda: lut.build("rsqrt", 1e-6, -128, 1e-6, 0), "cannot serve"),
        (lambda: lut.build("hard_swish", 1, 0, 1e-3, 0), "in_scale / out_scale"),
        (lambda: lut.build("tanh", *GRIDS)(jnp.ones(2)), "takes codes"),
        (lambda: lut.build("tanh", *GRIDS).slope_base_words(), "Only int16"),
        (lambda: lut.build(jnp.sign, 1, 64, 1e-9, 0, "int16").slope_base_words(), "does not fit"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_activation_has_the_tables_value_and_the_functions_gradient(dtype):
    x = jnp.asarray(2 * normal(200), dtype)
    value, tangent = jax.jvp(
        lambda x: lut.activation(x, "gelu_tanh", *GRIDS), (x,), (jnp.ones_like(x),)
    )
    codes = np.clip(np.rint(np.float32(x) / np.float32(0.03)) - 5, -128, 127).astype(np.int8)
    looked_up = np.float32(run_litert("gelu_tanh", codes, GRIDS[:2], GRIDS[2:]))
    assert_array_equal(value, ((looked_up + 100) * np.float32(0.02)).astype(dtype), strict=True)
    assert_array_equal(tangent, jax.jvp(jax.nn.gelu, (x,), (jnp.ones_like(x),))[1])


@pytest.mark.parametrize(
    ("dtype", "step", "reached"),
    [
        ("int8", 0.5, {130: 2, 255: 1}),
        ("int16", 1 / 32, {256: 1.5, 257: 0.5, 511: 1 / 128, 512: 127 / 128}),
    ],
)
def test_trainable_entries_get_the_gradient_of_their_readers(dtype, step, reached):
    grids = (step, 0, 2 * step, 0, dtype)
    values, x = lut.sample(lambda x: 2 * x, *grids), jnp.array([1.0, 1.0, 1e6])
    by_values, by_x = jax.grad(lambda v, x: lut.activation(x, v, *grids).sum(), (0, 1))(values, x)
    assert {i: by_values[i] for i in np.flatnonzero(by_values)} == reached
    assert_allclose(by_x, [2, 2, 0])
