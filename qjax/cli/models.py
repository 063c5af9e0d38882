"""The commands that convert, run and check an integer model."""

import io
import pathlib
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import numpy as np
import typer

from qjax import files, runtimes, verification
from qjax.cli.printing import as_text, print_inexact, print_table
from qjax.integer.model import IntegerModel

ModelFile = Annotated[pathlib.Path, typer.Argument(help="A .tflite or .safetensors model.")]
InputFiles = typer.Argument(help="A .npy file for each input: codes, or real values as floats.")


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
    print_inexact(model, destination.suffix.lower())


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
        print("\n".join(f"{as_text(name)}:\n{y}" for name, y in outputs.items()))
        return
    if out.suffix.lower() != ".npz":
        raise ValueError(f"--out must name an .npz file; got {out}.")
    np.savez(contents := io.BytesIO(), **outputs)
    files.write_atomically({out: contents.getvalue()})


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
    print_table(("Runtime", "Differing outputs", "By up to", "First layer that differs"), rows)
    for result in results:
        if result.error:
            print(f"{result.runtime} did not run it: {as_text(result.error)}")
    for runtime in runtimes.ALL:
        if not runtime.is_installed():
            print(f"{runtime.name} is not installed: {runtime.how_to_install}")
    raise typer.Exit(int(not (results and all(r.agrees for r in results))))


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
