import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qjax import Spec, dequantize, fake_quant, fp8, quantize
from tests.numerics.helpers import normal

DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def saturated(x, name):
    top = float(ml_dtypes.finfo(DTYPES[name]).max)
    return np.clip(x.astype(np.float32), -top, top).astype(DTYPES[name])


def assert_same_floats(found, wanted):
    found, wanted = (np.asarray(values).astype(np.float32) for values in (found, wanted))
    assert_array_equal(found, wanted)
    assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("source", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_cast_of_every_half_precision_value(name, source):
    x = every_value(source)
    assert fp8.cast(x, name).dtype == DTYPES[name]
    assert_same_floats(fp8.cast(x, name), saturated(x, name))
    assert_same_floats(fp8.cast(x, name, saturate=False), x.astype(DTYPES[name]))
    assert_same_floats(jax.jit(lambda x: fp8.cast(x, name).astype(x.dtype))(x), saturated(x, name))


@pytest.mark.parametrize("source", [ml_dtypes.bfloat16, np.float16])
@pytest.mark.parametrize("name", DTYPES)
def test_fake_quant_of_every_half_precision_value(name, source):
    x = every_value(source)
    x = x[~np.isnan(x)]
    assert_array_equal(
        np.float32(fake_quant(x, Spec(name), scale=1)), np.float32(saturated(x, name))
    )


def test_cast_saturates():
    found = fp8.cast(jnp.array([448, 464, 465, 1000, -np.inf, np.nan]), "e4m3")
    assert_same_floats(found, [448, 448, 448, 448, -448, np.nan])
    with pytest.raises(ValueError, match="Did you mean 'e5m2'"):
        fp8.cast(1.0, "e5m3")


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda x: fp8.cast(x, "e4m3").astype(x.dtype),
        lambda x: fake_quant(x, Spec("e4m3"), scale=1),
        lambda x: dequantize(quantize(x, Spec("e4m3"), scale=1)),
    ],
)
def test_rounding_does_not_rest_on_a_cast_pair(round_trip):
    x = normal(64)
    assert_array_equal(jax.jit(round_trip)(x), np.float32(saturated(x, "e4m3")))
    # XLA's GPU compiler deletes such pairs, so the program must round before any cast.
    program = jax.export.export(jax.jit(round_trip), platforms=["cuda"])(x).mlir_module()
    assert "round_nearest_even" in program


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_mx_formats_equal_gfloat(name):
    gfloat = pytest.importorskip("gfloat")
    from gfloat import formats

    block = {"mxfp8": formats.format_info_mxfp8_e4m3, "mxfp4": formats.format_info_mxfp4_e2m1}[name]
    x = normal(60, 32) * np.exp(8 * normal(60, 1, seed=1))
    x[0], x[1, 0] = 0, 500 * 2.0**40
    wanted = [gfloat.quantize_block(block, row, gfloat.compute_scale_amax) for row in np.float64(x)]
    assert_array_equal(fake_quant(x, Spec(name)), wanted)


def test_nvfp4_has_e4m3_scales_under_one_tensor_scale():
    x = normal(40, 16) * np.exp(normal(40, 1, seed=1))
    q = quantize(x, Spec("nvfp4"))
    tensor = np.abs(x).max() / np.float32(448 * 6)
    scale = np.float32(saturated(np.abs(x).max(1, keepdims=True) / 6 / tensor, "e4m3")) * tensor
    assert q.tensor_scale == tensor
    assert_array_equal(q.scale, scale)
    assert_same_floats(q.codes, saturated(x / scale, "e2m1"))


def test_nf4_equals_qwix():
    qwix = pytest.importorskip("qwix")
    x = jnp.asarray(normal(8, 256))
    theirs = qwix.quantize(x, "nf4", channelwise_axes=(0,), tiled_axes={1: 64})
    ours = quantize(x, Spec("nf4", 1, 64))
    assert_array_equal(ours.codes, theirs.qvalue.astype(jnp.uint8))
    assert_allclose(dequantize(ours), qwix.dequantize(theirs), rtol=1e-6)


def test_cast_passes_the_gradient_until_it_saturates():
    gradient = jax.grad(lambda x: fp8.cast(x, "e4m3").astype(x.dtype).sum())(
        jnp.array([0.3, 448, 900])
    )
    assert gradient.tolist() == [1, 1, 0]


def test_round_gradient_rounds_only_on_the_way_back():
    x, cotangent = normal(50), normal(50, seed=1) * 1e-9
    cotangent[:2] = np.inf, np.nan
    out, pull_back = jax.vjp(jax.jit(fp8.round_gradient), x)
    scale = np.abs(cotangent[2:]).max() / np.float32(57344)
    assert_array_equal(out, x)
    wanted = np.float32(saturated(cotangent[2:] / scale, "e5m2")) * scale
    assert_array_equal(pull_back(cotangent)[0], [np.inf, np.nan, *wanted])
