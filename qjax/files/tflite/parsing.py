"""The tensors and operators of a .tflite file, read within limits. No constant is copied."""

import contextlib
import dataclasses
import math
import pathlib
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import FileFormatError, UnsupportedOpError

MAX_ENTRIES = 2**17  # Subgraphs, tensors and operators, together.
MAX_RANK = 8
MAX_ELEMENTS = 2**31
# Tables can share their data, so a small file could otherwise describe a huge model.
MAX_EXPANSION = 64

_OPERATORS, _TYPES = (
    {code: name for name, code in vars(kind).items() if name.isupper()}
    for kind in (schema.BuiltinOperator, schema.TensorType)
)


@dataclasses.dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: str  # As in the schema: INT8, FLOAT32.
    data: np.ndarray | None  # The bytes of a constant.
    quantization: Any  # The schema's table, or None.
    sparsity: Any
    open_axes: list[int]  # Their size is decided when the model runs.


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    code: str
    inputs: tuple[Any, ...]  # Each a Tensor, or None for one that is left out.
    outputs: tuple[Tensor, ...]
    options: Any


class File:
    def __init__(self, path: pathlib.Path) -> None:
        self._bytes = path.read_bytes()
        if not schema.Model.ModelBufferHasIdentifier(self._bytes, 0):
            raise FileFormatError("it is no .tflite file: it lacks the identifier TFL3.")
        self._model = schema.Model.GetRootAs(self._bytes)
        self._budget = MAX_EXPANSION * len(self._bytes) + 2**20
        count = self._model.SubgraphsLength()
        if not 0 < count <= MAX_ENTRIES:
            raise FileFormatError(f"it is damaged: it states {count} subgraphs.")
        self._graphs = [self._model.Subgraphs(index) for index in range(count)]
        count += sum(graph.TensorsLength() + graph.OperatorsLength() for graph in self._graphs)
        if count > MAX_ENTRIES:
            raise FileFormatError(
                f"it has {count} tensors and operators; the limit is {MAX_ENTRIES}."
            )
        self.tensors = [
            [self._tensor(graph.Tensors(index)) for index in range(graph.TensorsLength())]
            for graph in self._graphs
        ]

    def main_graph(self) -> tuple[list[Tensor], list[Operator], list[Tensor]]:
        """The inputs, operators and outputs of the first subgraph."""
        graph = self._graphs[0]
        operators = [self._operator(graph.Operators(i)) for i in range(graph.OperatorsLength())]
        return self._pick(graph.InputsAsNumpy()), operators, self._pick(graph.OutputsAsNumpy())

    def spend(self, size: int) -> None:
        """Accounts for `size` bytes or elements that are about to be made from the file."""
        self._budget -= size
        if self._budget < 0:
            raise FileFormatError(f"it describes more than {MAX_EXPANSION} times its own size.")

    def _tensor(self, table: Any) -> Tensor:
        name, shape = table.Name() or b"", vector(table.ShapeAsNumpy())
        self.spend(len(name))
        text = name.decode(errors="replace")
        if len(shape) > MAX_RANK or (shape < 0).any() or math.prod(shape.tolist()) > MAX_ELEMENTS:
            raise FileFormatError(
                f"the tensor {text[:200]!r} has a negative size, more than {MAX_RANK} axes or "
                f"more than {MAX_ELEMENTS} elements."
            )
        if table.ExternalBuffer():
            raise FileFormatError(f"the data of {text[:200]!r} lies in another file.")
        open_axes = np.flatnonzero(vector(table.ShapeSignatureAsNumpy())[: len(shape)] < 0).tolist()
        kind, data = _TYPES.get(table.Type(), "UNKNOWN"), self._buffer(table.Buffer())
        return Tensor(
            text,
            tuple(shape.tolist()),
            kind,
            data,
            table.Quantization(),
            table.Sparsity(),
            open_axes,
        )

    def _buffer(self, index: int) -> np.ndarray | None:
        if index >= max(self._model.BuffersLength(), 1):
            raise IndexError(f"there is no buffer {index}")
        buffer = self._model.Buffers(index)
        if buffer is not None and buffer.Offset() > 1:  # Large files keep data past the tables.
            return np.frombuffer(self._bytes, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer is not None and buffer.DataLength() else None

    def _operator(self, table: Any) -> Operator:
        if table.OpcodeIndex() >= self._model.OperatorCodesLength():
            raise IndexError(f"there is no operator code {table.OpcodeIndex()}")
        entry = self._model.OperatorCodes(table.OpcodeIndex())
        code = _OPERATORS.get(max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode()), "UNKNOWN")
        if code == "CUSTOM":
            code += " " + repr((entry.CustomCode() or b"")[:200].decode(errors="replace"))
        self.spend(len(code) + 8 * table.InputsLength())
        indices = vector(table.InputsAsNumpy()).tolist()
        inputs = tuple(None if index == -1 else self._pick([index])[0] for index in indices)
        options = schema.BuiltinOptionsCreator(table.BuiltinOptionsType(), table.BuiltinOptions())
        return Operator(code, inputs, tuple(self._pick(table.OutputsAsNumpy())), options)

    def _pick(self, indices: Any) -> list[Tensor]:
        indices = vector(indices)
        self.spend(8 * len(indices))
        if ((indices < 0) | (indices >= len(self.tensors[0]))).any():
            raise IndexError("an operator refers to a tensor that does not exist")
        return [self.tensors[0][index] for index in indices.tolist()]


def input_types(path: pathlib.Path) -> list[str]:
    return [tensor.type for tensor in File(path).main_graph()[0]]


def vector(field: Any) -> np.ndarray:
    """The schema gives 0 for a vector that is absent."""
    return np.zeros(0, np.int32) if isinstance(field, int) else np.asarray(field)


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Python's flatbuffers has no verifier: a bad offset or field shows as one of these errors."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (FileFormatError, UnsupportedOpError):
        raise
    except (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as e:
        raise FileFormatError(f"it is damaged or cut short ({str(e)[:300]}).") from None
