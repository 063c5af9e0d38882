"""What every preset asks of a GPU or a TPU. The tests marked `gpu` also run it on one."""

import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax.wrapping.calls import QuantizerState
from tests.training.support import error, matmul_types, normal

E4, E5 = "f8E4M3FN", "f8E5M2"
ON_CODES, IN_FLOAT = [("i8", "i8")], [("f32", "f32")]
# Forward, then for the input's gradient and the weights'. QAT has float gradients.
IN_TRAINING = {
    **dict.fromkeys(["fp8", "fp8-delayed"], ((E4, E4), (E5, E4), (E4, E5))),
    "int8-training": ON_CODES * 3,
    "int8-dynamic": ON_CODES + IN_FLOAT * 2,
    # A further float matmul finds the ranges of a model that has none yet.
    **dict.fromkeys(["int8", "w4a8", "w4a4"], ON_CODES + IN_FLOAT * 3),
    "w4a4-gptq": ON_CODES + IN_FLOAT * 4,  # Two pass on the weights' rounding errors.
    "int16x8": ON_CODES * 2 + IN_FLOAT * 3,  # One for each byte of an input.
    **dict.fromkeys(["w8", "w4", "w4-gptq", "nf4", "mxfp4"], IN_FLOAT * 3),
}
PRESETS = sorted(path.stem for path in (pathlib.Path(__file__).parents[2] / "configs").iterdir())
gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def training_step(preset, x):
    quantized = qjax.transform(lambda w, x: x @ w, preset, x)
    state = None
    if qjax.Recipe.load(preset).fits_weights:
        ranges = jnp.broadcast_to(jnp.array([-1.0, 1.0]), (x.shape[1] // 128, 32, 2))
        state = QuantizerState({"params:weights": ranges}, jnp.int32(0))
    elif quantized.recipe.has_gptq:
        state = quantized.calibrate(normal(x.shape[1], 32), [x])

    def loss(w, x):
        params = quantized.with_steps(w) if quantized.recipe.target == "integer" else w
        return jnp.square(quantized.train(params, x, state=state)[0].astype(jnp.float32)).sum()

    return jax.grad(loss, (0, 1))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_lowers_to_the_matmuls_that_it_promises(preset, platform):
    x, w = normal(16, 1024), normal(1024, 32)
    assert matmul_types(training_step(preset, x), w, x, platform=platform) == sorted(
        IN_TRAINING[preset]
    )


def test_the_codes_reach_a_gpus_matmul_with_the_summed_axis_last():
    x, w = normal(3, 5, 20), normal(20, 7)
    exported = jax.export.export(jax.jit(training_step("int8-training", x)), platforms=["cuda"])
    pattern = r"contracting_dims = \[(.*?)\] x \[(.*?)\].*tensor<(\S+)xi8>, tensor<(\S+)xi8>"
    found = re.findall(pattern, exported(w, x).mlir_module())
    assert len(found) == 3
    for *summed, lhs, rhs in found:
        for axes, shape in zip(summed, (lhs, rhs), strict=True):
            sizes = [*map(int, shape.split("x"))]
            first = int(axes.split(",")[0])
            assert [*map(int, axes.split(","))] == [*range(first, len(sizes))]
            assert np.prod(sizes[first:]) % 16 == 0


@gpu
@pytest.mark.parametrize(
    ("format", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)]
)
def test_fp8_fake_quant_really_rounds_under_jit(format, dtype):
    x = normal(256, 256)
    rounded = jax.jit(lambda x: qjax.fake_quant(x, qjax.Spec(format), scale=1.0))(x)
    np.testing.assert_array_equal(rounded, np.asarray(x).astype(dtype).astype(np.float32))


@gpu
@pytest.mark.parametrize(("preset", "code"), [("fp8", "f8e"), ("int8-training", "s8")])
def test_the_compiled_program_holds_8_bit_gemms(preset, code):
    if preset == "fp8" and float(jax.devices()[0].compute_capability) < 8.9:
        pytest.skip("this GPU has no FP8")
    x, w = (normal(512, 512, seed=seed).astype(jnp.bfloat16) for seed in range(2))
    text = jax.jit(training_step(preset, x)).lower(w, x).compile().as_text()
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    gemms = re.findall(r" dot\((.*?)\)| custom-call\((.*?)\).*__cublas", text)
    operands = [re.findall(r"%[\w.-]+", fused or called)[:2] for fused, called in gemms]
    assert len(operands) == 3
    assert all(types[name].startswith(code) for pair in operands for name in pair)


@gpu
@pytest.mark.parametrize("preset", ["fp8", "fp8-delayed", "int8-training"])
def test_training_has_the_numerics_of_the_cpus_emulation(preset):
    x, w = normal(3, 37, 131), normal(131, 45)
    step = jax.jit(training_step(preset, x))
    on_cpu = step(*jax.device_put((w, x), jax.devices("cpu")[0]))
    assert max(map(error, step(w, x), on_cpu)) < 0.02


@gpu
def test_a_converted_integer_model_gives_the_cpus_bits():
    rngs, x = nnx.Rngs(0), normal(8, 12, 12, 3)
    conv = functools.partial(nnx.Conv, kernel_size=(3, 3), rngs=rngs)
    model = nnx.Sequential(conv(3, 8), nnx.gelu, conv(8, 6), nnx.relu, nnx.Linear(6, 5, rngs=rngs))
    qmodel = qjax.wrap(model, "int8", x)
    qjax.calibrate(qmodel, [x])
    imodel, run = qjax.convert(qmodel), jax.jit(lambda model, x: model(x))
    on_cpu = run(*jax.device_put((imodel, x), jax.devices("cpu")[0]))
    np.testing.assert_array_equal(run(imodel, x), on_cpu)


@gpu
def test_gptq_in_an_integer_model_chooses_the_cpus_codes():
    x, w = normal(64, 1) + normal(64, 131) / 4, normal(131, 45)
    quantized = qjax.transform(lambda w, x: x @ w, "w4a4-gptq", x)
    arguments = quantized.with_steps(w), x, quantized.calibrate(w, [x])
    run = jax.jit(lambda params, x, state: quantized(params, x, state=state))
    on_cpu = run(*jax.device_put(arguments, jax.devices("cpu")[0]))
    np.testing.assert_array_equal(run(*arguments), on_cpu)
