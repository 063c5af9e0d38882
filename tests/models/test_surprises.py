"""Ordinary models and loops in which a wrong result could go unnoticed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx

import qjax
from tests.models.support import Net, assert_ships, calibrated, normal, relative_error

pytestmark = pytest.mark.usefixtures("quick_compiles")
X, IMAGES = normal(8, 6), normal(2, 5, 6, 3)


def dense(seed=0):
    return nnx.Linear(6, 6, rngs=nnx.Rngs(seed))


def test_small_integer_inputs_are_not_truncated(tmp_path):
    x = np.arange(48, dtype=np.int32).reshape(8, 6) % 8
    model = nnx.Sequential(lambda x: x / 7, dense())
    assert_ships(model, tmp_path, x, tolerance=0.01)
    with pytest.raises(TypeError, match=r"int32.*got.*float32"):
        calibrated(model, x)(x.astype(np.float32))


def test_an_option_cannot_change_the_weights_or_add_float_layers_unnoticed():
    def forward(m, x, alpha=1.0, probabilities=False):
        y = x @ (m.a.kernel[...] + alpha * m.b.kernel[...])
        return nnx.softmax(y) if probabilities else y

    wrapped = calibrated(Net(forward, a=dense(), b=dense(1)), X)
    with pytest.raises(qjax.UnsupportedOpError, match="nor an option may change"):
        wrapped(X, alpha=0.0)
    with pytest.raises(qjax.UnsupportedOpError, match="would not ship"):
        wrapped(X, probabilities=True)


class OwnMode(nnx.Module):
    def __init__(self):
        self.a, self.dropout, self.training = dense(), nnx.Dropout(0.5, rngs=nnx.Rngs(0)), True

    def eval(self):
        self.training = False

    def __call__(self, x, train=True):
        return self.a(self.dropout(x, deterministic=not (train and self.training)))


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda m: (m.eval(), m(9 * X)),
        lambda m: m(9 * X, train=False),
        lambda m: nnx.view(m, deterministic=True)(9 * X),
    ],
)
def test_each_way_into_eval_mode_freezes_the_ranges(evaluate):
    wrapped = qjax.wrap(OwnMode(), "int8", X)
    qjax.calibrate(wrapped, [X])
    evaluate(wrapped)
    np.testing.assert_array_equal(wrapped.qjax.ranges["input"][...], [X.min(), X.max()])


def test_training_on_crops_keeps_the_range_of_a_mean():
    x = normal(4, 32, 32, 2) + np.linspace(0, 5, 32, dtype=np.float32)[:, None, None]
    wrapped = calibrated(nnx.Sequential(lambda x: x.mean((1, 2))), x)
    wrapped.train()
    for _ in range(20):
        wrapped(x[:, 8:24, 8:24])
    assert relative_error(qjax.convert(wrapped)(x), x.mean((1, 2))) < 0.01


@pytest.mark.parametrize("size", [0.1, 100])
def test_calibrating_a_new_batch_norm_does_not_hold_training_back(size):
    model = nnx.Sequential(dense(), nnx.BatchNorm(6, rngs=nnx.Rngs(0)), nnx.relu, dense(1))
    wrapped = qjax.wrap(model, "int8", X)
    qjax.calibrate(wrapped, [size * X])
    outputs = [wrapped(size * X) for _ in range(5)]
    assert relative_error(outputs[-1], model(size * X)) < 0.08


def test_state_that_lives_on_in_eval_mode_is_refused_and_a_record_is_not():
    def remember(m, x):
        m.memory[...] = jnp.tanh(m.a(x) + m.memory[...])
        return m.memory[...]

    def record(m, x):
        m.sow(nnx.Intermediate, "hidden", y := m.a(x))
        return nnx.relu(y)

    with pytest.raises(qjax.UnsupportedOpError, match="carries 'memory'"):
        qjax.wrap(Net(remember, a=dense(), memory=nnx.Variable(jnp.zeros((8, 6)))), "int8", X)
    wrapped = calibrated(model := Net(record, a=dense()), X)
    wrapped(X)
    assert relative_error(wrapped.hidden[0], model.a(X)) < 0.02


@pytest.mark.parametrize("last", [lambda x: x / len(x), list], ids=["constant", "outputs"])
def test_what_follows_the_batch_size_fixes_it(last):
    wrapped = calibrated(nnx.Sequential(dense(), last), X[:1])
    converted = qjax.convert(wrapped)
    np.testing.assert_array_equal(converted(X[:1]), wrapped(X[:1]))
    assert not converted.graph.any_batch


def test_divergence_shows_in_the_output():
    wrapped = calibrated(nnx.Sequential(dense(), nnx.PReLU()), X)
    wrapped.layers[1].negative_slope[...] = jnp.float32(np.nan)
    assert np.isnan(wrapped(X)).all()
    with pytest.raises(ValueError, match="hold NaN"):
        qjax.convert(wrapped)


def test_a_large_negative_border_before_a_max_pool_stays_out_of_the_range(tmp_path):
    def forward(x):
        padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-1e9)
        return nnx.max_pool(padded, (3, 3))

    assert_ships(nnx.Sequential(forward), tmp_path, IMAGES, tolerance=0.01)


def test_nearest_neighbour_resizing(tmp_path):
    model = nnx.Sequential(lambda x: jax.image.resize(x, (len(x), 10, 9, 3), "nearest"))
    assert assert_ships(model, tmp_path, IMAGES, tolerance=0.01).graph.any_batch


def test_a_functional_loop_that_would_lose_the_ranges_is_told_what_to_do():
    wrapped = calibrated(dense(), X)

    def gradient():
        graphdef, params, rest = nnx.split(wrapped, nnx.Param, ...)
        return jax.grad(lambda params: nnx.merge(graphdef, params, rest)(X).sum())(params)

    wrapped.train()
    with pytest.raises(errors.TraceContextError, match=r"model\.qjax\.eval\(\)"):
        gradient()
    wrapped.qjax.eval()
    assert gradient()["kernel"][...].any()


def test_a_bfloat16_batch_norm_trains_though_only_train_mode_widens_it():
    own, x = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}, normal(64, 4)
    layers = {"a": nnx.Linear(4, 8, **own), "norm": nnx.BatchNorm(8, momentum=0, **own)}
    model = Net(lambda m, x: nnx.relu(m.norm(m.a(x))), **layers)
    model(x)
    wrapped = calibrated(model, x)
    wrapped.train()
    assert 0 < relative_error(wrapped(x / 2 + 0.5), model(x / 2 + 0.5)) < 0.03
    assert relative_error(wrapped.norm.mean[...], model.norm.mean[...]) < 0.02


def test_strict_promotion():
    rngs = nnx.Rngs(0)
    layers = {"conv": nnx.Conv(3, 3, (3, 3), rngs=rngs), "norm": nnx.BatchNorm(3, rngs=rngs)}

    def forward(m, x):
        x = x + nnx.max_pool(nnx.relu(m.norm(m.conv(x))), (2, 2), padding="SAME")
        return m.head((x * jnp.tanh(x[:, ::-1])).mean(2).reshape(len(x), -1))

    model = Net(forward, head=nnx.Linear(15, 2, rngs=rngs), **layers)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        wrapped = qjax.wrap(model, "int8", IMAGES)
        nnx.grad(lambda model: model(IMAGES).sum())(wrapped)
        wrapped.eval()
        np.testing.assert_array_equal(wrapped(IMAGES), qjax.convert(wrapped)(IMAGES))
