import dataclasses
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import cli, runtimes
from qjax.files.tflite.flatbuffer import Scales
from tests.formats.tflite_files import Network
from tests.models.support import Net, calibrated, normal, shaken

X = normal(6, 8)


@pytest.fixture(scope="module")
def model():
    layers = {name: nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for name in ("first", "[bold]second\x1b")}
    net = Net(lambda m, x: getattr(m, "[bold]second\x1b")(nnx.gelu(m.first(x))), **layers)
    return qjax.convert(calibrated(shaken(net), X)).with_batch_size(1)


@pytest.fixture
def command(model, tmp_path, monkeypatch, capsys):
    """Runs in a folder with net.safetensors and x.npy. Returns the status and what was printed."""
    monkeypatch.chdir(tmp_path)
    qjax.export(model, "net.safetensors")
    np.save("x.npy", X)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["qjax", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_inspect_lists_ops_and_keeps_names_as_text(command):
    status, printed = command("inspect net.safetensors")
    assert status == 0
    assert [line.split()[:2] for line in printed.splitlines()[1:5]] == [
        ["input", "input"],
        ["first", "dense"],
        ["first/table", "table"],
        ["[bold]second\\x1b", "dense"],
    ]
    assert "not guaranteed" not in printed


def test_inspect_lists_the_constants_of_a_file_that_cannot_run(command, tmp_path):
    n = Network((1, 4))
    slopes = n.constant((4,), Scales(0.1))
    n.save(tmp_path / "other.tflite", n.op("PRELU", [n.input, slopes], n.tensor((1, 4))))
    status, printed = command("inspect other.tflite")
    assert (status, printed.splitlines()[1].split()) == (0, ["c", "int8", "[4]", "1"])
    assert "PRELU" in printed


def test_export_then_run_on_reals_and_on_codes(command, model):
    assert command("export net.safetensors net.tflite --batch-size 2")[0] == 0
    assert command("run net.tflite x.npy --out y.npz")[0] == 0
    np.testing.assert_array_equal(np.load("y.npz")["output_0"], model(X))
    np.save("codes.npy", model.quantize_inputs(X))
    assert str(model.run(np.load("codes.npy"))) in command("run net.safetensors codes.npy")[1]


@pytest.mark.parametrize("arguments", ["net.safetensors x.npy", "net.tflite"])
def test_verify_passes_a_trained_model_in_every_runtime(arguments, command):
    command("export net.safetensors net.tflite")
    status, printed = command(f"verify {arguments}")
    assert status == 0, printed
    assert printed.count(" 0 of ") == len(runtimes.installed()) > 1


def test_verify_names_the_first_layer_that_differs(command, tmp_path):
    # A factor of one quarter is full of ties, which LiteRT's kernels break in different ways.
    n = Network((1, 4, 4, 1))
    n.input = x = n.tensor((1, 4, 4, 1), 1, 0)
    moved = n.op("TRANSPOSE", [x, [0, 2, 1, 3]], n.like(x, x[1]))
    weights, bias = (
        n.writer.constant("w", np.int8([[[[1]]]]), Scales(1)),
        n.writer.constant("b", [0], Scales(1)),
    )
    y = n.op(
        "CONV_2D", [moved, weights, bias], n.tensor(x[1], 4, 0), "Conv2D", strideH=1, strideW=1
    )
    n.writer._tensors[y[0]].name = "culprit"
    n.save(tmp_path / "ties.tflite", n.op("RESHAPE", [y, [-1, 16]], n.like(y, (1, 16))))
    status, printed = command("verify ties.tflite")
    rows = {line[:16].strip(): line[16:].split() for line in printed.splitlines()}
    assert status == 1
    assert rows["LiteRT reference"] == ["0", "of", "256"]
    assert rows["LiteRT XNNPACK"][1:] == ["of", "256", "1", "culprit"]
    assert "culprit" in command("inspect ties.tflite")[1].partition("not guaranteed")[2]


def test_verify_fails_if_a_runtime_does(command, monkeypatch):
    def refuse(path):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(runtimes, "ALL", (dataclasses.replace(runtimes.ALL[0], open=refuse),))
    status, printed = command("verify net.safetensors")
    assert status == 1
    assert "did not run it: out of memory" in printed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent.tflite", "No such file"),
        ("inspect x.npy", "Unknown suffix '.npy'"),
        ("export net.safetensors net.onx", "Did you mean '.onnx'"),
        ("export net.safetensors net.safetensors", "is the source itself"),
        ("run net.safetensors x.npy x.npy", "takes input_0; got 2 files"),
        ("run net.safetensors net.safetensors", "no readable .npy file"),
        ("run net.safetensors x.npy --out x.npy", "must name an .npz file"),
    ],
)
def test_mistakes_get_one_line(line, message, command):
    status, printed = command(line)
    assert (status, printed.count("\n")) == (2, 1)
    assert message in printed


def test_the_version_is_the_newest_in_the_changelog(command):
    changelog = (pathlib.Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
    newest = re.search(r"^## (\S+)", changelog, re.MULTILINE)[1]
    assert command("--version") == (0, f"qjax {newest}\n")


def test_it_runs_as_a_program():
    done = subprocess.run([sys.executable, "-m", "qjax", "--help"], capture_output=True, text=True)
    assert all(name in done.stdout for name in ("inspect", "export", "run", "verify"))
