"""What cannot be quantized, or is called wrongly, gets an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from tests.models.support import Net, calibrated, normal

X = normal(4, 6)


def dense():
    return nnx.Linear(6, 6, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: jnp.sort(m.a(x)), "`sort` has no integer form"),
        (lambda m, x: jnp.cumsum(m.a(x), 1), "`cumsum`"),
        (lambda m, x: nnx.softmax(m.a(x) + x), "added to the logits.*as booleans"),
        (lambda m, x: jnp.where(x > 0, m.a(x), -1e9), "no softmax follows"),
        (lambda m, x: m.norm(x), "`rsqrt` in LayerNorm.*own statistics"),
        (lambda m, x: m.a.kernel[...][x.astype(int)], "indices come from `convert_element_type`"),
        (lambda m, x: jnp.maximum(m.a(x), m.a.kernel[:1]), "`max`.*two float activations"),
        (lambda m, x: m.a(x).argmax(1), "`argmax`.*return the scores"),
        (lambda m, x: m.a(x) > 0, "its result is bool"),
        (lambda m, x: x + jax.random.normal(jax.random.key(0), x.shape), "random in eval mode"),
        (lambda m, x: jax.lax.fori_loop(0, 10**6, lambda i, h: m.a(h), x), "1,000,000 steps"),
    ],
)
def test_an_op_with_no_integer_form_is_named_with_its_line(forward, message):
    model = Net(forward, a=dense(), norm=nnx.LayerNorm(6, reduction_axes=0, rngs=nnx.Rngs(0)))
    with pytest.raises(qjax.UnsupportedOpError, match=message) as raised:
        qjax.wrap(model, "int8", X)
    assert f"test_errors.py:{forward.__code__.co_firstlineno}: (lambda m, x" in str(raised.value)


def test_other_methods_do_not_run_in_float_unnoticed():
    class Encoder(nnx.Module):
        def __init__(self):
            self.layer = dense()

        def encode(self, x):
            return self.layer(x)

        def __call__(self, x):
            return nnx.relu(self.encode(x))

    wrapped = calibrated(Encoder(), X)
    assert isinstance(wrapped, Encoder)
    assert wrapped(X).min() == 0
    with pytest.raises(TypeError, match=r"encode\(\) would run in float"):
        wrapped.encode(X)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: qjax.wrap(lambda x: x, "int8", X), "takes an nnx.Module"),
        (lambda m: qjax.wrap(dense(), "int8"), "inputs must be arrays"),
        (lambda m: qjax.wrap(dense(), "int8", X.tolist()), "inputs must be arrays"),
        (lambda m: qjax.wrap(dense(), "int8", X, mask=X), "'mask' holds an array"),
        (lambda m: qjax.wrap(m, "int8", X), "wrapped already"),
        (lambda m: qjax.wrap(Net(lambda m, x: 1.0), "int8", X), "depend on its inputs"),
        (lambda m: qjax.calibrate(dense(), [X]), "that qjax.wrap returned"),
        (lambda m: qjax.calibrate(m, X), r"pass \[x\]"),
        (lambda m: qjax.calibrate(m, []), "no batches"),
        (
            lambda m: qjax.calibrate(m, [(X, np.arange(4))]),
            r"wrapped with inputs \('float32\[4, 6\]',\)",
        ),
        (lambda m: qjax.calibrate(m, [X * np.nan]), "no finite value in 'input'"),
        (lambda m: qjax.convert(dense()), "that qjax.wrap returned"),
        (lambda m: qjax.verify(m, X), "converted under an integer recipe"),
        (lambda m: qjax.convert(m).run(X), "takes int8 codes"),
        (lambda m: qjax.convert(m)(X, X), "arranged as"),
        (lambda m: qjax.convert(m)(X[:, :5]), "only the batch size may differ"),
    ],
)
def test_misuse(misuse, message):
    wrapped = calibrated(dense(), X)
    before = wrapped(X)
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(wrapped)
    np.testing.assert_array_equal(wrapped(X), before)


def test_weights_that_diverged_are_not_converted():
    wrapped = calibrated(nnx.Sequential(dense()), X)
    wrapped.layers[0].kernel[0, 0] = np.nan
    with pytest.raises(ValueError, match="'layers/0' hold NaN"):
        qjax.convert(wrapped)


@pytest.mark.parametrize(
    "forward",
    [lambda x: x.reshape(4, 2, 3), lambda x: x - x.mean(0), lambda x: x + normal(len(x), 1)],
)
def test_a_model_tied_to_its_batch_size_refuses_another(forward, tmp_path):
    wrapped = calibrated(nnx.Sequential(dense(), forward), X)
    converted = qjax.convert(wrapped)
    np.testing.assert_array_equal(converted(X), wrapped(X))
    with pytest.raises(ValueError, match="which is fixed"):
        converted(X[:2])
    with pytest.raises(ValueError, match="batch size of 2, wrap the float model"):
        qjax.export(converted, tmp_path / "model.tflite", batch_size=2)
