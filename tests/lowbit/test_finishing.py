"""Batch-norm re-estimation and distillation."""

import jax
import numpy as np
import pytest
import scipy.spatial
import scipy.special
from flax import nnx

from qjax import distillation_loss, feature_loss, reestimate_batch_norm
from tests.models.support import Net, calibrated, normal

X = normal(96, 8) + 2


@pytest.mark.parametrize(("preset", "moved"), [("w4a8", {"mean"}), ("w4", {"mean", "var"})])
def test_reestimation_centres_the_quantized_layer_and_changes_nothing_else(preset, moved):
    rngs = nnx.Rngs(0)
    layers = {"a": nnx.Linear(8, 6, rngs=rngs), "drop": nnx.Dropout(0.5, rngs=rngs)}
    model = Net(lambda m, x: m.norm(m.a(m.drop(x))), norm=nnx.BatchNorm(6, rngs=rngs), **layers)
    wrapped = calibrated(model, np.vstack([X, X - 4]), recipe=preset)

    def snapshot():
        state = nnx.to_flat_state(nnx.state(wrapped, nnx.Not(nnx.RngKey)))
        return {path: np.array(variable[...]) for path, variable in state}

    before = snapshot()
    with pytest.raises(ValueError, match="no batches"):
        reestimate_batch_norm(wrapped, [])
    assert np.abs(wrapped(X).mean(0)).max() > 1
    reestimate_batch_norm(wrapped, iter([X[:48], X[48:]]))
    assert np.abs(wrapped(X).mean(0)).max() < 0.02
    assert {path[-1] for path, x in snapshot().items() if (x != before[path]).any()} == moved


def test_distillation_is_the_divergence_and_leaves_the_teacher_alone():
    student, teacher = normal(5, 4), normal(5, 4, seed=1)
    student[:, 0] = teacher[:, 0] = -np.inf
    p, q = (scipy.special.softmax(x / 2, -1) for x in (teacher, student))
    expected = 4 * scipy.special.rel_entr(p, q).sum(-1)
    np.testing.assert_allclose(distillation_loss(student, teacher, 2), expected, atol=1e-5)
    gradients = jax.grad(lambda *xs: distillation_loss(*xs, 2).sum(), (0, 1))(student, teacher)
    np.testing.assert_allclose(gradients[0], 2 * (q - p), atol=1e-5)
    assert not gradients[1].any()
    with pytest.raises(ValueError, match="one shape"):
        distillation_loss(student, teacher[:, :1])


def test_the_feature_loss_is_by_cosine_for_each_channel_and_leaves_the_teacher_alone():
    student, teacher = ([normal(4, 3, 2, seed=i), normal(5, 3, seed=i + 1)] for i in (0, 7))
    columns = ([x.reshape(-1, x.shape[-1]).T for x in xs] for xs in (student, teacher))
    cosine = np.vectorize(scipy.spatial.distance.cosine, signature="(n),(n)->()")
    expected = np.mean([2 * cosine(a, b).mean() for a, b in zip(*columns, strict=True)])
    student[1] *= np.float32([1e-3, 1, 50])
    np.testing.assert_allclose(feature_loss(student, teacher), expected, rtol=1e-5)

    student[1][:, 0] = teacher[1][:, :2] = 0
    own, taught = jax.jit(jax.grad(feature_loss, (0, 1)))(student, teacher)
    assert [bool(column.any()) for column in own[1].T] == [False, False, True]
    assert not any(x.any() for x in taught)
    assert np.isnan(feature_loss(teacher[0] * np.nan, teacher[0]))
    for pair in ((student, teacher[::-1]), ({}, {}), (X[0], X[0])):
        with pytest.raises(ValueError, match="the same arrays"):
            feature_loss(*pair)


@pytest.mark.parametrize("preset", ["w4a4", "w4"])
def test_capture_records_quantized_features_that_can_be_distilled(preset):
    def forward(m, x, record=False):
        hidden = nnx.relu(m.layers[0](x))
        if record:
            m.sow(nnx.Intermediate, "hidden", hidden)
        return m.layers[1](hidden)

    def recorded(model):
        return nnx.capture(model, nnx.Intermediate)(X, record=True)[1]

    rngs = nnx.Rngs(0)
    model = Net(forward, layers=nnx.List([nnx.Linear(8, 8, rngs=rngs) for _ in range(2)]))
    wrapped, wanted = calibrated(model, X, recipe=preset), recorded(model)
    distance = nnx.jit(nnx.value_and_grad(lambda m: feature_loss(recorded(m), wanted)))
    loss, gradients = distance(wrapped)
    assert 0 < loss < 0.5
    assert [bool(gradients["layers"][i]["kernel"][...].any()) for i in (0, 1)] == [True, False]
