"""A wrapped model's layers never run in float unnoticed."""

import numpy as np
import pytest
from flax import nnx

import qjax

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def build():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Sequential(nnx.Linear(4, 4, rngs=rngs)), nnx.Linear(4, 2, rngs=rngs))


@pytest.mark.parametrize("preset", ["int8", "w4a4", "w4"])
def test_a_quantized_layer_refuses_a_call_of_its_own(preset):
    model = build()
    wrapped = nnx.clone(qjax.wrap(model, preset, X))
    for part in wrapped.layers:
        with pytest.raises(TypeError, match="would run in float"):
            part(X)
    assert isinstance(wrapped.layers[1], nnx.Linear)
    wrapped.layers[1].bias[...] += 1
    before = model.layers[1](X)
    nnx.update(model, nnx.state(wrapped, nnx.Not(nnx.PathContains("qjax"))))
    np.testing.assert_allclose(model.layers[1](X), before + 1, atol=1e-6)


def test_a_float_layer_runs_and_a_part_can_be_wrapped_again():
    model, rule = build(), {"match": "layers/1", "weights": {"format": "int4"}}
    wrapped = qjax.wrap(model, qjax.Recipe(target="xla", rules=[rule]), X)
    np.testing.assert_array_equal(wrapped.layers[0](X), model.layers[0](X))
    again, fresh = (qjax.wrap(whole.layers[1], "w8", X) for whole in (wrapped, model))
    np.testing.assert_array_equal(again(X), fresh(X))
