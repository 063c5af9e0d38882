"""Delayed scaling's history, under everything that a training loop does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import qjax
from tests.training.support import error, normal


def peaking_at(largest, seed=0):
    x = normal(4, 8, seed=seed)
    return x / jnp.abs(x).max() * largest


def maxima(history):
    return np.abs(np.asarray(history)).max(-1)


def linear():
    return nnx.Linear(8, 8, rngs=nnx.Rngs(0))


def history_of(model):
    (history,) = model.qjax.ranges.values()
    return maxima(history[...])


@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_the_first_step_is_well_scaled_in_either_mode(size):
    model, x = linear(), peaking_at(size)
    qmodel = qjax.wrap(model, "fp8-delayed", x)
    qmodel.eval()
    frozen = qmodel(x)
    assert np.isinf(history_of(qmodel)).all()
    qmodel.train()
    qmodel(x * 0)
    assert not qjax.convert(qmodel)(x * 0).any()
    np.testing.assert_array_equal(qmodel(x), frozen)
    assert 1e-3 < error(frozen, model(x)) < 0.06


def test_microbatches_keep_the_largest_and_the_optimizer_leaves_it_alone():
    batches = jnp.stack([peaking_at(100), peaking_at(1, seed=1)])
    qmodel = qjax.wrap(linear(), "fp8-delayed", batches[0])
    tx = optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(0.1, weight_decay=0.5))
    optimizer = nnx.Optimizer(qmodel, optax.MultiSteps(tx, 2), wrt=nnx.Param)

    @nnx.jit
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def accumulate(carry, x):
        model, optimizer = carry
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x)).sum())(model))
        return carry

    before = qmodel.kernel[...]
    accumulate((qmodel, optimizer), batches)
    np.testing.assert_allclose(history_of(qmodel)[:2], [1, 100], rtol=1e-6)
    assert history_of(qmodel).max() == pytest.approx(100)
    assert (qmodel.kernel[...] != before).all()


def short(**fields):
    rule = qjax.Recipe.load("fp8-delayed").rules[0].model_dump(exclude_unset=True)
    rule["activations"]["history"] = 2
    return qjax.Recipe(target="xla", rules=[rule], **fields)


def test_the_scale_follows_the_history_which_forgets_and_ignores_nan_and_zeros():
    step = jax.jit(qjax.transform(lambda w, x: x @ w, short()).train)
    eye, state, seen = jnp.eye(8), None, []
    for size in (0, 1, 1000, 1000, np.nan, 1, 1, 1000):
        y, state = step(eye, peaking_at(size), state=state)
        seen.append(float(jnp.abs(y).max()))
    # 3.5 is E4M3's top for a history whose maximum is 1.
    np.testing.assert_allclose(seen, [0, 1, 3.5, 1000, np.nan, 1, 1, 3.5], rtol=0.07)


def test_a_layer_that_scan_steps_share_stores_their_maximum_and_stacked_ones_their_own():
    def shared(w, xs):
        return jax.lax.map(lambda x: x @ w, xs)

    def stacked(ws, xs):
        return jax.lax.map(lambda pair: pair[0] @ pair[1], (xs, ws))

    xs = jnp.stack([peaking_at(100), peaking_at(1)])
    for function, w, want in ((shared, normal(8, 8), 100), (stacked, normal(2, 8, 8), [100, 1])):
        y, state = qjax.transform(function, short()).train(w, xs)
        (history,) = state.ranges.values()
        np.testing.assert_allclose(maxima(history)[..., 0], want, rtol=1e-6)
        assert error(y, function(w, xs)) < 0.06


@pytest.mark.parametrize("recipe", ["fp8-delayed", "int8-training"])
def test_checkpoint_changes_nothing(recipe):
    def block(w, x):
        return jnp.tanh(x @ w["a"]) @ w["b"]

    def step(inside, outside):
        def loss(w):
            y, state = qjax.transform(inside(block), recipe).train(w, normal(4, 8))
            return jnp.square(y).sum(), (y, state)

        weights = {"a": normal(8, 16), "b": normal(16, 8)}
        return jax.tree.leaves(jax.jit(jax.grad(outside(loss), has_aux=True))(weights))

    def same(function):
        return function

    for got, want in zip(step(jax.checkpoint, jax.checkpoint), step(same, same), strict=True):
        np.testing.assert_array_equal(got, want)


def test_steps_before_the_start_are_in_float():
    quantized, w, x = qjax.transform(lambda w, x: x @ w, short(start_step=1)), *[normal(8, 8)] * 2

    @jax.jit
    def step(state):
        def loss(w):
            y, moved = quantized.train(w, x, state=state)
            return jnp.sin(y).sum(), moved

        return jax.grad(loss, has_aux=True)(w)

    first, state = step(None)
    want = jax.grad(lambda w: jnp.sin(x @ w).sum())(w)
    assert error(first, want) < 1e-3 < 0.01 < error(step(state)[0], want) < 0.3


def test_linen_takes_a_float_checkpoint_with_or_without_state():
    model, x = nn.Dense(8), peaking_at(1e-6)
    variables = model.init(jax.random.key(0), x)
    qmodel = qjax.linen.wrap(model, "fp8-delayed")
    y, changed = qmodel.apply(variables, x, mutable=["qjax"])
    np.testing.assert_array_equal(qmodel.apply(variables, x), y)
    np.testing.assert_allclose(maxima(*changed["qjax"]["ranges"].values()), 1e-6, rtol=1e-6)
    assert 1e-3 < error(y, model.apply(variables, x)) < 0.06
