"""Small models, and the check that one gives the same bits everywhere."""

import jax
import jax.numpy as jnp
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flax import nnx

import qjax
from qjax import runtimes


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
    qjax.export(converted, folder / "model.tflite")
    by_the_file = on_reals(folder / "model.tflite", jax.tree.leaves(inputs))
    for outputs in (jax.tree.leaves(converted(*inputs)), by_the_file):
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual.astype(wanted.dtype), wanted, strict=True)
    assert_runtimes_agree(converted, converted.quantize_inputs(*inputs))
    return converted


def assert_runtimes_agree(model, *codes, imported=False, but=None):
    """For an imported model, where its format does not own up to inexact nodes."""
    using = [
        runtime
        for runtime in runtimes.installed()
        if runtime.suffix != but
        and (
            not imported
            or runtime.name == "LiteRT reference"
            or not qjax.files.inexact(model, runtime.suffix)
        )
    ]
    results = qjax.verify(model, *codes, using=using)
    failed = [result for result in results if not (result.agrees and result.compared)]
    assert not failed, failed


def on_reals(path, inputs):
    """Real values in and out of LiteRT, by the file's own scales and with no help from qjax."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    assert all(np.issubdtype(t["dtype"], np.integer) for t in interpreter.get_tensor_details())
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        scale, zero_point = details["quantization"]
        limits = np.iinfo(details["dtype"])
        codes = np.rint(np.asarray(x, np.float32) / np.float32(scale or 1)) + zero_point
        interpreter.set_tensor(
            details["index"], codes.clip(limits.min, limits.max).astype(limits.dtype)
        )
    interpreter.invoke()
    return [
        (interpreter.get_tensor(details["index"]) - np.float32(details["quantization"][1]))
        * np.float32(details["quantization"][0])
        for details in interpreter.get_output_details()
    ]


def assert_ships(model, folder, *inputs, tolerance=0.05, **options):
    """The model quantizes to something close to itself, with the same bits everywhere."""
    model.eval()
    wrapped = calibrated(model, *inputs, **options)
    expected = jax.jit(lambda model, *inputs: model(*inputs))(model, *inputs)
    errors = jax.tree.map(relative_error, wrapped(*inputs), expected)
    assert all(error < tolerance for error in jax.tree.leaves(errors)), errors
    return assert_same_bits(wrapped, folder, *inputs)


def op_names(converted):
    return [type(node.op).__name__ for node in converted.graph.nodes]
