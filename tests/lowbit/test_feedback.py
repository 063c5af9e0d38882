"""Integer weights with `method: gptq`, which every call rounds so that their errors cancel."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import qjax
from tests.models.support import Net, assert_same_bits, calibrated, normal, relative_error, shaken


def recipe(method="gptq", activations="int8"):
    weights = {"format": "int3", "learned": True, "method": method}
    return qjax.Recipe(rules=[{"weights": weights, "activations": {"format": activations}}])


def alike(*shape, seed=0):
    """The values of one example move together, differ in size, and have a mean."""
    common = normal(shape[0], *[1] * (len(shape) - 1), seed=seed)
    sizes = np.resize(np.float32([0.5, 1, 2]), shape[-1])
    return (common + normal(*shape, seed=seed + 9) / 8) * sizes + 1


def dense(inputs, norm=lambda x: x):
    kernel = nnx.Param(jnp.asarray(normal(inputs, 32)))
    return Net(lambda m, x: m.norm(x @ m.kernel[...]), kernel=kernel, norm=norm)


def grouped():
    return nnx.Conv(6, 32, (3, 3), feature_group_count=2, padding="VALID", rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("make", "shape", "activations"),
    [(lambda: dense(131), (131,), "int16"), (grouped, (4, 4, 6), "int8")],
)
def test_errors_cancel_on_new_data_and_no_weight_changes(make, shape, activations):
    model, x, held_out = make(), alike(256, *shape), alike(256, *shape, seed=1)
    errors = []
    for method in ("nearest", "gptq"):
        wrapped = qjax.wrap(model, recipe(method, activations), x[:32])
        qjax.calibrate(wrapped, np.split(x, 8))
        wrapped.eval()
        errors.append(np.reshape(wrapped(held_out) - model(held_out), (-1, 32)))
    nearest, own = errors
    assert own.std(0).mean() < 0.5 * nearest.std(0).mean()
    assert np.abs(own.mean(0)).mean() < 0.1 * np.abs(nearest.mean(0)).mean()
    np.testing.assert_array_equal(wrapped.kernel[...], model.kernel[...])


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_live_batch_norm_does_not_correct_the_mean_a_second_time(activations):
    x = normal(256, 16) + 4
    model = dense(16, nnx.BatchNorm(32, momentum=0, rngs=nnx.Rngs(0)))
    model(x)
    wrapped = calibrated(model, x, recipe=recipe(activations=activations))
    with jax.numpy_dtype_promotion("strict"):
        qjax.reestimate_batch_norm(wrapped, [x])
    assert np.abs(wrapped(x).mean(0)).max() < 0.1


def test_a_fitted_and_trained_model_ships_its_bits(tmp_path):
    def forward(m, x):
        x = nnx.relu(m.depth(nnx.relu(m.norm(m.stem(x)))))
        return m.head(x.reshape(len(x), -1))

    rngs, x = nnx.Rngs(0), alike(64, 3, 3, 2)
    layers = {
        "stem": nnx.Conv(2, 4, (3, 3), use_bias=False, rngs=rngs),
        "norm": nnx.BatchNorm(4, rngs=rngs),
        "depth": nnx.Conv(4, 8, (3, 3), feature_group_count=4, rngs=rngs),
        "head": nnx.Linear(72, 3, rngs=rngs),
    }
    wrapped = qjax.wrap(shaken(Net(forward, **layers)), "w4a4-gptq", x)
    qjax.calibrate(wrapped, [x], fit_weights=True)
    calibration = np.array(wrapped.qjax.ranges["head:feedback"][...])

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(x) - x[:, 0, :, 0]) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    optimizer = nnx.Optimizer(wrapped, optax.adam(1e-2), wrt=nnx.Param)
    losses = [step(wrapped, optimizer) for _ in range(100)]
    assert losses[-1] < 0.2 * losses[0]
    np.testing.assert_array_equal(wrapped.qjax.ranges["head:feedback"][...], calibration)
    wrapped.eval()
    assert_same_bits(wrapped, tmp_path, x)


def test_linen_needs_calibration_even_to_train():
    x = alike(8, 5)
    wrapped = qjax.linen.wrap(nn.Dense(4), "w4a4-gptq", x)
    fresh = wrapped.init(jax.random.key(0), x)
    for variables in (fresh, {"params": fresh["params"]}):
        with pytest.raises(qjax.NotCalibratedError):
            wrapped.apply(variables, x, mutable="qjax")
    with pytest.raises(Exception, match="no statistics for gptq"):
        jax.block_until_ready(jax.jit(lambda v: wrapped.apply(v, x, mutable="qjax"))(fresh))
    variables = qjax.linen.calibrate(wrapped, fresh, [x])
    assert jax.tree.structure(variables) == jax.tree.structure(fresh)
    converted = qjax.linen.convert(wrapped, variables)
    np.testing.assert_array_equal(converted(x), wrapped.apply(variables, x))


@pytest.mark.parametrize("x", [np.zeros((1, 8)), np.full((4096, 64), 0.3), [[np.nan, *range(7)]]])
def test_a_function_takes_inputs_that_have_no_variance(x):
    x, kernel = np.float32(x), normal(len(x[0]), 32)
    function = qjax.transform(lambda kernel, x: x @ kernel, recipe(), x)
    state, x = function.calibrate(kernel, [x]), np.nan_to_num(x)
    found = function(function.with_steps(kernel), x, state=state)
    assert relative_error(found + 1, x @ kernel + 1) < 0.05


def test_an_average_of_the_state_keeps_each_weight_with_its_input():
    x, kernel = normal(256, 64), normal(64, 8)
    function = qjax.transform(lambda kernel, x: x @ kernel, recipe(), x)
    first, second = (function.calibrate(kernel, [half]) for half in np.split(x, 2))
    state = first._replace(ranges=optax.incremental_update(first.ranges, second.ranges, 0.1))
    assert relative_error(function(function.with_steps(kernel), x, state=state), x @ kernel) < 0.3


def test_gptq_needs_learned_steps():
    with pytest.raises(qjax.RecipeError, match="gptq needs `learned: true`"):
        qjax.Recipe(rules=[{"weights": {"format": "int4", "method": "gptq"}}])
