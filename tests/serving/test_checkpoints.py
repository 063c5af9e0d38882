"""`qjax quantize`, and its compressed-tensors layout against that library."""

import json
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import load_file, save_file

import qjax
from qjax import cli
from tests.models.support import normal, relative_error
from tests.serving.support import assert_close, seeded

HERE = pathlib.Path(__file__).parent
TORCH_PYTHON = os.environ.get("QJAX_TORCH_PYTHON")
# Made by `with_torch.py fixture`, with compressed-tensors 0.21.0.
FIXTURE = HERE / "compressed_tensors.safetensors"
PRESETS = ["w4", "w8", "int8-dynamic", "mxfp4"]
FOR_PYTORCH = "--layout compressed-tensors"
WEIGHT = normal(10, 256)


@pytest.fixture
def quantize(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder. Returns the status and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["qjax", "quantize", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def checkpoint(*shards, **config):
    """A folder named float, as a Windows editor would leave its JSON."""
    os.mkdir("float")
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    index = {}
    for name, shard in zip(names, shards, strict=True):
        save_file(shard, f"float/{name}")
        index |= dict.fromkeys(shard, name)
    documents = {"model.safetensors.index": {"weight_map": index}, "tokenizer": {}}
    for name, document in (documents | {"config": {"model_type": "llama"} | config}).items():
        pathlib.Path(f"float/{name}.json").write_text(json.dumps(document) + "\r\n", "utf-8-sig")


def test_a_flax_checkpoint_gives_what_convert_gives(quantize):
    model, x = seeded(lambda: nnx.Linear(256, 512, rngs=nnx.Rngs(0))), normal(1, 256)
    checkpoint({"kernel": np.asarray(model.kernel[...])}, {"bias": np.asarray(model.bias[...])})
    status, printed = quantize("float w4.safetensors")
    assert (status, "2 of 2 tensors" in printed, "int4 in blocks of 128" in printed) == (0, 1, 1)
    loaded, converted = qjax.load("w4.safetensors", model), qjax.convert(qjax.wrap(model, "w4", x))
    jax.tree.map(
        np.testing.assert_array_equal, *(m.kernel.get_value() for m in (loaded, converted))
    )
    np.testing.assert_array_equal(loaded(x), converted(x))


def test_pytorch_names_are_told_apart(quantize, capsys):
    tensors = {"wte.weight": WEIGHT, "head.weight": WEIGHT, "h.0.c_fc.weight": WEIGHT.T.copy()}
    checkpoint(tensors | {"experts": normal(2, 3, 4)}, model_type="gpt2")
    status, printed = quantize("float w4.safetensors")
    assert (status, "only the model can tell" in printed) == (0, True)
    loaded = qjax.load("w4.safetensors", lambda params, x: x @ params["head.weight"].T)
    rounded = qjax.fake_quant(WEIGHT, qjax.Spec("int4", 1, 128, symmetric=False))
    np.testing.assert_array_equal(loaded.params["h.0.c_fc.weight"].dequantize(), rounded.T)
    np.testing.assert_array_equal(loaded.params["wte.weight"], WEIGHT)
    assert_close(loaded(WEIGHT), WEIGHT @ rounded.T)
    cli.inspect(pathlib.Path("w4.safetensors"))
    assert "int4 in blocks of 128" in capsys.readouterr().out


@pytest.mark.parametrize("preset", PRESETS)
def test_the_bytes_are_those_that_compressed_tensors_writes(quantize, preset):
    made = load_file(FIXTURE)
    checkpoint({"layer.weight": made["weight"]})
    assert quantize(f"float out --recipe {preset} {FOR_PYTORCH}")[0] == 0
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    wanted = {k.partition("/")[2]: x for k, x in made.items() if k.startswith(f"{preset}/")}
    found = load_file("out/model.safetensors")
    assert found.keys() == wanted.keys()
    for name, x in wanted.items():
        np.testing.assert_allclose(found[name], x, 1e-6 * (x.dtype.kind == "f"), strict=True)

    with safetensors.safe_open(FIXTURE, "numpy") as file:
        scheme = json.loads(file.metadata()["schemes"])[preset]
    config = json.loads(pathlib.Path("out/config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    assert group["format"] == scheme["format"]
    for side in ("weights", "input_activations"):
        assert bool(group.get(side)) == bool(scheme[side])
        assert group.get(side, {}).items() <= (scheme[side] or {}).items()


@pytest.mark.parametrize(
    ("tensors", "line", "message"),
    [
        ({}, "float out --layout qjax", "is a .safetensors file"),
        ({}, "missing.safetensors out.safetensors", "no file or folder"),
        ({}, "float/model-00001-of-00002.safetensors out.safetensors", "one of 2 shards"),
        ({}, "float float/model-00001-of-00002.safetensors", "the source itself"),
        ({}, f"float float {FOR_PYTORCH}", "no empty folder"),
        ({}, "float out.safetensors --recipe int8", "needs calibration"),
        ({}, f"float out --recipe nf4 {FOR_PYTORCH}", "cannot hold 'b' as Spec('nf4'"),
        ({"a.kernel": WEIGHT}, f"float out {FOR_PYTORCH}", "the other way round"),
        ({"a.weight": normal(4, 100)}, f"float out {FOR_PYTORCH}", "no short blocks"),
        ({"a.weight": WEIGHT * np.inf}, f"float out {FOR_PYTORCH}", "NaN or infinity"),
        ({"b.weight": WEIGHT}, "float out.safetensors", "is also in"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(quantize, tensors, line, message):
    checkpoint({"b.weight": WEIGHT}, tensors | {"c.weight": WEIGHT})
    if "b.weight" in tensors:
        os.remove("float/model.safetensors.index.json")
    status, printed = quantize(line)
    assert (status, message in printed, os.listdir()) == (2, True, ["float"]), printed


@pytest.mark.skipif(not TORCH_PYTHON, reason="QJAX_TORCH_PYTHON is not set")
def test_transformers_loads_the_compressed_tensors_layout(quantize):
    def with_torch(*arguments):
        subprocess.run([TORCH_PYTHON, HERE / "with_torch.py", *arguments], check=True)

    e4m3, int4 = {"format": "e4m3"}, {"format": "int4", "block_size": 32}
    recipes = {
        "fp8": [{"weights": e4m3, "activations": e4m3}],
        "mixed": [{"match": "*/0/mlp", "weights": {}}, {"match": "*/q_proj"}, {"weights": int4}],
    }
    for name, rules in recipes.items():
        pathlib.Path(f"{name}.yaml").write_text(json.dumps({"target": "xla", "rules": rules}))
    sources = {preset: preset for preset in PRESETS} | {name: f"{name}.yaml" for name in recipes}
    with_torch("make", "float")
    for name, source in sources.items():
        assert quantize(f"float {name} --recipe {source} {FOR_PYTORCH}")[0] == 0
    with_torch("load", *sources)
    in_float = load_file("float.safetensors")
    for name, source in sources.items():
        found, format = load_file(f"{name}.safetensors"), qjax.Recipe.load(source).rules[-1].weights
        spec = format.spec(int(format.by == "block"), format.block_size)
        # That library's own scale for an activation of 1 is 1 / 127.5, which gives the code 127.
        tolerance = 0.005 if name == "int8-dynamic" else 2e-5
        assert_close(found["weight"], qjax.fake_quant(in_float["weight"], spec), tolerance)
        assert 1e-4 < relative_error(found["logits"], in_float["logits"]) < 0.25


def test_scanned_attention_kernels_are_not_taken_for_convolutions(quantize):
    shapes = {"conv.kernel": (3, 3, 4, 8), "qkv.kernel": (2, 8, 2, 4), "out.kernel": (2, 2, 4, 8)}
    checkpoint({name: normal(*shape) for name, shape in shapes.items()})
    assert quantize("float w8.safetensors --recipe w8")[0] == 0
    assert {*load_file("w8.safetensors")} & {*shapes} == {"qkv.kernel", "out.kernel"}


def test_a_float_layers_pattern_does_not_catch_a_packed_one_that_ends_alike(quantize):
    checkpoint({"dense.weight": WEIGHT, "layers.0.dense.weight": WEIGHT})
    pathlib.Path("r.yaml").write_text("{target: xla, rules: [{match: layers, weights: {}}]}")
    assert quantize(f"float out --recipe r.yaml {FOR_PYTORCH}")[0] == 0
    config = json.loads(pathlib.Path("out/config.json").read_text())["quantization_config"]
    assert config["ignore"] == ["dense", "lm_head"]


def test_other_weights_are_not_overwritten(quantize):
    checkpoint({"a.weight": WEIGHT})
    save_file({"precious": WEIGHT}, "other.safetensors")
    assert "holds other weights" in quantize("float other.safetensors")[1]
    assert [quantize("float own.safetensors")[0] for _ in range(2)] == [0, 0]
    assert [*load_file("other.safetensors")] == ["precious"]
