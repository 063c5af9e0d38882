"""Gradients, and what train mode keeps alive."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

import qjax
from tests.models.support import (
    Net,
    assert_same_bits,
    calibrated,
    normal,
    relative_error,
    shaken,
)

IMAGES = normal(16, 8, 8, 8)


def conv(seed=0, **options):
    return nnx.Conv(8, 8, (3, 3), rngs=nnx.Rngs(seed), **options)


def norm(**options):
    return nnx.BatchNorm(8, momentum=0.1, rngs=nnx.Rngs(0), **options)


def dropout(rate=0.3, **options):
    return nnx.Dropout(rate, rngs=nnx.Rngs(5), **options)


def residual_network():
    def forward(m, x):
        x = nnx.relu(m.norm(m.a(x)))
        x = nnx.max_pool(x + nnx.silu(m.depthwise(x)), (2, 2), (2, 2))
        return m.head(m.drop(x.mean((1, 2))))

    layers = {"a": conv(), "depthwise": conv(1, feature_group_count=8), "norm": norm()}
    return Net(forward, head=nnx.Linear(8, 4, rngs=nnx.Rngs(0)), drop=dropout(0.1), **layers)


@nnx.jit
def output_and_gradients(model, x):
    def loss(model):
        y = model(x)
        return jnp.sum(jnp.sin(y + normal(*y.shape, seed=7))), y

    gradients, y = nnx.grad(loss, has_aux=True)(model)
    return y, gradients


@nnx.jit
def train_step(model, optimizer, x, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def stochastic_depth(m, x):
    y = x + m.norm(m.a(x))
    if m.drop.deterministic:
        return y
    return jnp.where(jax.random.bernoulli(m.drop.rngs(), 0.5, (len(x), 1, 1, 1)), y, x)


TRAIN_MODE_MODELS = {
    "residual": residual_network,
    "two-pass variance": lambda: nnx.Sequential(conv(), norm(use_fast_variance=False), nnx.gelu),
    "batch norm alone": lambda: nnx.Sequential(conv(), nnx.relu, norm(), conv(1, strides=2)),
    "dropout inside a layer": lambda: nnx.Sequential(conv(), dropout(), nnx.relu, conv(1)),
    "dropout before a table": lambda: nnx.Sequential(conv(), dropout(), jnp.tanh, dropout()),
    "dropout before a pool": lambda: nnx.Sequential(
        dropout(), lambda x: x[:, 1:].mean(1), nnx.Linear(8, 8, rngs=nnx.Rngs(0)), norm()
    ),
    "1-D": lambda: nnx.Sequential(lambda x: x[:, 0], nnx.Conv(8, 8, 3, rngs=nnx.Rngs(0)), norm()),
    "stochastic depth": lambda: Net(stochastic_depth, a=conv(), norm=norm(), drop=dropout()),
}


@pytest.mark.parametrize(
    ("name", "mode"), [("residual", "eval"), *((name, "train") for name in TRAIN_MODE_MODELS)]
)
def test_outputs_gradients_and_statistics_follow_the_float_model(name, mode):
    model = shaken(TRAIN_MODE_MODELS[name]())
    nnx.jit(lambda model: model(IMAGES))(model)  # Gives the batch norms true statistics.
    wrapped = qjax.wrap(model, "int8", IMAGES)
    qjax.calibrate(wrapped, [2 * IMAGES, -2 * IMAGES])
    results = []
    for each in (wrapped, model):
        getattr(each, mode)()
        y, gradients = output_and_gradients(each, IMAGES)
        statistics = nnx.state(each, nnx.BatchStat)
        results.append([y, ravel_pytree(gradients)[0], ravel_pytree(statistics)[0]])
    (y, gradients, statistics), expected = results
    assert 1e-4 < relative_error(y, expected[0]) < 0.06
    assert relative_error(gradients, expected[1]) < 0.2
    np.testing.assert_allclose(statistics, expected[2], atol=0.01)


def test_train_mode_runs_its_convolutions_on_int8_codes():
    wrapped = calibrated(nnx.Sequential(conv(), norm(), nnx.relu), IMAGES)
    wrapped.train()
    text = nnx.jit(lambda m, x: m(x)).lower(wrapped, IMAGES).as_text()
    assert any("convolution" in line and line.count("xi8>") == 2 for line in text.splitlines())


def test_without_live_parts_train_mode_gives_the_bits_that_ship():
    wrapped = calibrated(shaken(nnx.Sequential(conv(), nnx.gelu, conv(1))), IMAGES)
    shipped = qjax.convert(wrapped)(IMAGES)
    wrapped.train()
    np.testing.assert_array_equal(output_and_gradients(wrapped, IMAGES)[0], shipped)


def test_dropout_draws_a_new_mask_on_each_call_and_none_in_eval_mode():
    wrapped = calibrated(nnx.Sequential(conv(), dropout(0.5)), IMAGES)
    assert np.mean(wrapped(IMAGES) == 0) < 0.05
    wrapped.train()
    first, second = wrapped(IMAGES) == 0, wrapped(IMAGES) == 0
    assert 0.45 < first.mean() < 0.55
    assert 0.45 < np.mean(first != second) < 0.55


def test_a_mode_and_random_streams_passed_as_arguments():
    def forward(m, x, *, train=True, rngs=None):
        x = m.norm(m.a(x), use_running_average=not train)
        return m.drop(x, deterministic=not train, rngs=rngs)

    model = Net(forward, a=conv(), norm=norm(), drop=nnx.Dropout(0.5))
    with pytest.raises(qjax.UnsupportedOpError, match="train=False"):
        qjax.wrap(model, "int8", IMAGES, rngs=nnx.Rngs(0))
    wrapped = calibrated(model, IMAGES, train=False)
    np.testing.assert_array_equal(wrapped(IMAGES, train=False), qjax.convert(wrapped)(IMAGES))

    wrapped.train()
    rngs = nnx.Rngs(1)
    first, second = (wrapped(IMAGES, train=True, rngs=rngs) == 0 for _ in range(2))
    assert 0.45 < np.mean(first != second) < 0.55
    assert wrapped.norm.mean[...].any()


def test_training_from_scratch_learns_and_ships(tmp_path):
    x = normal(128, 8, 8, 8)
    labels = np.arange(128) % 4
    x += np.eye(8, dtype=np.float32)[labels][:, None, None] * 0.5
    wrapped = qjax.wrap(residual_network(), "int8", x)
    optimizer = nnx.Optimizer(wrapped, optax.adam(1e-2), wrt=nnx.Param)
    for _ in range(150):
        train_step(wrapped, optimizer, x, labels)
    wrapped.eval()
    assert np.mean(wrapped(x).argmax(-1) == labels) > 0.95
    assert_same_bits(wrapped, tmp_path, x)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_batch_norm_gain_of_zero_gives_beta_and_can_grow(mode):
    layers = nnx.Conv(8, 3, (3, 3), rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    model = nnx.Sequential(*layers)
    layers[1].scale[...], layers[1].bias[...] = jnp.array([1.0, 0, -2]), jnp.array([0.1, 0.7, 0.2])
    wrapped = calibrated(model, IMAGES)
    step = qjax.convert(wrapped).output_grids[0].scale
    for each in (wrapped, model):
        getattr(each, mode)()
    (y, gradients), (_, expected) = (output_and_gradients(m, IMAGES) for m in (wrapped, model))
    np.testing.assert_allclose(y[..., 1], 0.7, atol=step / 2)
    assert np.isfinite(ravel_pytree(gradients)[0]).all()
    gain, float_gain = (g["layers"][1]["scale"][...] for g in (gradients, expected))
    np.testing.assert_allclose(gain[1], float_gain[1], atol=0.03 * np.abs(float_gain).max())
    assert gain[1] != 0


def test_a_layer_that_starts_at_zero_learns():
    head = nnx.Linear(8, 4, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    x = normal(64, 8)
    labels = x[:, :4].argmax(-1)
    wrapped = calibrated(head, x)
    wrapped.train()
    optimizer = nnx.Optimizer(wrapped, optax.adam(3e-2), wrt=nnx.Param)
    losses = [train_step(wrapped, optimizer, x, labels) for _ in range(300)]
    assert losses[-1] < losses[0] / 2


def test_forward_mode_and_second_derivatives():
    model = shaken(nnx.Sequential(conv(), jnp.tanh))
    x, direction = IMAGES[:2], normal(2, 8, 8, 8, seed=3)

    def derivatives(model):
        def total(x):
            return jnp.sum(model(x) ** 2)

        return jax.jvp(model, (x,), (direction,))[1], jax.jvp(jax.grad(total), (x,), (direction,))[
            1
        ]

    quantized = jax.jit(derivatives)(calibrated(model, x))
    for actual, expected in zip(quantized, jax.jit(derivatives)(model), strict=True):
        assert relative_error(actual, expected) < 0.1


def test_saturated_values_pass_no_gradient():
    wrapped = calibrated(nnx.Sequential(jnp.negative), np.float32([[-1, 1]]))
    gradient = jax.grad(lambda x: wrapped(x).sum())(np.float32([[-3, -1, 0.2, 1, 3]]))
    np.testing.assert_array_equal(gradient, [[0, -1, -1, -1, 0]])


def test_the_users_own_gradient_rule_is_kept_and_leaves_nothing_in_the_file():
    @jax.custom_vjp
    def reverse_gradient(x):
        return x

    reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    plain, reversing = (
        calibrated(nnx.Sequential(conv(), *extra), IMAGES) for extra in ((), (reverse_gradient,))
    )
    expected, actual = (
        ravel_pytree(output_and_gradients(m, IMAGES)[1])[0] for m in (plain, reversing)
    )
    np.testing.assert_allclose(actual, -expected, rtol=1e-5)
    assert len(qjax.convert(reversing).graph.nodes) == 1


def test_a_train_mode_that_skips_a_layer_is_refused():
    def forward(m, x):
        return m.a(x) if m.drop.deterministic else m.b(x)

    wrapped = calibrated(Net(forward, a=conv(), b=conv(1), drop=dropout()), IMAGES)
    wrapped.train()
    with pytest.raises(qjax.UnsupportedOpError, match="does not compute 'a' as eval mode does"):
        wrapped(IMAGES)
