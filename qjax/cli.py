"""The `qjax` command."""

import collections
import enum
import io
import math
import pathlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import jax
import numpy as np
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from qjax import files, runtimes, verification
from qjax.errors import UnsupportedOpError
from qjax.files import packed, streaming
from qjax.files.checkpoints import quantize_checkpoint
from qjax.files.checkpoints.choice import Choice
from qjax.integer import ops
from qjax.integer.graph import tensor_shapes
from qjax.integer.model import IntegerModel
from qjax.recipe import Recipe
from qjax.reporting.wording import printable

app = typer.Typer(
    help="Look into, convert, run and check integer models, and quantize checkpoints.",
    no_args_is_help=True,
    add_completion=False,
)
ModelFile = Annotated[pathlib.Path, typer.Argument(help="A .tflite or .safetensors model.")]
InputFiles = typer.Argument(help="A .npy file for each input: codes, or real values as floats.")


@app.command()
def inspect(file: ModelFile) -> None:
    """List a model's ops, or a .tflite file's constants if its ops cannot run."""
    if file.suffix.lower() == ".safetensors" and _inspect_packed(file):
        return
    try:
        model = files.load(file)
    except UnsupportedOpError as error:
        rows = [
            (name, c.values.dtype, list(c.values.shape), 0 if c.scale is None else c.scale.size)
            for name, c in files.read_constants(file).items()
        ]
        _print_table(("Constant", "Type", "Shape", "Scales"), rows)
        print(_printable(error))
        return
    graph, numbers = model.graph, jax.device_get(model.numbers)
    shapes = tensor_shapes(graph, numbers)
    kinds = {port.name: "input" for port in graph.inputs}
    kinds |= {node.name: ops.NAMES[type(node.op)] for node in graph.nodes}

    def row(name: str) -> tuple[Any, ...]:
        (scale, zero_point), weights = (
            numbers.grids[name],
            numbers.constants.get(name, {}).get("weights"),
        )
        count = "" if weights is None else f"{weights.size:,}"
        return name, kinds[name], list(shapes[name]), f"{scale:.4g}", zero_point, count

    _print_table(("Tensor", "Op", "Shape", "Scale", "Zero point", "Weights"), map(row, kinds))
    print(f"{model}, with {'any' if graph.any_batch else 'a fixed'} batch size.")
    for suffix in dict.fromkeys(runtime.suffix for runtime in runtimes.installed()):
        _print_inexact(model, suffix)


@app.command()
def export(
    source: ModelFile,
    destination: Annotated[pathlib.Path, typer.Argument(help=" ".join(files.WRITABLE))],
    batch_size: Annotated[int | None, typer.Option(help="By default the source's.")] = None,
    target: Annotated[str | None, typer.Option(help="An NPU that must run every op.")] = None,
) -> None:
    """Write a model in another format."""
    model = files.load(source)
    if destination.exists() and destination.samefile(source):
        raise ValueError(f"{destination} is the source itself. Choose another name.")
    files.export(model, destination, batch_size=batch_size, target=target)
    print(f"Wrote {destination}.")
    _print_inexact(model, destination.suffix.lower())


@app.command()
def run(
    file: ModelFile,
    inputs: Annotated[list[pathlib.Path], InputFiles],
    out: Annotated[pathlib.Path | None, typer.Option(help="Save the outputs as .npz.")] = None,
) -> None:
    """Run a model in JAX. Codes give codes, and real values give real values."""
    model = files.load(file)
    arrays = _read_inputs(model, inputs)
    function = model.run if _are_codes(model, arrays) else model
    results = jax.tree.leaves(function(*model.input_tree.unflatten(arrays)))
    outputs: dict[str, Any] = {
        name: np.asarray(y, np.float32 if y.dtype == "bfloat16" else None)
        for name, y in zip(model.output_names, results, strict=True)
    }
    if out is None:
        print("\n".join(f"{_printable(name)}:\n{y}" for name, y in outputs.items()))
        return
    if out.suffix.lower() != ".npz":
        raise ValueError(f"--out must name an .npz file; got {out}.")
    np.savez(contents := io.BytesIO(), **outputs)
    files.write_atomically({out: contents.getvalue()})


@app.command()
def verify(
    file: ModelFile,
    inputs: Annotated[list[pathlib.Path] | None, InputFiles] = None,
    batches: Annotated[int, typer.Option(min=1, help="Of random codes, without inputs.")] = 16,
) -> None:
    """Run a model in every installed runtime. Exits with 1 if any differs from JAX."""
    model = files.load(file)
    codes = _read_inputs(model, inputs) if inputs else verification.random_codes(model, batches)
    if not _are_codes(model, codes):
        codes = jax.tree.leaves(model.quantize_inputs(*model.input_tree.unflatten(codes)))
    original = file if file.suffix.lower() == ".tflite" else None
    results = list(verification.compare(model, codes, runtimes.installed(), original))
    rows = [
        (r.runtime, f"{r.differing:,} of {r.compared:,}", r.largest or "", r.first_layer or "")
        for r in results
        if r.compared
    ]
    _print_table(("Runtime", "Differing outputs", "By up to", "First layer that differs"), rows)
    for result in results:
        if result.error:
            print(f"{result.runtime} did not run it: {_printable(result.error)}")
    for runtime in runtimes.ALL:
        if not runtime.is_installed():
            print(f"{runtime.name} is not installed: {runtime.how_to_install}")
    raise typer.Exit(int(not results or any(r.differing or r.error for r in results)))


class Layout(enum.StrEnum):
    QJAX = "qjax"
    COMPRESSED_TENSORS = "compressed-tensors"


@app.command()
def quantize(
    source: Annotated[str, typer.Argument(help="A .safetensors file, a folder or a Hub name.")],
    destination: Annotated[pathlib.Path, typer.Argument(help="A file or folder: see --layout.")],
    recipe: Annotated[str, typer.Option(help="A preset or a YAML file.")] = "w4",
    layout: Annotated[
        Layout,
        typer.Option(
            case_sensitive=False,
            help="A .safetensors file for qjax.load, or a folder for Transformers and vLLM.",
        ),
    ] = Layout.QJAX,
) -> None:
    """Quantize the weights of a float checkpoint, one tensor at a time."""
    console = Console(stderr=True)

    def shown(choices: Sequence[Choice]) -> Iterator[Choice]:
        if console.is_terminal:
            yield from track(choices, "Quantizing", console=console, transient=True)
            return
        for done, choice in enumerate(choices, 1):  # In a log, a line for each tenth.
            yield choice
            if done * 10 // len(choices) > (done - 1) * 10 // len(choices):
                print(f"Quantizing: {done} of {len(choices)} tensors", file=sys.stderr)

    for_pytorch = layout is Layout.COMPRESSED_TENSORS
    choices = quantize_checkpoint(source, destination, Recipe.load(recipe), for_pytorch, shown)
    groups = collections.defaultdict(list)
    for choice in choices:
        groups[choice.outcome()].append(choice)
    rows = [
        (how, len(own), f"{sum(math.prod(c.shape) for c in own):,}", own[0].name)
        for how, own in groups.items()
    ]
    _print_table(("Stored", "Tensors", "Elements", "Such as"), rows)
    written = destination / "model.safetensors" if for_pytorch else destination
    print(f"Wrote {destination}: {written.stat().st_size / 1e6:,.1f} MB.")


def main() -> None:
    try:
        app()
    except (OSError, ValueError, TypeError, ModuleNotFoundError) as error:
        print(f"qjax: {_printable(error)}", file=sys.stderr)
        sys.exit(2)


def _inspect_packed(path: pathlib.Path) -> bool:
    """Lists the variables, if the file holds packed weights."""
    with files.naming(path):
        if packed.KEY not in streaming.Reader(path).metadata:
            return False
        variables = packed.PackedFile(path).variables
    rows = [
        (name, list(entry.shape), ", ".join(map(str, entry.matrices)) or "as it was")
        for name, entry in variables.items()
    ]
    _print_table(("Variable", "Shape", "Stored"), rows)
    return True


def _read_inputs(model: IntegerModel, paths: Sequence[pathlib.Path]) -> list[np.ndarray]:
    if len(paths) != len(model.graph.inputs):
        raise ValueError(f"The model takes {', '.join(model.input_names)}; got {len(paths)} files.")
    arrays = []
    for path in paths:
        try:
            # Mapping it first finds a header that claims more than the file holds.
            arrays.append(np.array(np.lib.format.open_memmap(path, "r")))
        except ValueError as error:
            raise ValueError(f"{path} is no readable .npy file: {error}") from None
    return arrays


def _are_codes(model: IntegerModel, arrays: Sequence[np.ndarray]) -> bool:
    """Otherwise they are real values. Indices, such as tokens, are both."""
    ports = zip(model.graph.inputs, arrays, strict=True)
    are_integers = {x.dtype.kind != "f" for port, x in ports if port.rows is None}
    if len(are_integers) > 1:
        raise ValueError("Give all inputs as codes, or all as real values.")
    if are_integers:
        return are_integers.pop()
    return [x.dtype.name for x in arrays] == model.input_types


def _print_inexact(model: IntegerModel, suffix: str) -> None:
    if bounds := files.inexact(model, suffix):
        print(f"In {suffix}, the bits of these ops are not guaranteed:")
        _print_table(("Op", "Can differ by"), bounds.items())


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _printable(value: object) -> str:
    return "\n".join(map(printable, str(value).split("\n")))
