"""Nodes and initializers, collected into an ONNX model.

Between ops, int8 codes are uint8 and 128 higher, as are the weights. On x86 without VNNI, ONNX
Runtime's uint8 by int8 kernels saturate at 16 bits; its uint8 by uint8 ones never do.

int16 codes are whole float64 numbers. ONNX has no int16 products and no signed shift, and the 53
bits of float64 hold each of their sums and products exactly.
"""

import dataclasses
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from qjax.files.sharing import fingerprint
from qjax.integer.graph import Shape
from qjax.integer.grid import LOWEST, Grid

OPSET, IR_VERSION = 21, 10
MAX_BYTES = 2**31 - 2**24  # A protocol buffer holds less than 2 GiB.

Operand = str | np.ndarray | np.generic  # The name of a value, or a constant.


def unsigned(codes: ArrayLike) -> np.ndarray:
    return np.asarray(np.asarray(codes, np.int8).view(np.uint8) ^ np.uint8(-LOWEST))


def carried(codes: ArrayLike, grid: Grid) -> np.ndarray:
    """Codes as they are held between ops."""
    if grid.bits <= 8:
        return unsigned(codes)
    return np.asarray(codes, np.float64 if grid.bits == 16 else np.int32)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The codes of an activation."""

    name: str
    shape: Shape
    grid: Grid

    @property
    def zero_point(self) -> np.ndarray:
        return unsigned(self.grid.zero_point)

    @property
    def quantized(self) -> tuple[Operand, Operand, Operand]:
        return self.name, np.float32(self.grid.scale), self.zero_point


class Builder:
    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", OPSET)]
        self.model = onnx.ModelProto(
            ir_version=IR_VERSION, opset_import=opsets, producer_name="qjax"
        )
        self.scope = ""  # The node being written, which its values are named after.
        self._count = self._bytes = 0
        self._constants: dict[Any, str] = {}

    def __call__(self, operator: str, *operands: Operand, output: str = "", **fields: Any) -> str:
        """Adds a node, and returns the name of its output."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        name = self._name(operator)
        node = helper.make_node(operator, inputs, [output or name], name, **fields)
        self.model.graph.node.append(node)
        return output or name

    def cast(self, x: str, dtype: DTypeLike, output: str = "") -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), output=output)

    def look_up(self, entries: np.ndarray, indices: str) -> str:
        """In ONNX Runtime, Gather copies each entry as if it were a long row."""
        flat = self("GatherElements", entries, self("Reshape", indices, np.array([-1], np.int64)))
        return self("Reshape", flat, self("Shape", indices), allowzero=1)

    def constant(self, values: np.ndarray | np.generic) -> str:
        """Equal ones are stored once."""
        values = np.asarray(values, order="C")
        if (key := fingerprint(values)) in self._constants:
            return self._constants[key]
        self._bytes += values.nbytes
        if self._bytes > MAX_BYTES:
            raise ValueError(f"The constants up to {self.scope!r} pass the 2 GiB of an .onnx file.")
        name = self._constants[key] = self._name("constant")
        self.model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def _name(self, role: str) -> str:
        # The leading number keeps it apart from every other name, whatever the user's names are.
        self._count += 1
        return f"{self._count}/{self.scope}/{role}"
