"""Each function gives the same result under vmap, sharding, strict promotion and on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import qjax
from qjax import Spec, dequantize, fake_quant, quantize
from qjax.numerics import exact
from tests.numerics.helpers import near_ties, normal

GRIDS = (0.03, -5, 0.02, -100)
FUNCTIONS = {
    "tensor": lambda x: fake_quant(x, Spec("uint8")),
    "column": lambda x: dequantize(quantize(x, Spec("int8", 1))),
    "packed blocks": lambda x: dequantize(qjax.pack(quantize(x, Spec("uint4", 0, 16))).unpack()),
    "nvfp4": lambda x: fake_quant(x, Spec("nvfp4")),
    "nf4": lambda x: dequantize(quantize(x, Spec("nf4", 0))),
    "percentile": lambda x: fake_quant(
        x, Spec("e4m3", 0, range_method="percentile", percentile=100)
    ),
    "mse": lambda x: fake_quant(x, Spec("int3", 0, range_method="mse")),
    "stochastic": lambda x: fake_quant(x, Spec("int4", 0), key=jax.random.key(0)),
    "gradient": jax.grad(
        lambda x: jnp.sum(qjax.learned_fake_quant(x, Spec("int4"), 0.25, 0.5) ** 2)
    ),
    "cast": lambda x: qjax.fp8.cast(x, "e5m2").astype(x.dtype),
    "table": lambda x: qjax.lut.activation(x, "gelu", *GRIDS, "int16"),
    "trained table": lambda x: qjax.lut.activation(x, qjax.lut.sample("tanh", *GRIDS), *GRIDS),
    "requantize": lambda x: qjax.fixed_point.requantize(
        (x * 4096).astype(jnp.int32), 2**30 + 7, 35
    ),
    "quantize_v2": lambda x: qjax.interop.quantize_v2(x, -2.1, 3.3, "qint8")[0],
}
each_function = pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
X = normal(256, 256)


def on_cpu(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(fn(*args))


def cpu_mesh(kind):
    return Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"), axis_types=(kind,) * 2)


@each_function
def test_vmap_with_strict_promotion(fn):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(jax.vmap(fn))(np.stack([X, 3 * X]))
    assert_array_equal(found, [fn(X), fn(3 * X)])


@each_function
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_sharded_results_equal_one_device_and_stay_sharded(fn, kind):
    wanted = on_cpu(fn, X)
    with jax.set_mesh(cpu_mesh(kind)):
        found = jax.jit(fn)(jax.device_put(X, P("a", "b")))
    assert_array_equal(found, wanted)
    assert found.sharding.shard_shape(X.shape) == (128, 128)


@pytest.mark.parametrize("block_size", [48, 256])
def test_blocks_may_span_explicitly_sharded_devices(block_size):
    def round_trips(x):
        spec = Spec("uint4", 1, block_size)
        return dequantize(quantize(x, spec)), *jax.jvp(lambda x: fake_quant(x, spec), (x,), (x,))

    wanted = on_cpu(round_trips, X)
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        assert_array_equal(jax.jit(round_trips)(jax.device_put(X, P("a", "b"))), wanted)


def test_finding_a_range_gathers_no_weight():
    x = jax.device_put(normal(1024, 256), NamedSharding(cpu_mesh(AxisType.Auto), P("a", "b")))
    for name in ("tensor", "column", "percentile"):
        memory = jax.jit(FUNCTIONS[name]).lower(x).compile().memory_analysis()
        assert memory.temp_size_in_bytes < x.nbytes * 0.6, name


@pytest.mark.parametrize("name", ["column", "percentile", "mse", "gradient", "table"])
def test_inside_shard_map(name):
    fn = FUNCTIONS[name]
    mapped = jax.shard_map(fn, mesh=cpu_mesh(AxisType.Auto), in_specs=P("a"), out_specs=P("a"))
    halves = [on_cpu(fn, half) for half in np.split(X, 2)]
    assert_array_equal(on_cpu(jax.jit(mapped), X), np.concatenate(halves))


@pytest.mark.parametrize("name", ["tensor", "nvfp4", "percentile", "mse", "requantize", "table"])
def test_enabling_float64_changes_nothing(name):
    wanted = FUNCTIONS[name](X)
    with jax.enable_x64():
        assert_array_equal(FUNCTIONS[name](X), wanted, strict=True)


@pytest.mark.parametrize("spec", [Spec("uint8", 1), Spec("int4", 1, 48)], ids=str)
def test_an_exported_function_takes_any_number_of_rows(spec):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 256"), X.dtype)
    exported = jax.export.export(jax.jit(lambda x: fake_quant(x, spec)))(rows)
    assert_array_equal(exported.call(X), fake_quant(X, spec))


def test_division_off_the_cpu_is_correctly_rounded():
    scale = np.exp(5 * normal(2000))
    x = np.concatenate(
        [near_ties(scale), np.tile(np.float32([np.nan, 0, -0.0, np.inf, 3e38]), (2000, 1))], 1
    )
    with np.errstate(over="ignore"):
        wanted = x / scale[:, None]
    found = np.asarray(jax.jit(exact.refined_divide)(x, scale[:, None]))
    assert_array_equal(found, wanted)
    assert_array_equal(np.signbit(found[x == 0]), np.signbit(x[x == 0]))


@needs_gpu
@each_function
def test_the_gpu_gives_the_cpus_bits(fn):
    assert_array_equal(jax.jit(fn)(X), on_cpu(fn, X))


@needs_gpu
def test_the_gpu_rounds_near_ties_as_numpy_does():
    scale = np.exp(5 * normal(5000))
    x = near_ties(scale, codes=127)
    assert_array_equal(quantize(x, Spec("int8", 0), scale=scale).codes, np.rint(x / scale[:, None]))
