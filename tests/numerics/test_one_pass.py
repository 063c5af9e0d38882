"""The Hopper kernel: where it is chosen, on any machine, and its results, on an H100."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

from qjax import Spec, fake_quant
from qjax.numerics import one_pass

needs_hopper = pytest.mark.skipif(not one_pass.on_hopper(), reason="needs a Hopper GPU")
ROWS = Spec("int8", 0)
# Between them: every kind of scale and of rounding, every thread layout, and ragged last pieces.
CASES = [
    (ROWS, (515, 8192), "bfloat16"),
    (Spec("uint8", 0), (512, 5128), "bfloat16"),
    (Spec("int4", 0, narrow=False), (515, 768), "float16"),
    (Spec("e4m3", 0), (515, 4, 321), "float32"),
    (Spec("e5m2", (0, 1), rounding="away"), (5, 103, 80), "bfloat16"),
    (Spec("nf4", 0, rounding="away"), (512, 2568), "float16"),
    (Spec("uint4", 0, symmetric=True), (512, 3072), "float32"),
    (Spec("int32", 0), (512, 64), "float32"),
    (Spec("int16", 0, symmetric=False, range_method="absmax"), (512, 2048), "bfloat16"),
    (Spec("int4", 1, 32), (515, 256), "bfloat16"),
    (Spec("uint4", 1, 128, power_of_two=True), (515, 256), "float32"),
    (Spec("e2m1", 1, 16), (515, 48), "float16"),
    (Spec("nf4", 1, 64), (515, 256), "bfloat16"),
    (Spec("mxfp8"), (515, 256), "float32"),
    (Spec("mxfp4"), (515, 256), "bfloat16"),
    (Spec("nvfp4"), (515, 256), "bfloat16"),
]
each_case = pytest.mark.parametrize(("spec", "shape", "dtype"), CASES, ids=str)


@pytest.fixture(autouse=True)
def _as_if_large_and_on_hopper(monkeypatch):
    monkeypatch.setattr(one_pass, "_SMALLEST", 1)
    monkeypatch.setattr(one_pass, "on_hopper", lambda: True)
    jax.clear_caches()
    yield
    jax.clear_caches()  # They hold traces made with these settings.


def by(spec, **options):
    return functools.partial(fake_quant, spec=spec, **options)


def uses_kernel(fn, x, platform="cuda", **options):
    lowered = jax.jit(fn, **options).trace(x).lower(lowering_platforms=(platform,))
    return "mosaic_gpu" in lowered.as_text()


def on_cpu(fn, x):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(fn)(x))


def assert_same_bits(found, wanted):
    found, wanted = np.asarray(found, np.float32), np.asarray(wanted, np.float32)
    assert_array_equal(found, wanted)
    assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


def awkward(shape, dtype):
    """Rows of many magnitudes, full of ties, with special values among them."""
    random = np.random.default_rng(0)
    x = random.standard_normal(shape).reshape(-1, shape[-1])
    x[::2] = np.rint(x[::2] * 4)
    x *= np.exp(random.uniform(-8, 8, (len(x), 1)))
    for special in (np.nan, np.inf, -np.inf, -0.0):
        x.flat[random.integers(x.size, size=300)] = special
    x[1], x[3], x[5], x[7] = 0, np.nan, np.abs(x[5]), -np.abs(x[7])
    x[9, :2] = float(jnp.finfo(dtype).max) / 4, -1
    return x.reshape(shape).astype(jnp.dtype(dtype))


def mesh_of(devices, kind=AxisType.Auto):
    return Mesh(np.reshape(devices, (-1, 1)), ("a", "b"), axis_types=(kind,) * 2)


def per_shard(mesh, **options):
    return jax.shard_map(by(ROWS), mesh=mesh, in_specs=P("a"), out_specs=P("a"), **options)


@each_case
def test_the_kernel_lowers(spec, shape, dtype):
    assert uses_kernel(by(spec), jax.ShapeDtypeStruct(shape, dtype))


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (by(Spec("int8")), (512, 1024)),
        (by(Spec("int8", 1)), (1024, 1024)),
        (by(Spec("int8", 0, 32)), (1024, 1024)),
        (by(Spec("int8", (0, 1), (32, 32))), (1024, 1024)),
        (by(Spec("int8", 1, 32)), (512, 1040)),
        (by(Spec("int8", 0, range_method="mse")), (512, 1024)),
        (by(ROWS), (512, 1027)),
        (by(ROWS), (16, 1024)),
        (by(ROWS), (2**19, 2**12)),
        (by(ROWS, scale=0.1), (512, 1024)),
        (lambda x: fake_quant(x, ROWS, key=jax.random.key(0)), (512, 1024)),
        (jax.vmap(by(Spec("nvfp4"))), (2, 512, 1024)),
    ],
)
def test_other_work_is_left_to_xla(fn, shape):
    assert not uses_kernel(fn, jax.ShapeDtypeStruct(shape, jnp.bfloat16))


def test_other_platforms_and_exports_get_no_kernel():
    x = jax.ShapeDtypeStruct((512, 1024), jnp.bfloat16)
    assert uses_kernel(by(ROWS), x)
    assert not any(uses_kernel(by(ROWS), x, platform) for platform in ("cpu", "tpu"))
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1024"), jnp.bfloat16)
    for platforms, array in ((["cuda"], x), (["cuda", "tpu", "cpu"], x), (["cuda"], any_rows)):
        exported = jax.export.export(jax.jit(by(ROWS)), platforms=platforms)(array)
        assert "mosaic_gpu" not in exported.mlir_module()


def test_among_several_devices_only_whole_shards_get_the_kernel():
    x, mesh = awkward((2048, 64), "float32"), mesh_of(jax.devices("cpu")[:4])
    assert not uses_kernel(by(ROWS), x, in_shardings=NamedSharding(mesh, P("a")))
    assert not uses_kernel(per_shard(mesh, axis_names={"a"}), x)
    assert uses_kernel(per_shard(mesh), x)
    wanted = on_cpu(by(ROWS), x)
    assert_same_bits(on_cpu(per_shard(mesh), x), wanted)
    with jax.set_mesh(mesh_of(jax.devices("cpu")[:4], AxisType.Explicit)):
        found = by(ROWS)(jax.device_put(x, P("a")))
    assert found.sharding.shard_shape(x.shape) == (512, 64)
    assert_same_bits(found, wanted)


def test_transformations_keep_the_kernel_and_the_results():
    x = awkward((512, 2, 64), "float32")

    def transformed(x):
        y, pull_back = jax.vjp(jax.checkpoint(jax.vmap(by(ROWS), 1, 1)), x)
        return y, *pull_back(x), jax.jvp(by(ROWS), (x,), (-x,))[1]

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        assert uses_kernel(transformed, x)
        y, cotangent, tangent = jax.jit(transformed)(x)
    assert_same_bits(y, on_cpu(by(Spec("int8", (0, 1))), x))
    assert_same_bits(cotangent, x)
    assert_same_bits(tangent, -x)
    with jax.disable_jit():
        assert_same_bits(fake_quant(x[:, 0], ROWS), y[:, 0])


@needs_hopper
@each_case
def test_the_kernel_gives_the_cpus_bits(spec, shape, dtype):
    x = awkward(shape, dtype)
    assert_same_bits(fake_quant(x, spec), on_cpu(by(spec), x))
    x = np.clip(x, -1e4, 1e4).astype(x.dtype)  # NVFP4's blocks vanish beside a huge one.
    assert_same_bits(fake_quant(x, spec), on_cpu(by(spec), x))


@needs_hopper
@pytest.mark.parametrize("format", ["int4", "int8", "uint8", "int16", "e4m3", "e2m1", "nf4"])
def test_the_kernel_rounds_every_float16_under_every_maximum(format):
    largest = np.arange(1024, 2048, dtype=np.float16)[:, None]
    values = np.arange(0x2800, 0x6800, dtype=np.uint16).view(np.float16)
    x = np.minimum(values, largest)
    x = np.concatenate([x, -x / 2], 1)
    assert uses_kernel(by(Spec(format, 0)), x)
    assert_same_bits(fake_quant(x, Spec(format, 0)), on_cpu(by(Spec(format, 0)), x))


@needs_hopper
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_the_kernel_under_a_mesh(kind):
    x, mesh = awkward((512, 4096), "bfloat16"), mesh_of(jax.devices()[:1], kind)
    wanted = on_cpu(by(ROWS), x)
    with jax.set_mesh(mesh):
        for fn in (by(ROWS), per_shard(mesh)):
            assert_same_bits(jax.jit(fn)(jax.device_put(x, P("a"))), wanted)
