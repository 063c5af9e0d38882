"""What runs once in a model's life, from cold: wrapping, converting, files and reports."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import save_file
from typer.testing import CliRunner

import qjax
from benchmarks.speed import measuring, models, table
from benchmarks.speed.feature import normal
from qjax import cli, files

# The layers and the width of an MLP.
MODELS = {
    "small": [(2, 64)],
    "odd": [(3, 1003)],
    "large": [(3, 1792), (12, 64)],
    "tenfold": [(3, 5632), (120, 64)],
}
_WIDEST_FOR_GPTQ = 2048  # Its time is cubic in the width. benchmarks/gptq.py has real models.
Time = Callable[[str, Callable[[], Any]], Any]  # Runs a named step, and returns its value.


def _integer(model: nnx.Module, x: jax.Array, folder: pathlib.Path, time: Time) -> None:
    time("The float model's first call", lambda: nnx.jit(lambda model: model(x))(model))
    wrapped = time("`wrap`, `int8`", lambda: qjax.wrap(model, "int8", x))
    time("`calibrate`", lambda: qjax.calibrate(wrapped, [x], progress=False))
    time("`report`", lambda: str(qjax.report(wrapped, x)))
    converted = time("`convert`", lambda: qjax.convert(wrapped))
    for suffix in files.WRITABLE:
        files.format_module(suffix)  # Its imports are not timed.
        path = folder / f"model{suffix}"
        time(f"`export`, `{suffix}`", functools.partial(qjax.export, converted, path))
        if suffix in files.READABLE:
            time(f"`load`, `{suffix}`", functools.partial(qjax.load, path))
        path.unlink()


def _packed(model: nnx.Module, x: jax.Array, folder: pathlib.Path, time: Time) -> None:
    path, source = folder / "packed.safetensors", folder / "float.safetensors"
    served = time("`wrap` and `convert`, `w4`", lambda: qjax.convert(qjax.wrap(model, "w4", x)))
    time("`export`, packed", lambda: qjax.export(served, path))
    time("`load`, packed", lambda: qjax.load(path, model))
    state = nnx.to_flat_state(nnx.state(model))
    save_file({".".join(map(str, key)): np.asarray(v[...]) for key, v in state}, source)
    time("`qjax quantize`", lambda: _command("quantize", source, path))
    budget = source.stat().st_size // 5
    time("`mix_precision`", lambda: qjax.mix_precision(model, "w4", [x], max_bytes=budget))
    if x.shape[1] <= _WIDEST_FOR_GPTQ:
        wrapped, batches = qjax.wrap(model, "w4-gptq", x), [normal(2 * x.shape[1], x.shape[1])]
        time("`calibrate`, `w4-gptq`", lambda: qjax.calibrate(wrapped, batches, progress=False))


def _command(*words: object) -> None:
    if (
        result := CliRunner().invoke(cli.app, [*map(str, words)], catch_exceptions=False)
    ).exit_code:
        raise RuntimeError(result.output)


def _column(depth: int, width: int, folder: pathlib.Path) -> dict[str, str]:
    model, x, cells = models.filled(models.mlp, depth, width), normal(16, width), {}

    def time(name: str, run: Callable[[], Any]) -> Any:
        result, value = measuring.once(run)
        memory = f", {result.bytes / 1e6:.0f} MB" if result.bytes else ""
        cells[name] = f"{result.seconds:.2f} s{memory}"
        return value

    _integer(model, x, folder, time)
    _packed(model, x, folder, time)
    return cells


def timed(sizes: Sequence[str], folder: pathlib.Path) -> str:
    """A table, with a column for each model."""
    columns = {
        f"{depth} layers of {width}": _column(depth, width, folder)
        for size in sizes
        for depth, width in MODELS[size]
    }
    names = dict.fromkeys(name for cells in columns.values() for name in cells)
    rows = (table.row(name, *(cells.get(name, "") for cells in columns.values())) for name in names)
    return "\n".join([table.header("Step", *columns), *rows])
