"""The graph of ops that training, conversion and every file format share."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax

from qjax.integer.grid import Grid
from qjax.integer.ops import Constants, Op, Site
from qjax.kernels.fusion import materialized

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Node:
    """An op on named tensors. Its output tensor has its name."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    bits: int = 8  # The width of its output, as in that tensor's grid.


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output: its tensor, and its shape and dtype in the float model's example."""

    name: str
    shape: Shape
    dtype: str
    unsigned: bool = False  # Whether users see its codes as uint8, 128 higher than in the graph.
    ties: Literal["even", "away"] = "even"  # How an input rounds from real values.
    bits: int = 8  # The width of its tensor.
    rows: int | None = None  # For an input of indices: how many values they can have.


@dataclasses.dataclass(frozen=True)
class Graph:
    inputs: tuple[Port, ...]
    nodes: tuple[Node, ...]  # Each after those that feed it.
    outputs: tuple[Port, ...]
    any_batch: bool = False  # Whether the inputs' first axis may have any length.

    @property
    def tensor_names(self) -> list[str]:
        return [port.name for port in self.inputs] + [node.name for node in self.nodes]

    @property
    def range_names(self) -> list[str]:
        """The tensors whose range is observed."""
        observed = [node.name for node in self.nodes if node.op.has_range]
        return [port.name for port in self.inputs] + observed

    @property
    def bits(self) -> dict[str, int]:
        """The width of each tensor."""
        return {port.name: port.bits for port in self.inputs} | {n.name: n.bits for n in self.nodes}

    def are_in_range(self, inputs: Sequence[Any]) -> Any:
        """Whether all indices among these inputs have a row in their tables."""
        checked = [(x, port.rows) for port, x in zip(self.inputs, inputs, strict=True) if port.rows]
        return functools.reduce(
            operator.and_,
            (((x >= 0) & (x.astype("int32") < rows)).all() for x, rows in checked),
            True,
        )

    def input_shapes(self, batch_size: int | None = None) -> list[Shape]:
        if batch_size is None:
            return [port.shape for port in self.inputs]
        return [(batch_size, *port.shape[1:]) for port in self.inputs]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantization:
    """The numbers of a graph: a grid for each tensor, and the constants of each node."""

    grids: Mapping[str, Grid]
    constants: Mapping[str, Constants]

    def site(self, node: Node) -> Site:
        inputs = tuple(self.grids[name] for name in node.inputs)
        return Site(inputs, self.grids[node.name], self.constants.get(node.name, {}))


def run(graph: Graph, numbers: Quantization, inputs: Sequence[jax.Array]) -> dict[str, jax.Array]:
    """The codes of every tensor."""
    codes = {port.name: x for port, x in zip(graph.inputs, inputs, strict=True)}
    for node in graph.nodes:
        codes[node.name] = _integer(node.op, numbers.site(node), *(codes[n] for n in node.inputs))
    return codes


def tensor_shapes(
    graph: Graph, numbers: Quantization, batch_size: int | None = None
) -> dict[str, Shape]:
    shapes = {p.name: s for p, s in zip(graph.inputs, graph.input_shapes(batch_size), strict=True)}
    for node in graph.nodes:
        inputs = [shapes[name] for name in node.inputs]
        shapes[node.name] = output_shape(node.op, numbers.site(node), inputs)
    return shapes


def output_shape(op: Op, site: Site, inputs: Sequence[Shape]) -> Shape:
    codes = map(jax.ShapeDtypeStruct, inputs, (grid.dtype for grid in site.inputs))
    return _integer.eval_shape(op, site, *codes).shape


@functools.partial(jax.jit, static_argnums=0)  # Equal layers are traced once.
def _integer(op: Op, site: Site, *codes: jax.Array) -> jax.Array:
    return materialized(op.integer(site, *codes))
