"""Learned step sizes, in NNX, in Linen and for a function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import qjax
from qjax.integer import learning, ops
from tests.models.support import Net, assert_same_bits, calibrated, normal

X = normal(256, 16)


def mlp(norm=False):
    rngs = nnx.Rngs(0)
    middle = nnx.BatchNorm(32, momentum=0.9, rngs=rngs) if norm else lambda x: x
    layers = {"a": nnx.Linear(16, 32, rngs=rngs), "b": nnx.Linear(32, 4, rngs=rngs)}
    return Net(lambda m, x: m.b(nnx.relu(m.middle(m.a(x)))), middle=middle, **layers)


def train(model, loss, steps, wrt=nnx.Param):
    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, wrt))(model)
        optimizer.update(model, gradients)
        return value

    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=wrt)
    return [float(step(model, optimizer)) for _ in range(steps)]


def test_int8_has_no_new_state():
    assert set(nnx.state(qjax.wrap(mlp(), "int8", X))["qjax"]) == {"ranges", "step"}


def test_first_ranges_are_the_known_optima_for_a_normal_distribution():
    # Max, "Quantizing for minimum distortion" (1960): steps of 1.224 for 3 levels, 0.335 for 16.
    x = normal(2**17, 1)
    ternary = ops.Dense(top_code=1).best_range({"weights": x})
    np.testing.assert_allclose(ternary, [[-1.224, 1.224]], rtol=0.06)
    np.testing.assert_allclose(np.ptp(learning.activation_range(x, 4)) / 15, 0.335, rtol=0.06)


def test_steps_alone_find_their_way_back_from_bad_values():
    model = mlp()
    wrapped, target = calibrated(model, X, recipe="w4a4"), model(X)
    best = float(jnp.mean((wrapped(X) - target) ** 2))
    assert set(wrapped.qjax.learned) == {"a", "a:kernel", "b:kernel"}
    for step in wrapped.qjax.learned.values():
        step[...] -= 0.4
    losses = train(wrapped, lambda m: jnp.mean((m(X) - target) ** 2), 500, qjax.nnx.LearnedStep)
    assert losses[0] > 10 * best
    assert losses[-1] < 1.3 * best
    qjax.calibrate(wrapped, [X])
    assert float(jnp.mean((wrapped(X) - target) ** 2)) == best


def test_a_new_model_with_zero_weights_trains_without_calibration_and_ships(tmp_path):
    model, target = mlp(norm=True), X[:, :4] * 30
    model.a.kernel[...] *= 20
    model.b.kernel[...] *= 0
    wrapped = qjax.wrap(model, "w4a4", X)
    losses = train(wrapped, lambda m: jnp.mean((m(X) * 30 - target) ** 2), 300)
    assert losses[-1] < 0.1 * losses[0]
    wrapped.eval()
    assert_same_bits(wrapped, tmp_path, X)
    wrapped.qjax.learned["a"][...] = jnp.full(2, jnp.nan)
    assert np.isnan(wrapped(X)).all()
    with pytest.raises(ValueError, match="'a' hold NaN"):
        qjax.convert(wrapped)


def test_linen_trains_steps_among_its_params():
    model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(4)])
    wrapped = qjax.linen.wrap(model, "w4a4", X)
    variables = qjax.linen.calibrate(wrapped, model.init(jax.random.key(0), X), [X])
    fresh = jax.eval_shape(wrapped.init, jax.random.key(0), X)
    assert jax.tree.structure(fresh) == jax.tree.structure(variables)

    def loss(params):
        return jnp.sum(wrapped.apply(variables | {"params": params}, X) ** 2)

    gradients = jax.jit(jax.grad(loss))(variables["params"])["qjax"]
    assert [bool(g.any()) for g in gradients.values()] == [True] * 3
    before = wrapped.apply(variables, X)
    variables["params"]["qjax"] = jax.tree.map(lambda g: -0.05 * jnp.sign(g), gradients)
    after = wrapped.apply(variables, X)
    assert (before != after).any()
    np.testing.assert_array_equal(qjax.linen.convert(wrapped, variables)(X), after)


def test_a_function_takes_its_steps_beside_its_parameters():
    weights = [normal(16, 8), normal(8, 4)]
    function = qjax.transform(lambda p, x: jax.nn.relu(x @ p[0]) @ p[1], "w4a4", X)
    state = function.calibrate(weights, [X])
    with pytest.raises(ValueError, match="with_steps"):
        function(weights, X, state=state)
    params = function.with_steps(weights)
    gradients = jax.jit(jax.grad(lambda p: jnp.sum(function.train(p, X, state=state)[0] ** 2)))(
        params
    )
    assert all(g.any() for g in jax.tree.leaves(gradients))
    params = jax.tree.map(lambda p, g: p - 0.05 * jnp.sign(g), params, gradients)
    converted = function.convert(params, state)
    np.testing.assert_array_equal(converted(X), function(params, X, state=state))
    assert qjax.report(function, X, params=params, state=state).bytes_before == 4 * 160
