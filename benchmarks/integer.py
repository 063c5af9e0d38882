"""Integer-only training and inference, beside float and Qwix in the same run.

python -m benchmarks.integer [training] [compile] [inference] [conversion]
"""

import pathlib
import statistics
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx

import qjax
from benchmarks.steps import (
    ON_CPU,
    compiled_step,
    peak_bytes,
    print_row,
    run_parts,
    seconds,
    verdict,
)
from benchmarks.timing import median_seconds
from examples.demo import ResidualCnn
from examples.resnet18 import ResNet18
from qjax.runtimes.litert import open_litert

# Each is the most that qjax may take, as a multiple of float, on the CPU.
GOALS = {"heavy CNN step": 1.0, "heavy CNN memory": 1.25, "24-layer MLP": 4.0, "ResNet-18, 32": 0.5}
QWIX_RULES = [qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")]


def heavy_cnn(rngs: nnx.Rngs) -> nnx.Module:
    layers: list[Any] = []
    for inputs, outputs, stride in (
        (3, 64, 1),
        (64, 128, 2),
        (128, 128, 1),
        (128, 256, 2),
        (256, 256, 1),
    ):
        conv = nnx.Conv(inputs, outputs, (3, 3), stride, use_bias=False, rngs=rngs)
        layers += [conv, nnx.BatchNorm(outputs, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2)), nnx.Linear(256, 10, rngs=rngs))


def mlp(rngs: nnx.Rngs, depth: int = 24) -> nnx.Module:
    layers = [(nnx.Linear(256, 256, rngs=rngs), nnx.relu) for _ in range(depth)]
    return nnx.Sequential(*sum(layers, ())[:-1])


def images(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def trainable(model: nnx.Module, x: jax.Array) -> dict[str, nnx.Module]:
    wrapped = qjax.wrap(model, "int8", x)
    qjax.calibrate(wrapped, [x], progress=False)
    peer = qwix.quantize_model(nnx.clone(model), qwix.OdmlQatProvider(QWIX_RULES), x)
    peer.train()
    return {"float": model, "qjax": wrapped, "Qwix": peer}


def report(title: str, results: Mapping[str, float], unit: str, per_unit: float) -> None:
    notes = []
    if ON_CPU and title in GOALS:
        notes.append(
            verdict(f"{GOALS[title]}x", results["qjax"] <= GOALS[title] * results["float"])
        )
    print_row(title, results, unit, per_unit, *notes)


def training() -> None:
    scale = 1 if ON_CPU else 8
    for name, model, x in (
        ("heavy CNN", heavy_cnn(nnx.Rngs(0)), images(32 * scale, 32, 32, 3)),
        ("demo CNN", ResidualCnn(28, nnx.Rngs(0)), images(64 * scale, 28, 28, 1)),
        (
            "ResNet-18",
            ResNet18(nnx.Rngs(0)),
            images(*((8, 112, 112, 3) if ON_CPU else (64, 224, 224, 3))),
        ),
        ("MLP", mlp(nnx.Rngs(0)), images(256 * scale, 256)),
    ):
        steps = {key: compiled_step(each, x) for key, each in trainable(model, x).items()}
        report(f"{name} step", median_seconds({k: s[1] for k, s in steps.items()}), "ms", 1e-3)
        report(f"{name} memory", {k: peak_bytes(s[0]) for k, s in steps.items()}, "MB", 1e6)


def compile_time() -> None:
    x = images(64, 256)
    models = trainable(mlp(nnx.Rngs(0)), x)
    samples: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(3):
        for name, model in models.items():
            jax.clear_caches()
            samples[name].append(seconds(lambda: compiled_step(model, x))[0])  # noqa: B023
    report("24-layer MLP", {name: statistics.median(s) for name, s in samples.items()}, "s", 1)


def inference() -> None:
    model = ResNet18(nnx.Rngs(0))
    model.eval()
    wrapped = qjax.wrap(model, "int8", images(1, 224, 224, 3))
    qjax.calibrate(wrapped, [images(4, 224, 224, 3)], progress=False)
    converted = qjax.convert(wrapped)

    def forward(model: nnx.Module, x: jax.Array) -> Callable[[], object]:
        arrays, tree = jax.tree.flatten(model)
        compiled = jax.jit(lambda arrays, x: tree.unflatten(arrays)(x))
        return lambda: compiled(arrays, x)

    def compare(batch: int, folder: pathlib.Path) -> None:
        x = images(batch, 224, 224, 3)
        candidates = {"float": forward(model, x), "qjax": lambda: converted(x)}
        if ON_CPU:  # Qwix's int8 convolutions do not compile on a GPU.
            qjax.export(converted, folder / f"{batch}.tflite", batch_size=batch)
            runner = open_litert(folder / f"{batch}.tflite", "AUTO", threads=2)
            peer = qwix.quantize_model(nnx.clone(model), qwix.PtqProvider(QWIX_RULES), x[:1])
            codes = np.asarray(converted.quantize_inputs(x))
            candidates |= {"Qwix": forward(peer, x), "LiteRT": lambda: runner(codes)}
        report(f"ResNet-18, {batch}", median_seconds(candidates, rounds=5), "ms", 1e-3)

    with tempfile.TemporaryDirectory() as folder:
        for batch in (1, 32) if ON_CPU else (1, 256):
            compare(batch, pathlib.Path(folder))


def conversion() -> None:
    model, x, times = ResNet18(nnx.Rngs(0)), images(1, 224, 224, 3), {}
    jax.clear_caches()
    times["wrap"], wrapped = seconds(lambda: qjax.wrap(model, "int8", x))
    times["calibrate"], _ = seconds(lambda: qjax.calibrate(wrapped, [x], progress=False))
    times["convert"], converted = seconds(lambda: qjax.convert(wrapped))
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (".tflite", ".safetensors"):
            path = pathlib.Path(folder, "net").with_suffix(suffix)
            times[suffix], _ = seconds(lambda: qjax.export(converted, path))  # noqa: B023
        times["load"], _ = seconds(lambda: qjax.load(path))
    report("ResNet-18, cold", times, "s", 1)


def main() -> None:
    parts = {
        "training": training,
        "compile": compile_time,
        "inference": inference,
        "conversion": conversion,
    }
    run_parts(__doc__, parts)


if __name__ == "__main__":
    main()
