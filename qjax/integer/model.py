"""A converted model: a graph of integer ops and its constants."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax.integer import graph as graphs
from qjax.integer.graph import Graph, Port, Quantization
from qjax.integer.grid import Grid, code_type
from qjax.integer.signals import or_nan
from qjax.tracing.pointwise import cast

_RESHAPING = "wrap the float model with such an example, or load a file that was written for it"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IntegerModel:
    """What `qjax.convert` and `qjax.load` return. It is a pytree, and works under `jit`.

    It takes the float model's array arguments, and returns outputs of the same structure.
    """

    numbers: Quantization
    graph: Graph = dataclasses.field(metadata={"static": True})
    input_tree: Any = dataclasses.field(metadata={"static": True})
    output_tree: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, *inputs: Any) -> Any:
        """Real values in, real values out."""
        return _call(self, self._flatten(inputs))

    def run(self, *codes: Any) -> Any:
        """Codes in, codes out, as in the file: int8, int16, int32 indices, or an import's uint8."""
        leaves = self._flatten(codes)
        for port, x in zip(self.graph.inputs, leaves, strict=True):
            if x.dtype != _code_type(port):
                raise TypeError(
                    f"run takes {_code_type(port)} codes; got {x.dtype}. Get them from "
                    "quantize_inputs, or call the model itself on real values."
                )
        return self.output_tree.unflatten(_run(self, leaves))

    def quantize_inputs(self, *inputs: Any) -> Any:
        """The codes that `run` and the exported file take; a tuple for several inputs."""
        codes = self.input_tree.unflatten(_quantize(self, self._flatten(inputs)))
        return codes[0] if len(codes) == 1 else codes

    def with_batch_size(self, batch_size: int) -> "IntegerModel":
        """The same model, as if its example had had this batch size."""
        graph = self.graph
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1; got {batch_size}.")
        if not graph.any_batch and graph.input_shapes(batch_size) != graph.input_shapes():
            raise ValueError(
                f"The model's ops depend on the shapes of its inputs, {graph.input_shapes()}. "
                f"For a batch size of {batch_size}, {_RESHAPING}."
            )
        shapes = graphs.tensor_shapes(graph, self.numbers, int(batch_size))
        inputs, outputs = (
            tuple(dataclasses.replace(port, shape=shapes[port.name]) for port in ports)
            for ports in (graph.inputs, graph.outputs)
        )
        graph = dataclasses.replace(graph, inputs=inputs, outputs=outputs)
        return dataclasses.replace(self, graph=graph)

    def with_int8_codes(self) -> "IntegerModel":
        """The same model, with any uint8 inputs and outputs as int8, less 128."""
        inputs, outputs = (
            tuple(dataclasses.replace(port, unsigned=False) for port in ports)
            for ports in (self.graph.inputs, self.graph.outputs)
        )
        return dataclasses.replace(
            self, graph=dataclasses.replace(self.graph, inputs=inputs, outputs=outputs)
        )

    @property
    def input_names(self) -> list[str]:
        """What exported files call the inputs, such as input_0."""
        return _labels(self.input_tree, "input")

    @property
    def output_names(self) -> list[str]:
        """What exported files call the outputs, such as output_0 or output_logits."""
        return _labels(self.output_tree, "output")

    @property
    def input_types(self) -> list[str]:
        """The dtype of each input's codes."""
        return [_code_type(port) for port in self.graph.inputs]

    @property
    def input_grids(self) -> list[Grid]:
        """The `scale` and `zero_point` of each input, in the order of `jax.tree.leaves`."""
        return [self._grid(port) for port in self.graph.inputs]

    @property
    def output_grids(self) -> list[Grid]:
        return [self._grid(port) for port in self.graph.outputs]

    @property
    def constants(self) -> dict[str, np.ndarray]:
        """Every number of the model, under keys such as "conv1:weights" and "conv1:scale"."""
        parts = [
            (name, {"scale": grid.scale, "zero_point": grid.zero_point})
            for name, grid in self.numbers.grids.items()
        ]
        return {
            f"{name}:{key}": np.asarray(array)
            for name, arrays in (*parts, *self.numbers.constants.items())
            for key, array in arrays.items()
        }

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(self._describe, ports))
            for ports in (self.graph.inputs, self.graph.outputs)
        )
        return f"IntegerModel({inputs} -> {outputs}, {len(self.graph.nodes)} ops)"

    def _grid(self, port: Port) -> Grid:
        grid = self.numbers.grids[port.name]
        return Grid(grid.scale, grid.zero_point + 128) if port.unsigned else grid

    def _describe(self, port: Port) -> str:
        return f"{_code_type(port)}{list(port.shape)}"

    def _flatten(self, inputs: tuple[Any, ...]) -> list[Any]:
        leaves, tree = jax.tree.flatten(inputs)
        if tree != self.input_tree or not all(hasattr(x, "shape") for x in leaves):
            expected = self.input_tree.unflatten(map(self._describe, self.graph.inputs))
            raise TypeError(f"The model takes arrays arranged as {expected}; got {tree}.")
        shapes = [x.shape for x in leaves]
        batch_size = shapes[0][0] if self.graph.any_batch and shapes[0] else None
        if shapes != self.graph.input_shapes(batch_size):
            rule = "only the batch size may differ" if self.graph.any_batch else "which is fixed"
            raise ValueError(
                f"The model was converted for inputs of shape {self.graph.input_shapes()}, "
                f"{rule}; got {shapes}. For another shape, {_RESHAPING}."
            )
        for label, port, x in zip(self.input_names, self.graph.inputs, leaves, strict=True):
            if port.rows and not isinstance(x, jax.core.Tracer):
                _check_indices(label, np.asarray(x), port.rows)
        return leaves


def _check_indices(label: str, indices: np.ndarray, rows: int) -> None:
    if (bad := indices[(indices < 0) | (indices >= rows) | (indices % 1 != 0)]).size:
        raise ValueError(f"{label} holds indices from 0 to {rows - 1}; got {bad[0]}.")


def _labels(tree: Any, prefix: str) -> list[str]:
    paths = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    keys = [jax.tree_util.keystr(path, simple=True, separator="_") or "0" for path, _ in paths]
    return [f"{prefix}_{key}" for key in (keys if len({*keys}) == len(keys) else range(len(keys)))]


def _code_type(port: Port) -> str:
    return "uint8" if port.unsigned else code_type(port.bits)


def recast(codes: Any, dtype: str) -> Any:
    """From int8 to the uint8 that is 128 higher, or back, in JAX or in NumPy. Wider codes stay."""
    if codes.dtype == dtype or codes.dtype.itemsize > 1:
        return codes
    return (codes.view("int8") ^ np.int8(-128)).view(dtype)


@jax.jit
def _quantize(model: IntegerModel, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    return [
        recast(model.numbers.grids[port.name].quantize(x, port.ties), _code_type(port))
        for port, x in zip(model.graph.inputs, inputs, strict=True)
    ]


@jax.jit
def _run(model: IntegerModel, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    codes = graphs.run(model.graph, model.numbers, [recast(x, "int8") for x in inputs])
    return [recast(codes[port.name], _code_type(port)) for port in model.graph.outputs]


@jax.jit
def _call(model: IntegerModel, inputs: Sequence[jax.Array]) -> Any:
    outputs = zip(model.graph.outputs, _run(model, _quantize(model, inputs)), strict=True)
    reals = [
        cast(model.numbers.grids[port.name].dequantize(recast(codes, "int8")), port.dtype)
        for port, codes in outputs
    ]
    if any(port.rows for port in model.graph.inputs):  # Traced indices cannot raise.
        reals = [or_nan(model.graph.are_in_range(inputs), y) for y in reals]
    return model.output_tree.unflatten(reals)
