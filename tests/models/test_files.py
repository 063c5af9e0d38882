"""What the exported files hold, and what happens to damaged ones."""

import json
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flax import nnx

import qjax
from qjax import runtimes
from tests.models.support import Net, calibrated, normal, shaken

STORED = pathlib.Path(__file__).parent / "stored"
IMAGE, EXTRA = normal(2, 8, 8, 3), normal(2, 6, seed=1)


def every_op():
    def forward(m, image, extra):
        x = nnx.max_pool(nnx.relu6(m.norm(m.conv(image))), (2, 2), (2, 2))
        x = jax.numpy.pad(x[:, 1:].transpose(0, 2, 1, 3), [(0, 0), (1, 0), (0, 0), (0, 0)])
        x = x.mean((1, 2)) * nnx.gelu(extra) + extra
        return {"logits": m.head(jax.numpy.concatenate([x, extra], -1)), "features": [x, None]}

    rngs = nnx.Rngs(0)
    layers = {"conv": nnx.Conv(3, 6, (3, 3), rngs=rngs), "norm": nnx.BatchNorm(6, rngs=rngs)}
    return shaken(Net(forward, head=nnx.Linear(12, 5, rngs=rngs), **layers))


@pytest.fixture(scope="module")
def converted():
    return qjax.convert(calibrated(every_op(), IMAGE, EXTRA))


@pytest.fixture
def saved(converted, tmp_path):
    qjax.export(converted, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_tflite_file_is_integer_throughout_and_aligned(converted, tmp_path):
    qjax.export(converted, tmp_path / "Model.TFLITE")
    data = np.fromfile(tmp_path / "Model.TFLITE", np.uint8)
    model = schema.ModelT.InitFromPackedBuf(data.data, 0)
    types = {tensor.type for tensor in model.subgraphs[0].tensors}
    assert types == {schema.TensorType.INT8, schema.TensorType.INT32}
    assert {(b.data.ctypes.data - data.ctypes.data) % 16 for b in model.buffers[1:]} == {0}


def test_a_tflite_file_has_a_signature_and_takes_any_batch_size(converted, tmp_path):
    codes = converted.quantize_inputs(normal(5, 8, 8, 3, seed=2), normal(5, 6, seed=3))
    expected = converted.run(*codes)
    qjax.export(converted, tmp_path / "two.tflite")
    run = Interpreter(str(tmp_path / "two.tflite")).get_signature_runner()
    outputs = run(input_0=np.asarray(codes[0]), input_1=np.asarray(codes[1]))
    np.testing.assert_array_equal(outputs["output_logits"], expected["logits"])
    np.testing.assert_array_equal(outputs["output_features_0"], expected["features"][0])

    qjax.export(converted, tmp_path / "five.tflite", batch_size=5)
    for runtime in runtimes.installed(".tflite"):
        outputs = runtime.open(tmp_path / "five.tflite")(*codes)
        np.testing.assert_array_equal(outputs[1], expected["logits"])


def test_safetensors_round_trip(converted, saved, tmp_path):
    loaded = qjax.load(saved)
    assert loaded.graph == converted.graph
    np.testing.assert_equal(*jax.device_get((loaded(IMAGE, EXTRA), converted(IMAGE, EXTRA))))
    for suffix in (".tflite", ".safetensors"):
        for name, model in (("loaded", loaded), ("converted", converted)):
            qjax.export(model, tmp_path / f"{name}{suffix}")
        assert len({(tmp_path / f"{n}{suffix}").read_bytes() for n in ("loaded", "converted")}) == 1


def test_the_stored_constants_suffice_for_a_kernel_of_ones_own(tmp_path):
    x = normal(500, 16)
    converted = qjax.convert(
        calibrated(shaken(Net(lambda m, x: m.fc(x), fc=nnx.Linear(16, 9, rngs=nnx.Rngs(0)))), x)
    )
    qjax.export(converted, tmp_path / "fc.safetensors")
    c = safetensors.numpy.load_file(tmp_path / "fc.safetensors")
    assert (c["fc:weights"].dtype, c["fc:bias"].dtype) == (np.int8, np.int32)
    codes = np.asarray(converted.quantize_inputs(x))
    acc = (codes.astype(np.int32) - c["input:zero_point"]) @ c["fc:weights"] + c["fc:bias"]
    for rounding in ("single", "double"):
        steps = qjax.fixed_point.requantize(acc, c["fc:multiplier"], c["fc:shift"], rounding)
        np.testing.assert_array_equal(
            (steps + c["fc:zero_point"]).clip(-128, 127), converted.run(codes)
        )


def test_a_file_of_format_version_1_still_gives_its_outputs():
    recorded = safetensors.numpy.load_file(STORED / "v1_codes.safetensors")
    outputs = qjax.load(STORED / "v1_model.safetensors").run(recorded["image"], recorded["extra"])
    np.testing.assert_array_equal(outputs["logits"], recorded["logits"])


@pytest.mark.usefixtures("quick_compiles")
def test_a_file_of_format_version_2_still_gives_its_outputs():
    """It has an embedding, 3-bit weights, int8 and int16 ops, and tables that are stored once."""
    recorded = safetensors.numpy.load_file(STORED / "v2_codes.safetensors")
    outputs = qjax.load(STORED / "v2_model.safetensors").run(recorded["ids"])
    np.testing.assert_array_equal(outputs, recorded["outputs"], strict=True)


def test_no_damage_goes_unnoticed(converted, saved):
    data, rng = saved.read_bytes(), np.random.default_rng(0)
    damaged = [data[:length] for length in (0, 7, 100, len(data) - 1)] + [data + b"\0"]
    damaged.append((2**60).to_bytes(8, "little") + data[8:])
    for position in rng.integers(len(data), size=300):
        flipped = bytearray(data)
        flipped[position] ^= 1 << rng.integers(8)
        damaged.append(flipped)
    for contents in damaged:
        saved.write_bytes(contents)
        with pytest.raises(qjax.FileFormatError, match=r"Cannot load .*model\.safetensors: it"):
            qjax.load(saved)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "holds no qjax graph"),
        ({"qjax": json.dumps({"graph": {"version": 3}})}, "format version 3.*Upgrade"),
        ({"qjax": "[" * 100_000}, "graph is damaged"),
        ({"qjax": " " * (2**24 + 101)}, "larger than"),
    ],
)
def test_foreign_and_newer_files(metadata, message, tmp_path):
    safetensors.numpy.save_file({"weights": normal(3)}, tmp_path / "other.safetensors", metadata)
    with pytest.raises(qjax.FileFormatError, match=message):
        qjax.load(tmp_path / "other.safetensors")


def test_bad_paths(converted, tmp_path):
    with pytest.raises(ValueError, match=r"Did you mean '\.tflite'"):
        qjax.export(converted, tmp_path / "model.tflit")
    with pytest.raises(FileNotFoundError, match=r"folder .*missing does not exist"):
        qjax.export(converted, tmp_path / "missing" / "model.tflite")
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors"):
        qjax.load(tmp_path / "absent.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_failed_export_leaves_the_old_file_and_nothing_else(saved):
    before = saved.read_bytes()
    script = (
        "import resource, signal, sys, qjax\n"
        "model = qjax.load(sys.argv[1])\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "qjax.export(model, sys.argv[1], batch_size=3)\n"
    )
    result = subprocess.run([sys.executable, "-c", script, saved], capture_output=True, text=True)
    assert "File too large" in result.stderr
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_tensor_of_too_many_axes_is_not_written(tmp_path):
    x = normal(2, 64)
    model = qjax.convert(calibrated(nnx.Sequential(lambda x: x.reshape(-1, 2, 2, 2, 2, 4)), x))
    with pytest.raises(qjax.UnsupportedOpError, match="6 axes"):
        qjax.export(model, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())
    results = qjax.verify(model, model.quantize_inputs(x), using=runtimes.installed(".tflite"))
    assert {result.agrees for result in results} == {False}
