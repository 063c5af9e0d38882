"""The exported C against tflite-micro's reference kernels: time for one input, and RAM.

python -m benchmarks.c_speed [FILE ...]

Without files it measures the demo's CNN, ResNet-18 and the vision transformer. A .tflite file goes
to tflite-micro as is.
"""

import argparse
import os
import pathlib
import re
import tempfile

import numpy as np
from flax import nnx
from tflite_micro.python.tflite_micro.runtime import Interpreter

import qjax
from benchmarks.timing import median_seconds
from examples.demo import ResidualCnn
from examples.resnet18 import ResNet18
from examples.vision_transformer import VisionTransformer
from qjax.integer.model import IntegerModel
from qjax.runtimes.c import open_c, read_header
from qjax.verification import random_codes, run_in_jax

LEVELS = ("-O2", "-Os")


def converted(model: nnx.Module, *shape: int, recipe: str = "int8") -> IntegerModel:
    """With its initial weights: neither time nor memory depends on their values."""
    x = np.random.default_rng(0).normal(size=(1, *shape)).astype(np.float32)
    model.eval()
    wrapped = qjax.wrap(model, recipe, x)
    qjax.calibrate(wrapped, [x])
    return qjax.convert(wrapped)


def arena_use(micro: Interpreter) -> dict[str, int]:
    """Its allocation report, which C++ prints: the `total`, and the `head` that tensors take."""
    with tempfile.TemporaryFile("w+") as report:
        stderr = os.dup(2)
        os.dup2(report.fileno(), 2)
        try:
            micro.print_allocations()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        report.seek(0)
        return {k: int(v) for k, v in re.findall(r"Arena allocation (\w+) (\d+)", report.read())}


def measure(
    name: str, model: IntegerModel, file: pathlib.Path | None, folder: pathlib.Path
) -> bool:
    """Prints one row, and returns whether the C is as fast and as small."""
    if file is None or file.suffix != ".tflite":
        qjax.export(model, file := folder / "model.tflite")
    qjax.export(model, source := folder / "model.c")
    micro = Interpreter.from_file(str(file), arena_size=2**26)
    codes = random_codes(model, 1)

    def run_micro() -> np.ndarray:
        for position, x in enumerate(codes):
            micro.set_input(x, position)
        micro.invoke()
        return micro.get_output(0)

    runs = {level: open_c(source, [level]) for level in LEVELS}
    expected = run_in_jax(model, codes)[0]
    if not all(np.array_equal(run(*codes)[0], expected) for run in runs.values()):
        raise SystemExit(f"The C for {name} differs from JAX.")
    candidates = {level: lambda run=run: run(*codes) for level, run in runs.items()}
    seconds = median_seconds({"micro": run_micro, **candidates}, rounds=5, min_sample=0.05)
    theirs, ours = arena_use(micro), read_header(source.with_suffix(".h")).arena_bytes
    times = (f"{seconds[k] * 1e3:.3g} ms, {seconds['micro'] / seconds[k]:.1f}x" for k in LEVELS)
    print(f"| {name} | {seconds['micro'] * 1e3:.4g} ms | {' | '.join(times)}", end=" ")
    print(f"| {theirs['total']:,} ({theirs['head']:,}) | {ours:,} |", flush=True)
    return seconds[LEVELS[0]] <= seconds["micro"] and ours <= theirs["total"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=pathlib.Path, help="that qjax.load reads")
    models = [(file.stem, qjax.load(file), file) for file in parser.parse_args().files] or [
        ("demo CNN", converted(ResidualCnn(28, nnx.Rngs(0)), 28, 28, 1), None),
        ("ResNet-18", converted(ResNet18(nnx.Rngs(0)), 224, 224, 3), None),
        *(
            (f"vision transformer, `{recipe}`", converted(vit, 28, 28, 1, recipe=recipe), None)
            for vit in [VisionTransformer(28, 64, 4, nnx.Rngs(0))]
            for recipe in ("int8", "int16x8")
        ),
    ]
    print("| model | tflite-micro | C, -O2 | C, -Os | its arena (tensors alone) | C's arena |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        met = [measure(*model, pathlib.Path(folder)) for model in models]
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
