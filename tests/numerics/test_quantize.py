import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qjax import QArray, Spec, dequantize, fake_quant, quantize
from qjax.numerics import scale_and_zero_point
from qjax.numerics.formats import FORMATS
from tests.numerics.helpers import near_ties, normal

SPECS = [
    Spec("int8"),
    Spec("int2", 0),
    Spec("int4", -1, 16, narrow=False),
    Spec("uint3", 1, 7),
    Spec("int12", (0, 1), (2, 32), symmetric=False),
    Spec("int8", 1, power_of_two=True, rounding="away"),
    Spec("uint8", 0, range_method="absmax"),
    Spec("int32"),
    Spec("e4m3", 0),
    Spec("e5m2"),
    Spec("e2m1", 1, 8),
    Spec("nf4", 1, 64),
    Spec("mxfp8"),
    Spec("mxfp4", 0),
    Spec("nvfp4"),
]


def per_element(values, q):
    """Scales or zero points, repeated to the shape of the codes."""
    values = np.asarray(values)
    for axis, size in enumerate(q.spec.block_shape(q.shape) if values.ndim else ()):
        values = np.repeat(values, size or 1, axis).take(range(q.shape[axis]), axis, mode="clip")
    return values


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_round_trip_is_near_and_equals_fake_quant(spec):
    x = normal(5, 70) * np.exp(normal(5, 1, seed=1)) + 0.5
    q = quantize(x, spec)
    assert (q.codes.dtype, q.scale.dtype) == (spec.element.dtype, jnp.float32)
    assert q.scale.shape == spec.scale_shape(x.shape)
    back, scale = np.asarray(dequantize(q)), per_element(q.scale, q)
    assert_array_equal(back, fake_quant(x, spec))
    if spec.element.is_integer:
        assert_allclose(back, (q.codes - per_element(q.zero_point, q)) * scale, rtol=1e-6)
        assert np.all(np.abs(back - x) <= 0.5001 * scale + 2e-7 * np.abs(x))
    else:
        assert 0 < np.std(back - x) < np.std(x) * (0.08 if spec.element.bits == 8 else 0.2)


@pytest.mark.parametrize(
    "name", ["int2", "uint5", "int8", "int16", "uint16", "e4m3", "e5m2", "e2m1", "nf4"]
)
def test_every_code_survives_a_round_trip(name):
    element = FORMATS[name]
    spec = Spec(name, symmetric=True, narrow=False)
    if element.is_integer:
        codes = np.arange(element.min, element.max + 1).astype(element.dtype)
    else:
        codes = np.arange(2**element.bits, dtype=np.uint8).view(element.dtype)
        codes = codes[np.isfinite(codes.astype(np.float32))]
    x = dequantize(QArray(jnp.asarray(codes), jnp.float32(0.0123), jnp.int32(0), spec))
    assert np.asarray(quantize(x, spec, scale=0.0123).codes).tobytes() == codes.tobytes()


def test_every_integer_width_uses_its_ends():
    for element in (
        element for element in FORMATS.values() if element.is_integer and element.bits < 32
    ):
        scale, zero_point = scale_and_zero_point(-1.0, 3.0, Spec(element.name, symmetric=False))
        assert scale == np.float32(4) / np.float32(2**element.bits - 1)
        assert zero_point == element.min + round((2**element.bits - 1) / 4)


@pytest.mark.parametrize("scale", np.float32([0.0371, 1.7e-5, 3.3]))
def test_division_is_true_eagerly_under_jit_and_by_a_constant(scale):
    def codes(x, scale):
        return quantize(x, Spec("int8", symmetric=False), scale=scale, zero_point=3).codes

    x = near_ties(scale)
    expected = np.clip(np.rint(x / scale) + 3, -128, 127)
    assert_array_equal(codes(x, scale), expected)
    assert_array_equal(jax.jit(codes)(x, scale), expected)
    assert_array_equal(jax.jit(lambda x: codes(x, scale))(x), expected)


def test_ties_go_to_even_before_the_zero_point_is_added():
    x = jnp.array([0.5, 1.5, 2.5])
    q = quantize(x, Spec("int8"), scale=1, zero_point=1)
    assert q.codes.tolist() == [1, 3, 3]
    assert not q.spec.symmetric
    assert fake_quant(x, Spec("int8"), scale=1, zero_point=1).tolist() == [0, 2, 2]


def test_ties_away():
    x = jnp.array([-2.5, -0.5, 0.49999997, 0.5, 2.5])
    assert quantize(x, Spec("int8", rounding="away"), scale=1).codes.tolist() == [-3, -1, 0, 1, 3]
    assert fake_quant(x, Spec("e2m1", rounding="away"), scale=1).tolist() == [-3, -0.5, 0.5, 0.5, 3]


@pytest.mark.parametrize(("name", "value"), [("int4", -2.3), ("e4m3", 17.5), ("nf4", -0.6)])
def test_stochastic_rounding_is_unbiased_and_keeps_grid_values(name, value):
    x, spec, key = jnp.tile(jnp.array([value, 1.0]), (20000, 1)), Spec(name), jax.random.key(0)
    rounded = np.asarray(fake_quant(x, spec, scale=1, key=key))
    below, above = np.unique(rounded[:, 0])
    assert below < value < above
    assert abs(rounded[:, 0].mean() - value) < 0.015 * (above - below)
    assert np.all(rounded[:, 1] == 1)
    assert_array_equal(dequantize(quantize(x, spec, scale=1, key=key)), rounded)


def test_a_row_of_zeros_gets_a_usable_scale():
    q = quantize(jnp.array([[0.0, 0], [1, -2]]), Spec("e4m3", axis=0))
    assert np.all((q.scale > 0) & np.isfinite(q.scale))
    assert dequantize(q).tolist() == [[0, 0], [1, -2]]


@pytest.mark.parametrize(("largest", "error"), [(1e-18, 0.004), (1e-37, 0.06), (3.4e38, 0.004)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_extreme_magnitudes_keep_their_precision(largest, error, symmetric):
    x = np.float32([1, -0.5, 0.3, -1]) * np.float32(largest)
    assert_allclose(
        fake_quant(x, Spec("int8", symmetric=symmetric)), x, rtol=0, atol=error * largest
    )


@pytest.mark.parametrize(
    "x",
    [
        np.float16([0.9, -0.5, 0.3]),
        np.float16([40000, -40000]),
        np.float16([65504, -65504]),
        (normal(99) / 100).astype(jnp.bfloat16),
    ],
    ids=["float16", "40000", "65504", "bfloat16"],
)
def test_half_precision_is_computed_in_float32(x):
    wide = x.astype(np.float32)
    q = quantize(x, Spec("int16"))
    assert q.scale == np.abs(wide).max() / np.float32(32767)
    assert_array_equal(q.codes, np.rint(wide / np.asarray(q.scale)))
    back = fake_quant(x, Spec("uint8"))
    assert back.dtype == dequantize(q).dtype == x.dtype
    assert_allclose(np.asarray(back, np.float32), wide, atol=np.abs(wide).max() / 100)


def test_the_largest_weight_of_a_channel_gets_the_top_code():
    w, spec = normal(9, 4000), Spec("int8", axis=-1)
    codes = quantize(w, spec).codes
    assert np.all(np.abs(codes).max(0) == 127)
    assert_array_equal(jax.jit(lambda w: quantize(w, spec).codes)(w), codes)


def test_the_lowest_code_is_used_when_it_is_allowed():
    assert quantize(jnp.array([-8.0, 3]), Spec("int4", narrow=False)).codes.tolist() == [-8, 3]
    assert quantize(jnp.array([-9e9, 9e9]), Spec("int32"), scale=1).codes.tolist() == [
        -2147483520,
        2147483520,
    ]


def test_power_of_two_scales_round_up():
    q = quantize(jnp.array([[127.0], [127.1], [0.3]]), Spec("int8", 0, power_of_two=True))
    assert q.scale.ravel().tolist() == [1, 2, 2**-8]
    assert quantize(normal(32), Spec("mxfp4"), scale=0.3).scale == 0.5


def test_non_finite_values_do_not_set_the_scale():
    x = jnp.array([np.nan, np.inf, -np.inf, -1, 2])
    assert quantize(x, Spec("uint8")).codes.tolist() == [85, 255, 0, 0, 255]
    assert_array_equal(fake_quant(x, Spec("e4m3")), [np.nan, 2, -2, -1, 2])


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((), Spec("uint8")),
        ((0,), Spec("int8", range_method="mse")),
        ((0, 3), Spec("int8", 1, range_method="percentile")),
        ((3, 0), Spec("nvfp4")),
        ((0, 40), Spec("mxfp8")),
    ],
    ids=str,
)
def test_scalars_and_empty_arrays(shape, spec):
    x = jnp.full(shape, 2.5)
    assert_allclose(dequantize(quantize(x, spec)), x, rtol=1e-6, strict=True)
    assert_array_equal(
        jax.grad(lambda x: fake_quant(x, spec).sum())(x), jnp.ones(shape), strict=True
    )


def test_a_short_last_block_has_its_own_scale():
    q = quantize(jnp.array([1.0, -7, 3, 14, 70]), Spec("int4", 0, 2))
    assert q.scale.tolist() == [1, 2, 10]
    assert q.codes.tolist() == [1, -7, 2, 7, 7]


def test_given_scales_may_leave_out_axes_of_length_one():
    x, scale = normal(3, 3), np.float32([0.1, 0.2, 0.4])
    assert_array_equal(quantize(x, Spec("int8", 0), scale=scale).codes, np.rint(x / scale[:, None]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": 0.0}, "positive"),
        ({"scale": [1, np.nan, 1]}, "got nan"),
        ({"scale": np.ones(4)}, r"needs \(3, 1\)"),
        ({"scale": np.ones((1, 3))}, r"needs \(3, 1\)"),
        ({"zero_point": 1}, "without scale"),
        ({"scale": 1, "zero_point": 128}, r"-128\.\.127"),
        ({"scale": 1, "zero_point": 0.5}, "whole number"),
    ],
)
def test_bad_parameters(arguments, message):
    with pytest.raises(ValueError, match=message):
        quantize(normal(3, 3), Spec("int8", 0), **arguments)


def test_bad_types():
    with pytest.raises(TypeError, match="must be a Spec"):
        quantize(normal(3), "int8")
    with pytest.raises(TypeError, match="complex"):
        fake_quant(normal(3) * 1j, Spec("int8"))
    with pytest.raises(TypeError, match="takes a QArray"):
        dequantize(normal(3))
    with pytest.raises(ValueError, match="no zero point"):
        quantize(normal(3), Spec("e4m3"), scale=1, zero_point=1)


def test_nan_takes_the_nearest_code_when_a_narrow_grid_lacks_zero():
    spec = Spec("uint8", narrow=True)
    assert quantize(np.nan, spec, scale=1, zero_point=0).codes == 1
    assert quantize(np.nan, spec, scale=1, zero_point=9).codes == 9
