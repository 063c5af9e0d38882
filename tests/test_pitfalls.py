"""Faults that quantization tools have shipped, on the paths that no other test takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from tests.models.support import Net, calibrated, normal, relative_error

X = normal(16, 8)
STATIC = qjax.Recipe(target="xla", rules=[{"weights": {}, "activations": {"static": True}}])


def linear(kernel):
    layer = nnx.eval_shape(lambda: nnx.Linear(*kernel.shape, use_bias=False, rngs=nnx.Rngs(0)))
    layer.kernel.set_value(jnp.asarray(kernel, jnp.float32))
    return layer


def ranges_of(model):
    return {name: np.asarray(x[...]) for name, x in model.qjax.ranges.items()}


def test_a_tiny_tensor_is_as_precise_in_fp8_as_any_other():
    spec, tiny = qjax.Spec("e4m3"), np.float32(2.0**-60)
    np.testing.assert_array_equal(qjax.fake_quant(X * tiny, spec), qjax.fake_quant(X, spec) * tiny)


def test_ties_round_alike_in_training_and_in_the_file(tmp_path):
    ties = np.float32([[0.5, 1.5, 2.5]])
    frozen = qjax.Recipe(range_momentum=1, rules=[{}])
    wrapped = calibrated(
        Net(lambda m, x: x[..., None]), np.float32([[-129, 0, 126]]), recipe=frozen
    )
    qjax.export(qjax.convert(wrapped), path := tmp_path / "model.tflite")
    loaded = qjax.load(path)
    assert loaded.run(loaded.quantize_inputs(ties)).ravel().tolist() == [1, 3, 3]
    for set_mode in (wrapped.eval, wrapped.train):
        set_mode()
        assert wrapped(ties).ravel().tolist() == [0, 2, 2]


@pytest.mark.parametrize("recipe", [STATIC, "fp8-delayed"], ids=["static", "history"])
def test_for_xla_bad_values_do_not_poison_ranges_and_eval_mode_freezes_them(recipe):
    dirty, clean = X.copy(), X.copy()
    dirty[0, :3], clean[0, :3] = [np.nan, np.inf, -3e38], 0
    wrapped, expected = (calibrated(linear(normal(8, 4)), x, recipe=recipe) for x in (dirty, clean))
    rows = wrapped(x := 3 * normal(500, 8, seed=1))
    np.testing.assert_allclose(wrapped(x[17:18]), rows[17:18], rtol=0, atol=1e-5)
    np.testing.assert_equal(ranges_of(wrapped), ranges_of(expected))


def test_for_xla_nothing_ships_before_calibration(tmp_path):
    wrapped = qjax.wrap(linear(normal(8, 4)), STATIC, X)
    with pytest.raises(qjax.NotCalibratedError, match=r"qjax\.calibrate"):
        qjax.convert(wrapped)
    with pytest.raises(TypeError, match="calibrate and convert"):
        qjax.export(wrapped, tmp_path / "model.safetensors")


def test_for_xla_a_float_model_and_its_twin_do_not_share_compiled_code():
    matmul, w = jax.jit(lambda x, w: x @ w), normal(8, 4)
    model = Net(lambda m, x: matmul(x, m.w[...]), w=nnx.Param(jnp.asarray(w)))
    before = model(X)
    assert 0.02 < relative_error(qjax.wrap(model, "w4", X)(X), before) < 0.2
    np.testing.assert_array_equal(model(X), before)


def test_an_integer_models_report_counts_non_finite_values():
    dirty = X.copy()
    dirty[0, :3] = np.nan, np.inf, -3e38
    report = qjax.report(calibrated(linear(normal(8, 4)), dirty), dirty)
    assert report.layer("input").non_finite == 2
    assert report.layer("input").snr_db > 35


def test_a_batch_norm_gain_of_zero_gives_beta_after_converting():
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    norm.scale[...], norm.bias[...] = jnp.array([1.0, 0, -2]), jnp.array([0.1, 0.7, 0.2])
    converted = qjax.convert(calibrated(nnx.Sequential(linear(normal(8, 3)), norm), X))
    np.testing.assert_allclose(converted(X)[:, 1], 0.7, atol=converted.output_grids[0].scale / 2)


def test_branches_of_a_hundredfold_range_join_in_training_as_they_ship():
    def forward(m, x):
        small, large = m.small(x), m.large(x)
        return small + large, jnp.concatenate([small, large], -1)

    model = Net(forward, small=linear(normal(8, 4)), large=linear(100 * normal(8, 4, seed=1)))
    wrapped = calibrated(model, X, recipe=qjax.Recipe(range_momentum=1, rules=[{}]))
    expected = qjax.convert(wrapped)(X)
    wrapped.train()
    np.testing.assert_array_equal(np.hstack(wrapped(X)), np.hstack(expected))


def test_the_narrow_codes_that_training_sees_are_those_in_the_file(tmp_path):
    wrapped = calibrated(nnx.Sequential(linear(normal(8, 4))), X, recipe="w4a8")
    wrapped.qjax.learned["layers/0:kernel"][...] -= 0.2  # As training might have moved it.
    seen = jax.jit(jax.jacobian(lambda x, model: model(x[None])[0]))(jnp.zeros(8), wrapped)
    qjax.export(qjax.convert(wrapped), tmp_path / "model.tflite")
    stored = qjax.read_constants(tmp_path / "model.tflite")["layers/0:weights"]
    assert (stored.values.min(), stored.values.max()) == (-7, 7)
    np.testing.assert_allclose(stored.dequantize(), seen, rtol=1e-5)
