"""Batch-norm re-estimation and distillation."""

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

from qjax import distillation_loss, reestimate_batch_norm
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
