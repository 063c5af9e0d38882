"""Weights with `narrow: false`, whose codes reach one further down than up."""

import numpy as np
import pytest
from flax import nnx

import qjax
from tests.models.support import Net, assert_same_bits, calibrated, normal, relative_error

X = normal(256, 32)
SIGNS = np.float32([1, -1] * 4)


def recipe(**weights):
    return qjax.Recipe(rules=[{"weights": {"format": "int2", "narrow": False} | weights}])


def dense_with_norm(kernel):
    """A negative gain turns a channel's codes over, so the spare code is on its other side."""
    model = Net(
        lambda m, x: m.norm(x @ m.kernel[...]),
        kernel=nnx.Param(kernel),
        norm=nnx.BatchNorm(8, rngs=nnx.Rngs(0)),
    )
    model.norm.scale[...] *= SIGNS
    model.eval()
    return model


def test_weights_on_the_grid_keep_their_codes_in_every_runtime_and_in_the_file(tmp_path):
    codes = np.random.default_rng(0).integers(-2, 2, (32, 8), np.int8)
    wrapped = calibrated(dense_with_norm(codes * SIGNS), X, recipe=recipe())
    qjax.export(assert_same_bits(wrapped, tmp_path, X), tmp_path / "model.safetensors")
    loaded = qjax.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.constants["kernel:weights"], codes)


@pytest.mark.parametrize("fit_weights", [False, True])
def test_the_lowest_code_lowers_the_error_for_either_sign_of_the_gain(fit_weights):
    model = dense_with_norm((normal(32, 8) - 0.5) * SIGNS)
    errors = []
    for narrow in (False, True):
        wrapped = qjax.wrap(model, recipe(learned=True, narrow=narrow), X)
        qjax.calibrate(wrapped, [X], fit_weights=fit_weights)
        found, wanted = wrapped(X), model(X)
        errors.append([relative_error(found[:, i::2], wanted[:, i::2]) for i in (0, 1)])
    assert (np.divide(*errors) < 0.85).all(), errors
