"""Exporting a model to every format, and running each file in the runtimes that are installed."""

import pathlib

import numpy as np
from rich.console import Console
from rich.progress import track

import qjax
from qjax import runtimes


def run_everywhere(
    model: qjax.IntegerModel, images: np.ndarray, stem: pathlib.Path
) -> dict[str, tuple[pathlib.Path, np.ndarray]]:
    """By runtime: its file, which takes one image, and the real values that it gave."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix in {".safetensors", *(runtime.suffix for runtime in runtimes.installed())}:
        qjax.export(model, stem.with_suffix(suffix), batch_size=1)
    codes, console, results = np.asarray(model.quantize_inputs(images)), Console(), {}
    for runtime in runtimes.installed():
        file = stem.with_suffix(runtime.suffix)
        run = runtime.open(file)
        rows = track(codes, f"{runtime.name:20}", transient=True, disable=not console.is_terminal)
        outputs = np.concatenate([run(row[None])[0] for row in rows])
        results[runtime.name] = file, np.asarray(model.output_grids[0].dequantize(outputs))
    return results
