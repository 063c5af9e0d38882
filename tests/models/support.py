"""Small models, and the check that one gives the same bits everywhere."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import qjax
from examples.runtimes import RUNTIMES, Runner


class Net(nnx.Module):
    """`Net(lambda m, x: m.a(x), a=layer)`: a model from a function and its layers."""

    def __init__(self, forward, **layers):
        self.forward = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, *args, **kwargs):
        return self.forward(self, *args, **kwargs)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def shaken(model, seed=0):
    """Gives the model biases and batch norms that are not the initial zeros and ones."""
    rng = np.random.default_rng(seed)
    for path, variable in nnx.to_flat_state(nnx.state(model, (nnx.Any(nnx.Param, nnx.BatchStat)))):
        if path[-1] in ("bias", "mean"):
            variable[...] = jnp.asarray(rng.normal(0, 0.3, variable.shape), variable.dtype)
        elif path[-1] in ("scale", "var"):
            variable[...] = jnp.asarray(rng.uniform(0.5, 1.5, variable.shape), variable.dtype)
    return model


def calibrated(model, *inputs, recipe="int8", **options):
    wrapped = qjax.wrap(model, recipe, *inputs, **options)
    qjax.calibrate(wrapped, [inputs])
    wrapped.eval()
    return wrapped


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_bits(wrapped, folder, *inputs):
    """In the wrapped model, the converted one and every runtime. Returns the converted model."""
    expected = jax.tree.leaves(wrapped(*inputs))
    converted = qjax.convert(wrapped)
    path = folder / "model.tflite"
    qjax.export(converted, path)
    results = {"converted": jax.tree.leaves(converted(*inputs))}
    for runtime in RUNTIMES:
        results[runtime] = Runner(path, runtime).on_reals(jax.tree.leaves(inputs))
    for name, outputs in results.items():
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual.astype(wanted.dtype), wanted, name, strict=True)
    return converted


def assert_ships(model, folder, *inputs, tolerance=0.05, **options):
    """The model quantizes to something close to itself, with the same bits everywhere."""
    model.eval()
    wrapped = calibrated(model, *inputs, **options)
    expected = jax.jit(lambda model, *inputs: model(*inputs))(model, *inputs)
    for pair in zip(jax.tree.leaves(wrapped(*inputs)), jax.tree.leaves(expected), strict=True):
        assert relative_error(*pair) < tolerance
    return assert_same_bits(wrapped, folder, *inputs)


def op_names(converted):
    return [type(node.op).__name__ for node in converted.graph.nodes]
