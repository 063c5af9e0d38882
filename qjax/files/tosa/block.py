"""The tensors and operators of a TOSA basic block, collected and packed into a flatbuffer."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import flatbuffers
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qjax.errors import UnsupportedOpError
from qjax.files.sharing import fingerprint
from qjax.files.tosa.elements import Element, element_of
from qjax.integer.graph import Shape

IDENTIFIER = b"TOSA"
# The limits of TOSA's level 8K, which is what implementations promise.
MAX_RANK, MAX_WINDOW, MAX_CONCAT_INPUTS, MAX_TENSOR_BYTES = 6, 8192, 64, 2**31 - 1
_MAX_FILE_BYTES = 2**31 - 2**24  # A flatbuffer's offsets are signed 32-bit numbers.
_ALIGNMENT = 8

# An operator's number is also that of its table of attributes.
OPERATORS = {
    "AVG_POOL2D": 2,
    "CONV2D": 3,
    "DEPTHWISE_CONV2D": 5,
    "MATMUL": 7,
    "MAX_POOL2D": 8,
    "CLAMP": 11,
    "ADD": 15,
    "ARITHMETIC_RIGHT_SHIFT": 16,
    "LOGICAL_LEFT_SHIFT": 22,
    "MAXIMUM": 26,
    "MINIMUM": 27,
    "MUL": 28,
    "SUB": 30,
    "TABLE": 31,
    "CLZ": 35,
    "REDUCE_MAX": 51,
    "REDUCE_SUM": 54,
    "CONCAT": 55,
    "PAD": 56,
    "RESHAPE": 57,
    "REVERSE": 58,
    "SLICE": 59,
    "TRANSPOSE": 61,
    "GATHER": 62,
    "RESCALE": 66,
    "CONST": 67,
    "IDENTITY": 68,
    "CONST_SHAPE": 75,
}
SINGLE_ROUND, DOUBLE_ROUND, PROPAGATE_NAN = 1, 3, 1


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    element: Element


class Block:
    """New tensors are named after `scope`, with a number if that name is taken."""

    def __init__(self, has_double_round: bool = False) -> None:
        self.scope = ""
        self.has_double_round = has_double_round  # Whether that extension may be used.
        self._taken: dict[str, int] = {}
        self._tensors: list[tuple[Any, ...]] = []
        self._shapes: list[tuple[Any, ...]] = []
        self._operators: list[tuple[Any, ...]] = []
        self._constants: dict[Hashable, Tensor] = {}
        self._bytes = 0

    def tensor(
        self, shape: Sequence[int], dtype: DTypeLike, values: np.ndarray | None = None
    ) -> Tensor:
        shape, element = tuple(map(int, shape)), element_of(dtype, self.scope)
        size = element.byte_count(math.prod(shape))
        if len(shape) > MAX_RANK or not 0 < size <= MAX_TENSOR_BYTES:
            raise self.unsupported(
                f"it needs a tensor of shape {shape}, and TOSA's have up to {MAX_RANK} axes, at "
                "least one element and less than 2 GiB"
            )
        self._bytes += 0 if values is None else size
        if self._bytes > _MAX_FILE_BYTES:
            raise self.unsupported("with it the constants pass the 2 GiB that a file holds")
        tensor = Tensor(self._new_name(), shape, element)
        data = None if values is None else element.to_bytes(values)
        self._tensors.append((tensor.name, list(shape), element.code, data))
        return tensor

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> Tensor:
        """Equal ones are stored once."""
        values = np.asarray(values).astype(dtype, order="C", copy=False)
        if (key := fingerprint(values)) not in self._constants:
            self._constants[key] = self.new_constant(values, dtype)
        return self._constants[key]

    def new_constant(self, values: np.ndarray, dtype: DTypeLike) -> Tensor:
        tensor = self.tensor(values.shape, dtype, values)
        self._add("CONST", [], tensor.name)
        return tensor

    def operator(
        self,
        code: str,
        inputs: Sequence[Tensor | Sequence[int]],
        shape: Sequence[int],
        *attributes: Any,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """An input that is no tensor is a constant shape. Attributes go in the format's order."""
        names = [x.name if isinstance(x, Tensor) else self._shape(x) for x in inputs]
        assert isinstance(inputs[0], Tensor)
        output = self.tensor(shape, dtype or inputs[0].element.dtype)
        self._add(code, names, output.name, attributes)
        return output

    def unsupported(self, reason: str) -> UnsupportedOpError:
        return UnsupportedOpError(f"{self.scope!r} cannot be written as TOSA: {reason}.")

    def pack(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bytearray:
        ports = ([tensor.name for tensor in side] for side in (inputs, outputs))
        block = ("main", self._operators, self._tensors, *ports, self._shapes)
        version = (1, 0, 0, False)
        builder = flatbuffers.Builder(self._bytes + 2**20)
        builder.ForceDefaults(True)
        builder.Finish(_pack(builder, (version, [("main", [block])])), IDENTIFIER)
        return builder.Output()

    def _shape(self, sizes: Sequence[int]) -> str:
        name = self._new_name()
        self._shapes.append((name, len(sizes), np.array(sizes, "<i8").view(np.uint8)))
        self._add("CONST_SHAPE", [], name)
        return name

    def _add(self, code: str, inputs: list[str], output: str, attributes: tuple = ()) -> None:
        number = OPERATORS[code]
        self._operators.append((number, np.uint8(number), attributes, inputs, [output]))

    def _new_name(self) -> str:
        # Readers take names for C strings in UTF-8.
        name = stem = self.scope.replace("\0", "\\0").encode(errors="backslashreplace").decode()
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}:{self._taken[stem]}"
        self._taken[name] = 0
        return name


def _pack(builder: flatbuffers.Builder, value: Any) -> int:
    """A tuple is a table of its fields, a list is a vector, and an array is a vector of bytes."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        builder.Prep(_ALIGNMENT, value.size)
        return builder.CreateNumpyVector(value)
    if isinstance(value, list) and not (value and isinstance(value[0], str | tuple)):
        return builder.CreateNumpyVector(np.array(value, "<i4"))
    offsets = {
        position: _pack(builder, part)
        for position, part in enumerate(value)
        if isinstance(part, str | np.ndarray | list | tuple)
    }
    if isinstance(value, list):
        builder.StartVector(4, len(value), 4)
        for offset in reversed(offsets.values()):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    builder.StartObject(len(value))
    for slot, part in enumerate(value):
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        elif isinstance(part, bool | np.uint8):
            builder.PrependUint8Slot(slot, int(part), 0)
        elif part is not None:
            builder.PrependInt32Slot(slot, int(part), 0)
    return builder.EndObject()
