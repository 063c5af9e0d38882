"""The int4 kernel for Hopper: where it is chosen, on any machine, and its results, on an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import Mesh, NamedSharding

from qjax import Spec, dequantize, pack, quantize
from qjax.kernels.weights import layouts, product, wgmma
from qjax.kernels.weights.matmul import matmul
from qjax.numerics import one_pass

needs_hopper = pytest.mark.skipif(not one_pass.on_hopper(), reason="needs a Hopper GPU")
W4 = Spec("int4", 1, 128, symmetric=False)
CASES = [(W4, 1, (128, 1024)), (Spec("int4", 0), 17, (192, 384))]


@pytest.fixture(autouse=True)
def _as_if_on_hopper(monkeypatch):
    monkeypatch.setattr(one_pass, "on_hopper", lambda: True)


def stored(weights, spec):
    return layouts.by_output(layouts.compact(quantize(weights, spec), (), (1,)), narrow=True)


def of_packed(x, packed):
    return product(x, packed, (((1,), (1,)), ((), ())), jnp.float32)


def lowered(spec, rows, shape, dtype=jnp.bfloat16, platform="cuda", **options):
    matrix = jax.eval_shape(lambda: stored(jnp.zeros(shape), spec))
    traced = jax.jit(lambda x, m: matmul(x, m), **options).trace(
        jax.ShapeDtypeStruct((rows, shape[1]), dtype), matrix
    )
    return traced.lower(lowering_platforms=(platform,)).as_text()


def example(spec, rows, shape):
    random = np.random.default_rng(0)
    weights = random.standard_normal(shape, np.float32) + random.standard_normal((shape[0], 1))
    x, q = random.standard_normal((rows, shape[1])).astype(jnp.bfloat16), quantize(weights, spec)
    return x, weights, q, x.astype(np.float64) @ np.asarray(dequantize(q), np.float64).T


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="the interpreter takes no operand from registers"
)
@pytest.mark.parametrize(("spec", "rows", "shape"), CASES)
def test_the_kernel_gives_the_product_when_interpreted(spec, rows, shape):
    x, weights, _, wanted = example(spec, rows, shape)
    with plgpu.force_gpu_interpret_mode(), jax.default_device(jax.devices("cpu")[0]):
        found = jax.jit(lambda x, w: wgmma.matmul(x, stored(w, spec).widened()))(x, weights)
    np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize(("spec", "rows", "shape"), CASES)
def test_the_kernel_lowers(spec, rows, shape):
    assert "mosaic_gpu" in lowered(spec, rows, shape)


def test_other_work_is_left_to_xla():
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], ("a",)), jax.P())
    for text in (
        lowered(W4, 512, (128, 1024)),
        lowered(W4, 1, (100, 1024)),
        lowered(W4, 4, (128, 1024), jnp.float32),
        lowered(W4, 4, (128, 1024), platform="tpu"),
        lowered(W4, 4, (128, 1024), in_shardings=sharding),
    ):
        assert "mosaic_gpu" not in text
        assert "xi4>" in text


@needs_hopper
@pytest.mark.parametrize(
    ("spec", "rows", "shape"),
    [*CASES, (W4, 16, (4096, 8192)), (Spec("int4", 1, 256), 64, (64, 768))],
)
def test_the_kernel_gives_the_product(spec, rows, shape):
    x, weights, q, wanted = example(spec, rows, shape)
    as_bfloat16 = type(q)(q.codes, q.scale, q.zero_point, spec, x.dtype)
    for function, operand in ((matmul, stored(weights, spec)), (of_packed, pack(as_bfloat16))):
        assert "mosaic_gpu" in jax.jit(function).lower(x, operand).as_text()
        found = jax.jit(function)(x, operand)
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())
