"""The graph that grows as a file's operators are read. uint8 tensors become int8, less 128."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax import fixed_point
from qjax.errors import FileFormatError, UnsupportedOpError
from qjax.files.constant import StoredConstant
from qjax.files.tflite.constants import read_constant, read_values
from qjax.files.tflite.fusing import FUSED_ACTIVATIONS
from qjax.files.tflite.importing import shapes
from qjax.files.tflite.parsing import MAX_ELEMENTS, File, Operator, Tensor
from qjax.integer import ops
from qjax.integer.graph import Node, Quantization, Shape, output_shape
from qjax.integer.grid import EVERY_CODE, HIGHEST, LOWEST, Grid
from qjax.numerics.exact import TINY
from qjax.numerics.host import round_away

OFFSETS = {"INT8": 0, "UINT8": -128, "INT16": 0, "INT32": 0}
_BOUNDS = {getattr(schema.ActivationFunctionType, k): v for k, v in FUSED_ACTIVATIONS.items()}


class Context:
    def __init__(self, file: File, producers: dict[Any, Operator]) -> None:
        self.file, self.producers = file, producers
        self.nodes: list[Node] = []
        self.grids: dict[str, Grid] = {}
        self.constants: dict[str, ops.Constants] = {}
        self.names: dict[Tensor, str] = {}
        self.shapes: dict[str, Shape] = {}
        self.resized: set[Tensor] = set()
        self._counts: collections.Counter[str] = collections.Counter()

    def read(self, tensor: Any) -> str:
        """The name of an activation. A constant that is used as one becomes a node."""
        if tensor not in self.names:
            if tensor.data is None:
                raise FileFormatError(
                    f"it is damaged: {tensor.name!r} is read before it is computed, or in a cycle."
                )
            grid, codes = self.grid(tensor), self.values(tensor) + np.int16(OFFSETS[tensor.type])
            constants = {"codes": codes.astype(grid.dtype)}
            self.names[tensor] = self.emit(tensor, ops.Constant(), [], constants, grid)
        return self.names[tensor]

    def declare(self, tensor: Tensor, grid: Grid) -> str:
        name = tensor.name[:200] or "tensor"
        while name in self.grids:
            self._counts[name] += 1
            name += f"#{self._counts[name] + 1}"
        self.grids[name], self.shapes[name] = grid, tensor.shape
        return name

    def emit(
        self,
        named_after: Tensor,
        op: ops.Op,
        inputs: list[str],
        constants: ops.Constants | None = None,
        grid: Grid | None = None,
    ) -> str:
        """Adds a node. By default it keeps the grid of its first input."""
        self.file.spend(len(inputs))
        name = self.declare(named_after, grid or self.grids[inputs[0]])
        self.nodes.append(Node(name, op, tuple(inputs), self.grids[name].bits))
        if isinstance(op, ops.Pad) and not constants:
            constants = {"value": np.asarray(self.grids[name].zero_point, self.grids[name].dtype)}
        if constants:
            self.constants[name] = constants
        site = Quantization(self.grids, self.constants).site(self.nodes[-1])
        self.shapes[name] = output_shape(op, site, [self.shapes[x] for x in inputs])
        if math.prod(self.shapes[name]) > MAX_ELEMENTS:
            raise ValueError(f"{name!r} is too large")
        return name

    def emit_all(self, named_after: Tensor, sequence: Iterable[ops.Op], name: str) -> str:
        for op in sequence:
            name = self.emit(named_after, op, [name])
        return name

    def finish(self, tensor: Tensor, name: str) -> None:
        """`name` holds the codes of `tensor`. LiteRT copies codes even where the grids differ."""
        if self.grids[name] != (grid := self.grid(tensor)):
            if max(grid.bits, self.grids[name].bits) > 8:
                raise UnsupportedOpError("its input and output do not share one scale")
            name = self.emit(
                tensor, ops.Table(), [name], {"entries": EVERY_CODE.astype(np.int8)}, grid
            )
        shapes.settle(tensor, self.shapes[name], self.resized)
        self.names[tensor] = name

    def grid(self, tensor: Any) -> Grid:
        table = tensor.quantization
        if tensor.type == "INT32" and (table is None or not table.ScaleLength()):
            return Grid(np.float32(1), np.int32(0), 32)  # type: ignore[arg-type]
        if tensor.type not in ("INT8", "UINT8", "INT16") or not table or table.ScaleLength() != 1:
            raise UnsupportedOpError(
                f"{tensor.name!r} is {tensor.type}, not int8, uint8 or int16 with one scale"
            )
        zero_point = (table.ZeroPoint(0) if table.ZeroPointLength() else 0) + OFFSETS[tensor.type]
        if not (TINY <= table.Scale(0) < math.inf and LOWEST <= zero_point <= HIGHEST):
            raise ValueError(f"{tensor.name!r} has an impossible scale or zero point")
        bits = 16 if tensor.type == "INT16" else 8
        if bits == 16 and (zero_point or math.frexp(table.Scale(0))[0] != 0.5):
            raise UnsupportedOpError(f"{tensor.name!r} is INT16, and its scale is no power of two")
        return Grid(np.float32(table.Scale(0)), np.int32(zero_point), bits)  # type: ignore[arg-type]

    def values(self, tensor: Any) -> np.ndarray:
        return read_values(self.file, _constant(tensor))

    def constant(self, tensor: Any) -> StoredConstant:
        return read_constant(self.file, _constant(tensor), self.file.tensors[0])


def _constant(tensor: Tensor) -> Tensor:
    if tensor.data is None:
        raise UnsupportedOpError(f"{tensor.name!r} is not a constant")
    return tensor


def clamp(grid: Grid, bounds: tuple[float, float]) -> np.ndarray:
    steps = round_away(np.array(bounds, np.float32) / np.float32(grid.scale))
    return np.clip(steps + np.float32(grid.zero_point), grid.lowest, grid.highest).astype(
        grid.dtype
    )


def fused_clamp(grid: Grid, options: Any) -> np.ndarray:
    activation = options.fusedActivationFunction if options else 0
    if activation not in _BOUNDS:
        raise UnsupportedOpError("its fused activation is not a clamp")
    return clamp(grid, _BOUNDS[activation])


def factor(real: Any) -> ops.Constants:
    multiplier, shift = fixed_point.multiplier_and_shift(real)
    return {"multiplier": multiplier, "shift": shift}
