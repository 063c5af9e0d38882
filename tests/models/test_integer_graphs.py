"""Faults that integer graphs are prone to, each with the right result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flax import nnx

import qjax
from tests.models.support import (
    Net,
    assert_runtimes_agree,
    assert_same_bits,
    assert_ships,
    calibrated,
    normal,
    op_names,
    relative_error,
    shaken,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


def linear(kernel, bias=None):
    layer = nnx.Linear(*kernel.shape, use_bias=bias is not None, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.asarray(kernel, jnp.float32)
    if bias is not None:
        layer.bias[...] = jnp.asarray(bias, jnp.float32)
    return nnx.Sequential(layer)


def test_the_weight_scale_rises_until_the_bias_fits(tmp_path):
    x = np.random.default_rng(0).uniform(-64, 63.5, (50, 4)).astype(np.float32)
    converted = assert_ships(linear(1e-8 * normal(4, 2), [5, -4.5]), tmp_path, x, tolerance=0.005)
    assert np.abs(converted.constants["layers/0:bias"]).max() < 2**31 - 4 * 255 * 127


def test_a_huge_bias_behind_a_relu_does_not_overflow(tmp_path):
    model = nnx.Sequential(linear(normal(4, 3), [-1e12, 0.1, -3e6]), nnx.relu)
    assert_ships(model, tmp_path, normal(50, 4))


def test_an_output_step_finer_than_the_products_keeps_its_weights(tmp_path):
    x = np.linspace(0, 1, 256, dtype=np.float32)[:, None]
    model = nnx.Sequential(linear(np.float32([[1, 0.003]]), [-0.995, 0]), nnx.relu)
    converted = assert_ships(model, tmp_path, x, tolerance=0.03)
    assert converted.constants["layers/0/layers/0:numerator"].tolist() == [2, 1]


def test_a_very_long_sum_of_extreme_codes_does_not_overflow(tmp_path):
    x = np.repeat(np.float32([[1], [0], [0.5]]), 100_000, 1) * np.float32(normal(100_000) > -2)
    assert_ships(linear(np.float32([[1, -1]]).repeat(100_000, 0)), tmp_path, x, tolerance=0.02)


@pytest.mark.parametrize("side", [15, 31])
def test_a_wide_blur_keeps_its_gain(side, tmp_path):
    blur = nnx.Conv(1, 1, (side, side), kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    x = np.linspace(0, 1, 40, dtype=np.float32)[:, None] + 0.01 * normal(2, 40, 40, 1)
    assert_ships(blur, tmp_path, x, tolerance=0.006)


@pytest.mark.parametrize("recipe", ["int8", "int16x8"])
@pytest.mark.parametrize("magnitude", [1e-18, 1e15])
def test_tiny_and_huge_activations_keep_their_precision(magnitude, recipe, tmp_path):
    model = Net(lambda m, x: x + m.a(x), a=linear(normal(6, 6)))
    assert_ships(model, tmp_path, magnitude * normal(20, 6), recipe=recipe, tolerance=0.03)


@pytest.mark.parametrize(
    "layer",
    [
        nnx.Conv(2, 3, (3, 3), padding="VALID", rngs=nnx.Rngs(0)),
        lambda x: nnx.avg_pool(x, (2, 2)),
        lambda x: nnx.max_pool(x, (1, 2)),
    ],
)
def test_an_explicit_border_means_zero(layer, tmp_path):
    model = nnx.Sequential(lambda x: jnp.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]), layer)
    converted = assert_ships(model, tmp_path, np.abs(normal(2, 3, 3, 2)) + 1, tolerance=0.02)
    assert converted.input_grids[0].zero_point == -128


@pytest.mark.parametrize("join", [jnp.add, lambda a, b: jnp.concatenate([a, b], -1)])
def test_joining_a_hundredfold_range_does_not_coarsen_the_small_branch_elsewhere(join, tmp_path):
    def forward(m, x):
        small = m.small(x)
        return join(small, m.large(x)), m.after(small)

    layers = {
        name: linear(gain * normal(8, 8, seed=gain))
        for name, gain in (("small", 1), ("large", 100), ("after", 2))
    }
    assert_ships(Net(forward, **layers), tmp_path, normal(100, 8), tolerance=0.025)


def test_a_relu_that_shares_a_signed_range_keeps_its_clamp(tmp_path):
    def forward(m, x):
        return jnp.concatenate([nnx.relu(m.a(x)), m.b(x)], -1)

    model, x = Net(forward, a=linear(normal(8, 4)), b=linear(normal(8, 4, seed=1))), normal(50, 8)
    converted = assert_ships(model, tmp_path, x)
    assert op_names(converted) == ["Dense", "Dense", "Concat"]
    assert converted(x)[:, :4].min() == 0 > converted(x)[:, 4:].min()


def test_each_use_of_a_shared_layer_has_its_own_codes(tmp_path):
    model = Net(lambda m, x: m.a(5 * jnp.tanh(m.a(x))), a=nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    constants = assert_ships(shaken(model), tmp_path, normal(50, 8)).constants
    assert constants["a:weights"].dtype == constants["a#2:weights"].dtype == np.int8
    assert not np.array_equal(constants["a:bias"], constants["a#2:bias"])


def test_weights_trained_on_a_narrow_range_are_exported_as_those_codes(tmp_path):
    recipe = qjax.Recipe(rules=[{"match": "a", "weights": {"format": "int4"}}, {}])
    layers = {name: nnx.Linear(32, 32, rngs=nnx.Rngs(0)) for name in "ab"}
    wrapped = calibrated(Net(lambda m, x: m.b(m.a(x)), **layers), normal(50, 32), recipe=recipe)
    converted = assert_same_bits(wrapped, tmp_path, normal(50, 32))
    interpreter = Interpreter(str(tmp_path / "model.tflite"))
    stored = {t["name"]: t["index"] for t in interpreter.get_tensor_details()}
    codes = interpreter.get_tensor(stored["a:weights"])
    assert np.unique(codes).tolist() == list(range(-7, 8))
    np.testing.assert_array_equal(codes.T, converted.constants["a:weights"])
    assert np.abs(interpreter.get_tensor(stored["b:weights"])).max() > 120


def test_portable_scales_cost_little_precision():
    kernel, x = normal(256, 64), normal(200, 256, seed=1)
    constants = qjax.convert(calibrated(linear(kernel), x)).constants
    growth = constants["layers/0:weight_scale"] / (np.abs(kernel).max(0) / 127)
    assert growth.min() > 0.9999
    assert np.median(growth) < 1.01
    assert (
        relative_error(constants["layers/0:weights"] * constants["layers/0:weight_scale"], kernel)
        < 0.01
    )


@pytest.mark.parametrize("op", [jnp.add, jnp.subtract, jnp.multiply])
def test_every_pair_of_codes_agrees_in_every_runtime(op):
    pairs = np.mgrid[-128:128, -128:128].astype(np.int8).reshape(2, 1, -1)
    wrapped = qjax.wrap(Net(lambda m, a, b: op(a, b)), "int8", *pairs.astype(np.float32))
    rng = np.random.default_rng(0)
    for _ in range(8):
        for name, variable in wrapped.qjax.ranges.items():
            width = np.exp(rng.normal(0 if name.startswith("input") else 1, 1.5))
            variable[...] = jnp.asarray(
                (np.array([0, 1]) - rng.uniform(-0.2, 1)) * width, jnp.float32
            )
        assert_runtimes_agree(qjax.convert(wrapped), *pairs)


def test_the_converted_model_holds_no_float_matmul_or_convolution_on_any_platform():
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(16, 128, (3, 3), rngs=rngs), nnx.Conv(128, 8, (3, 3), rngs=rngs)
    x = normal(2, 6, 6, 16)
    converted = qjax.convert(calibrated(nnx.Sequential(*layers, nnx.Linear(8, 4, rngs=rngs)), x))
    for platform in ("cpu", "cuda", "tpu"):
        text = jax.export.export(jax.jit(converted), platforms=[platform])(x).mlir_module()
        products = [s for s in text.splitlines() if ".convolution" in s or ".dot_general" in s]
        assert len(products) == 3
        assert all(line.count("xi8>") == 2 for line in products), platform
