"""The command that lists what a file holds."""

import pathlib
from typing import Annotated

import jax
import typer

from qjax import files, runtimes
from qjax.cli.printing import as_text, print_inexact, print_table
from qjax.errors import UnsupportedOpError
from qjax.files import packed
from qjax.integer import ops
from qjax.integer.graph import tensor_shapes
from qjax.integer.model import IntegerModel


def inspect(
    file: Annotated[pathlib.Path, typer.Argument(help="A .tflite or .safetensors file.")],
) -> None:
    """List a model's ops, its packed weights, or a .tflite file's constants if it cannot run."""
    with files.naming(file):
        if file.suffix.lower() == ".safetensors" and packed.holds_packed_weights(file):
            return _print_variables(packed.PackedFile(file))
    try:
        model = files.load(file)
    except UnsupportedOpError as error:
        _print_constants(file)
        return print(as_text(error))
    _print_ops(model)
    print(f"{model}, with {'any' if model.graph.any_batch else 'a fixed'} batch size.")
    for suffix in dict.fromkeys(runtime.suffix for runtime in runtimes.installed()):
        print_inexact(model, suffix)


def _print_variables(file: packed.PackedFile) -> None:
    rows = [
        (name, list(entry.shape), ", ".join(map(str, entry.matrices)) or "as it was")
        for name, entry in file.variables.items()
    ]
    print_table(("Variable", "Shape", "Stored"), rows)


def _print_constants(file: pathlib.Path) -> None:
    rows = [
        (name, c.values.dtype, list(c.values.shape), 0 if c.scale is None else c.scale.size)
        for name, c in files.read_constants(file).items()
    ]
    print_table(("Constant", "Type", "Shape", "Scales"), rows)


def _print_ops(model: IntegerModel) -> None:
    graph, numbers, rows = model.graph, jax.device_get(model.numbers), []
    shapes = tensor_shapes(graph, numbers)
    kinds = {port.name: "input" for port in graph.inputs}
    kinds |= {node.name: ops.NAMES[type(node.op)] for node in graph.nodes}
    for name, kind in kinds.items():
        scale, zero_point = numbers.grids[name]
        weights = numbers.constants.get(name, {}).get("weights")
        count = "" if weights is None else f"{weights.size:,}"
        rows.append((name, kind, list(shapes[name]), f"{scale:.4g}", zero_point, count))
    print_table(("Tensor", "Op", "Shape", "Scale", "Zero point", "Weights"), rows)
