"""Ranges: calibration, moving averages, modes, checkpoints and devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import qjax
from tests.models.support import Net, calibrated, normal, shaken

X = normal(32, 6)


def mlp():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(6, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.gelu
    return shaken(nnx.Sequential(*layers, nnx.Linear(16, 3, rngs=rngs)))


def ranges_of(wrapped):
    return {name: np.asarray(variable[...]) for name, variable in wrapped.qjax.ranges.items()}


def snapshot(model):
    return [np.asarray(x) for x in jax.tree.leaves(nnx.state(model))]


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model))


def test_calibration_takes_the_extremes_of_all_batches_and_changes_nothing_else():
    model = mlp()
    wrapped = qjax.wrap(model, "int8", X)
    qjax.calibrate(wrapped, [10 * X])
    qjax.calibrate(wrapped, iter([X[:7], X[7:]]))
    np.testing.assert_equal(snapshot(wrapped.layers), snapshot(model.layers))
    assert not wrapped.layers[1].use_running_average
    model.eval()
    found = ranges_of(wrapped)
    assert list(found) == ["input", "layers/0", "layers/0/table", "layers/3"]
    np.testing.assert_array_equal(found["input"], [X.min(), X.max()])
    np.testing.assert_allclose(found["layers/3"], [model(X).min(), model(X).max()], rtol=1e-2)


def test_nan_infinity_and_mask_values_do_not_poison_the_ranges():
    dirty = np.concatenate([X, X[:3]])
    dirty[-3:, 0] = [np.nan, np.inf, -3e38]
    wrapped, clean = calibrated(mlp(), dirty), ranges_of(calibrated(mlp(), X))
    for _ in range(2):
        for name, found in ranges_of(wrapped).items():
            np.testing.assert_allclose(found, clean[name], rtol=0.05)
        wrapped.train()
        wrapped(dirty)


def test_the_moving_average_starts_from_the_first_batch():
    recipe = qjax.Recipe(range_momentum=0.999, rules=[{}])
    wrapped = qjax.wrap(mlp(), recipe, X)
    wrapped(50 * X)
    first = ranges_of(wrapped)["input"]
    np.testing.assert_allclose(first, [50 * X.min(), 50 * X.max()], rtol=1e-6)
    for _ in range(100):
        wrapped(100 * X)
    np.testing.assert_allclose(ranges_of(wrapped)["input"], first * (2 - 0.999**100), rtol=1e-4)


def test_use_before_calibration_says_to_calibrate(tmp_path):
    wrapped = qjax.wrap(mlp(), "int8", X)
    wrapped.eval()
    with pytest.raises(qjax.NotCalibratedError, match=r"qjax\.calibrate"):
        wrapped(X)
    with pytest.raises(qjax.NotCalibratedError, match=r"qjax\.calibrate"):
        qjax.convert(wrapped)
    with pytest.raises(Exception, match=r"qjax\.calibrate"):
        nnx.jit(lambda model: model(X))(wrapped).block_until_ready()
    with pytest.raises(TypeError, match="calibrate and convert"):
        qjax.export(wrapped, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())


def test_eval_mode_freezes_the_ranges_and_rows_do_not_depend_on_the_batch():
    wrapped, x = calibrated(mlp(), X), 3 * normal(500, 6, seed=1)
    before = snapshot(wrapped)
    rows = wrapped(x)
    np.testing.assert_array_equal(wrapped(x[17:18]), rows[17:18])
    np.testing.assert_equal(snapshot(wrapped), before)
    converted = qjax.convert(wrapped)
    np.testing.assert_array_equal(converted(x), rows)
    np.testing.assert_array_equal(converted(x[17:18]), rows[17:18])


def test_the_bits_do_not_depend_on_how_the_model_is_called():
    rngs = nnx.Rngs(0)
    blocks = [(nnx.Linear(w, 500, rngs=rngs), nnx.BatchNorm(500, rngs=rngs)) for w in (6, 500, 500)]
    wrapped = calibrated(shaken(nnx.Sequential(*sum(blocks, ()), nnx.gelu)), X)
    converted, x = qjax.convert(wrapped), normal(2000, 6, seed=1)
    expected = converted(x)
    for result in (
        nnx.jit(lambda model, x: model(x))(wrapped, x),
        jax.jit(lambda x: wrapped(x))(x),
        jax.vmap(lambda row: wrapped(row[None])[0])(x),
        jax.jit(lambda model: jax.vjp(lambda model: model(x), model)[0])(wrapped),
        jax.jit(converted)(x),
        jax.jit(lambda model, x: model(x))(converted, x),
    ):
        np.testing.assert_array_equal(result, expected)


def test_the_wrapped_model_starts_in_the_mode_of_the_float_one_and_follows_views():
    model = mlp()
    assert not qjax.wrap(model, "int8", X).qjax.use_running_average
    model.eval()
    wrapped = qjax.wrap(model, "int8", X)
    assert wrapped.qjax.use_running_average
    nnx.view(wrapped, use_running_average=False)(X)
    np.testing.assert_array_equal(ranges_of(wrapped)["input"], [X.min(), X.max()])


def test_optimizers_leave_the_ranges_alone_and_the_float_model_untouched():
    model = mlp()
    before, wrapped = snapshot(model), calibrated(model, X)
    ranges = ranges_of(wrapped)
    decay = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1, weight_decay=0.5))
    train_step(wrapped, nnx.Optimizer(wrapped, decay, wrt=nnx.Param), X)
    np.testing.assert_equal(ranges_of(wrapped), ranges)
    np.testing.assert_equal(snapshot(model), before)
    assert not np.allclose(wrapped.layers[0].kernel[...], model.layers[0].kernel[...])


def test_a_float_model_and_its_twin_do_not_share_compiled_code():
    matmul = jax.jit(lambda x, w: x @ w)
    model = Net(lambda m, x: matmul(x, m.w[...]), w=nnx.Param(jnp.asarray(normal(6, 50))))
    before = model(X)
    assert len(np.unique(calibrated(model, X)(X))) <= 256 < len(np.unique(before))
    np.testing.assert_array_equal(model(X), before)


def test_a_float_checkpoint_loads_into_the_wrapped_model():
    trained, wrapped = shaken(mlp(), seed=9), qjax.wrap(mlp(), "int8", X)
    nnx.update(wrapped, nnx.state(trained))
    qjax.calibrate(wrapped, [X])
    wrapped.eval()
    np.testing.assert_array_equal(wrapped(X), calibrated(trained, X)(X))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_four_devices_keep_one_state_which_restores_without_calibration(tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    single, parallel = calibrated(mlp(), X[:8]), calibrated(mlp(), X[:8])
    for model, x in ((single, X), (parallel, sharded)):
        model.train()
        train_step(model, nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param), x)
        model.eval()
    for name, variable in parallel.qjax.ranges.items():
        assert variable[...].is_fully_replicated
        np.testing.assert_allclose(variable[...], ranges_of(single)[name], rtol=1e-3)

    restored = qjax.wrap(mlp(), "int8", X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(parallel))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "state", nnx.state(restored)))
    restored.eval()
    expected = qjax.convert(parallel)(X)
    for result in (restored(X), nnx.jit(lambda model: model(X))(restored), parallel(sharded)):
        np.testing.assert_array_equal(result, expected)
