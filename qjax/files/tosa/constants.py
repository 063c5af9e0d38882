"""Writing and reading the constants of a .tosa file, in any of TOSA 1.0's element types."""

import math
import os
import pathlib
import struct
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from qjax.errors import FileFormatError
from qjax.files import naming, write_atomically
from qjax.files.tosa.block import IDENTIFIER, MAX_RANK, Block
from qjax.files.tosa.elements import BY_CODE, ELEMENTS, element_of

_MAX_RANK_READ = 32  # TOSA's limit outside level 8K.
_MAX_FILE_BYTES = 2**31


def write_constants(path: str | os.PathLike[str], constants: Mapping[str, ArrayLike]) -> None:
    """Writes a graph whose outputs are these constants, by name.

    The dtype chooses the type: float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int4 (from
    -7), int8, int16, int32, int64 (as INT48) or bool.
    """
    block, outputs = Block(), []
    for name, values in constants.items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"The name of a constant must be printable text; got {name!r}.")
        array = np.asarray(values)
        element = element_of(array.dtype, name)
        if element.limits and array.size:
            (low, high), wide = element.limits, array.astype(np.int8 if element.bits < 8 else "i8")
            if wide.min() < low or wide.max() > high:
                raise ValueError(
                    f"{name!r} runs from {wide.min()} to {wide.max()}, but TOSA's {element.name} "
                    f"holds {low} to {high}."
                )
        block.scope = name
        outputs.append(block.new_constant(array, element.dtype))
    write_atomically({pathlib.Path(path): block.pack([], outputs)})


def read_constants(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The constant tensors of any tool's TOSA 1.x file, in the dtypes of `write_constants`."""
    path, constants = pathlib.Path(path), {}
    with naming(path):
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise FileFormatError("it is larger than 2 GiB.")
        for name, values in _constants(_Reader(path.read_bytes())):
            if name in constants:
                raise FileFormatError(f"two constants are called {name!r}.")
            constants[name] = values
    return constants


class _Reader:
    """A flatbuffer in which every access is checked. Tables and vectors are their positions."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # Offsets can share a target, and so make a small file describe a huge one.
        self._allowance = 2 * len(data)

    def number(self, kind: str, position: int) -> int:
        self._check(position, struct.calcsize(kind))
        return struct.unpack_from(f"<{kind}", self.data, position)[0]

    def follow(self, position: int) -> int:
        return position + self.number("I", position)

    def field(self, table: int, slot: int) -> int | None:
        vtable, entry = table - self.number("i", table), 4 + 2 * slot
        offset = self.number("H", vtable + entry) if entry < self.number("H", vtable) else 0
        return table + offset if offset else None

    def scalar(self, table: int, slot: int, kind: str) -> int:
        field = self.field(table, slot)
        return 0 if field is None else self.number(kind, field)

    def vector(self, table: int, slot: int, dtype: str) -> np.ndarray:
        return self.array(*self._span(table, slot), dtype)

    def array(self, start: int, length: int, dtype: str) -> np.ndarray:
        size = length * np.dtype(dtype).itemsize
        self._check(start, size)
        self._spend(size)
        return np.frombuffer(self.data, dtype, length, start)

    def tables(self, table: int, slot: int) -> Iterator[int]:
        start, length = self._span(table, slot)
        for position in range(start, start + 4 * length, 4):
            self._spend(32)  # Less than any table with a name takes.
            yield self.follow(position)

    def _span(self, table: int, slot: int) -> tuple[int, int]:
        field = self.field(table, slot)
        if field is None:
            return 0, 0
        vector = self.follow(field)
        return vector + 4, self.number("I", vector)

    def _check(self, position: int, size: int) -> None:
        if position < 0 or position + size > len(self.data):
            raise FileFormatError("it is cut short or damaged: an offset points outside the file.")

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise FileFormatError("it is damaged: it describes more data than it holds.")


def _constants(reader: _Reader) -> Iterator[tuple[str, np.ndarray]]:
    if reader.data[4:8] != IDENTIFIER:
        raise FileFormatError("it is not a TOSA flatbuffer.")
    graph = reader.follow(0)
    version = reader.field(graph, 0)
    major = None if version is None else reader.scalar(reader.follow(version), 0, "i")
    if major != 1:
        raise FileFormatError(f"its major version is {major}; only TOSA 1 is read.")
    for region in reader.tables(graph, 1):
        for block in reader.tables(region, 1):
            for tensor in reader.tables(block, 2):
                data = reader.vector(tensor, 3, "u1")
                if size := reader.scalar(tensor, 8, "Q"):  # The data follows the flatbuffer.
                    data = reader.array(reader.scalar(tensor, 7, "Q"), size, "u1")
                if data.size:
                    name = reader.vector(tensor, 0, "u1").tobytes().decode(errors="replace")
                    yield name, _values(reader, tensor, name, data)


def _values(reader: _Reader, tensor: int, name: str, data: np.ndarray) -> np.ndarray:
    shape, code = reader.vector(tensor, 1, "<i4"), reader.scalar(tensor, 2, "I")
    if code not in BY_CODE:
        known = ", ".join(element.name for element in ELEMENTS)
        raise FileFormatError(f"{name!r:.80} has element type {code}, which is none of {known}.")
    if reader.scalar(tensor, 9, "I"):
        raise FileFormatError(f"{name!r:.80} has block scales, which TOSA 1.0 lacks.")
    if shape.size > _MAX_RANK_READ or np.any(shape < 1):
        raise FileFormatError(f"{name!r:.80} has no valid shape: {shape[: MAX_RANK + 2]}.")
    element, length = BY_CODE[code], math.prod(shape.tolist())
    size = element.byte_count(length)
    if not size <= data.size < size + 8:  # Writers may pad to 8 bytes.
        raise FileFormatError(
            f"{name!r:.80} has {data.size} bytes, but {element.name}{shape.tolist()} takes {size}."
        )
    return element.from_bytes(data[:size], length).reshape(shape)
