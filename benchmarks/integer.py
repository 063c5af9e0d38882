"""Integer-only training and inference, beside float and Qwix in the same run.

python -m benchmarks.integer [training] [compile] [inference] [conversion]
"""

import argparse
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import nnx

import qjax
from benchmarks.timing import median_seconds
from examples.demo import ResidualCnn
from examples.resnet18 import ResNet18
from qjax.runtimes.litert import open_litert

ON_CPU = jax.default_backend() == "cpu"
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


def compiled_step(model: nnx.Module, x: jax.Array) -> tuple[Any, Callable[[], object]]:
    """An Adam step's executable, and a function that takes one step with it."""
    graphdef, state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)))
    labels = jnp.arange(len(x)) % 10
    arrays, tree = jax.tree.flatten(state)

    def step(arrays: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        def loss(model: nnx.Module) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

        model, optimizer = nnx.merge(graphdef, tree.unflatten(arrays))
        optimizer.update(model, nnx.grad(loss)(model))
        return jax.tree.leaves(nnx.state((model, optimizer)))

    executable = jax.jit(step).lower(arrays, x).compile()
    return executable, lambda: executable(arrays, x)


def peak_bytes(executable: Any) -> int:
    use = executable.memory_analysis()
    return use.temp_size_in_bytes + use.argument_size_in_bytes + use.output_size_in_bytes


def report(title: str, results: Mapping[str, float], unit: str, per_unit: float) -> None:
    columns = [
        f"{name} {value / per_unit:.3g} {unit}"
        + (f" ({value / results['float']:.2f}x)" if name != "float" and "float" in results else "")
        for name, value in results.items()
    ]
    if ON_CPU and title in GOALS:
        met = results["qjax"] <= GOALS[title] * results["float"]
        columns.append(f"goal {GOALS[title]}x {'met' if met else 'MISSED'}")
    print(f"  {title:20}{' | '.join(columns)}", flush=True)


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


def seconds(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def main() -> None:
    parts = {
        "training": training,
        "compile": compile_time,
        "inference": inference,
        "conversion": conversion,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of: {', '.join(parts)}")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in chosen:
        print(name)
        parts[name]()


if __name__ == "__main__":
    main()
