"""Checking that every installed runtime gives the codes that JAX gives."""

import dataclasses
import pathlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from qjax import files, runtimes
from qjax.integer.graph import Port, tensor_shapes
from qjax.integer.model import IntegerModel, recast
from qjax.runtimes.base import Run, Runtime

Arrays = Sequence[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How one runtime's outputs compare with JAX's."""

    runtime: str
    compared: int = 0
    differing: int = 0
    largest: int = 0  # The largest difference, in codes.
    first_layer: str | None = None  # Where the differences start.
    error: str | None = None  # Why the format could not hold the model, or the runtime run it.

    @property
    def agrees(self) -> bool:
        """Whether the runtime ran the model, and no output differs."""
        return self.error is None and not self.differing


def verify(
    model: IntegerModel, *codes: np.ndarray, using: Iterable[Runtime] | None = None
) -> list[Comparison]:
    """Exports `model` for each installed runtime, and runs it there and in JAX.

    Args:
      codes: for each input. If the batch size is free, any number of examples.
    """
    if not isinstance(model, IntegerModel):
        raise TypeError(
            f"verify takes a model converted under an integer recipe; got {type(model).__name__}."
        )
    return list(compare(model, codes, runtimes.installed() if using is None else using))


def compare(
    model: IntegerModel, codes: Arrays, using: Iterable[Runtime], tflite: pathlib.Path | None = None
) -> Iterator[Comparison]:
    """With `tflite`, the file that `model` came from, LiteRT runs that file itself."""
    codes = [np.asarray(x) for x in jax.tree.leaves(codes)]
    expected = [recast(y, "int8") for y in run_in_jax(model, codes)]
    signed, codes = model.with_int8_codes(), [recast(x, "int8") for x in codes]
    with tempfile.TemporaryDirectory() as folder:
        for runtime in using:
            original = tflite if runtime.suffix == ".tflite" else None
            try:
                if original is None:
                    outputs = run_in(runtime, signed, codes, pathlib.Path(folder))
                else:
                    outputs = _in_batches(signed, codes, _as_int8(runtime, original, model))
            except (ValueError, RuntimeError) as error:
                yield Comparison(runtime.name, error=str(error))
                continue
            pairs = zip(outputs, expected, strict=True)
            gaps = np.concatenate([np.abs(a.astype(np.int64) - b).ravel() for a, b in pairs])
            first = (
                _first_layer(runtime, signed, codes, pathlib.Path(folder)) if gaps.any() else None
            )
            yield Comparison(
                runtime.name, gaps.size, int(np.count_nonzero(gaps)), int(gaps.max()), first
            )


def random_codes(model: IntegerModel, batches: int) -> list[np.ndarray]:
    """For each input, noise of many widths and means: full-range noise saturates most models."""
    rng = np.random.default_rng(0)

    def draw(port: Port) -> np.ndarray:
        if port.rows:
            return rng.integers(port.rows, size=port.shape, dtype=np.int32)
        x = rng.normal(rng.uniform(-100, 100), rng.uniform(2, 80), port.shape).clip(-128, 127)
        if port.bits == 16:
            return (x * 256).astype(np.int16)
        return (x + 128).astype(np.uint8) if port.unsigned else x.astype(np.int8)

    count = batches if model.graph.any_batch else 1
    draws = ([draw(port) for _ in range(count)] for port in model.graph.inputs)
    return [np.concatenate(each) if count > 1 else each[0] for each in draws]


def run_in_jax(model: IntegerModel, codes: Arrays) -> list[np.ndarray]:
    return [np.asarray(y) for y in jax.tree.leaves(model.run(*model.input_tree.unflatten(codes)))]


def run_in(
    runtime: Runtime, model: IntegerModel, codes: Arrays, folder: pathlib.Path
) -> list[np.ndarray]:
    """Exports a model with int8 inputs into `folder`, and runs that file on all the examples."""
    if model.graph.any_batch:
        elements = sum(x[0].size for x in codes)
        fitting = range(1, max(1, min(len(codes[0]), 2**16 // elements)) + 1)
        model = model.with_batch_size(max(n for n in fitting if len(codes[0]) % n == 0))
    path = folder / f"model{runtime.suffix}"
    files.export(model, path)
    return _in_batches(model, codes, runtime.open(path))


def _in_batches(model: IntegerModel, codes: Arrays, run: Run) -> list[np.ndarray]:
    if [x.shape for x in codes] == model.graph.input_shapes():
        return run(*codes)
    size = model.graph.inputs[0].shape[0]
    if len(codes[0]) % size:
        raise ValueError(
            f"The file takes batches of {size}, which {len(codes[0])} examples do not fill."
        )
    results = [run(*(x[i : i + size] for x in codes)) for i in range(0, len(codes[0]), size)]
    # The axis that follows the batch need not be the first.
    shapes = tensor_shapes(model.graph, model.numbers, size + 1)
    axes = [np.argmax(np.not_equal(shapes[port.name], port.shape)) for port in model.graph.outputs]
    return [np.concatenate(parts, axis) for *parts, axis in zip(*results, axes, strict=True)]


def _as_int8(runtime: Runtime, path: pathlib.Path, model: IntegerModel) -> Run:
    """Runs an imported file, whose ends may be uint8 or float, from int8 codes to int8 codes."""
    run, grids = runtime.open(path), model.numbers.grids
    types = files.format_module(".tflite").input_types(path)

    def encode(port: Port, codes: np.ndarray, kind: str) -> np.ndarray:
        if kind == "FLOAT32":
            return np.asarray(grids[port.name].dequantize(codes))
        return recast(codes, "uint8") if port.unsigned else codes

    def decode(port: Port, y: np.ndarray) -> np.ndarray:
        if y.dtype == np.float32:
            return np.asarray(grids[port.name].quantize(y))
        return recast(y, "int8")

    return lambda *codes: list(
        map(decode, model.graph.outputs, run(*map(encode, model.graph.inputs, codes, types)))
    )


def _first_layer(
    runtime: Runtime, model: IntegerModel, codes: Arrays, folder: pathlib.Path
) -> str | None:
    """Runs the model again with every tensor as an output."""
    shapes = tensor_shapes(model.graph, model.numbers)
    computed = (node for node in model.graph.nodes if node.inputs)
    ports = tuple(
        Port(node.name, shapes[node.name], "float32", bits=node.bits) for node in computed
    )
    opened = dataclasses.replace(
        model,
        graph=dataclasses.replace(model.graph, outputs=ports),
        output_tree=jax.tree.structure([0] * len(ports)),
    )
    size = model.graph.inputs[0].shape[0] if model.graph.any_batch else None
    batches = (
        [codes]
        if size is None
        else ([x[i : i + 8 * size] for x in codes] for i in range(0, len(codes[0]), 8 * size))
    )
    for batch in batches:
        pairs = zip(
            ports, run_in(runtime, opened, batch, folder), run_in_jax(opened, batch), strict=True
        )
        if name := next((port.name for port, a, b in pairs if not np.array_equal(a, b)), None):
            return name
    return None
