"""TOSA's element types, and how their values are stored: little-endian, at their own width."""

import dataclasses

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Element:
    name: str
    code: int
    dtype: np.dtype
    bits: int
    limits: tuple[int, int] | None = None  # If it holds less than its dtype does.

    def byte_count(self, length: int) -> int:
        return -(-length * self.bits // 8)

    def to_bytes(self, array: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(array, self.dtype).ravel()
        if self.bits == 4:
            nibbles = np.pad(values.astype(np.int8), (0, values.size % 2)).view(np.uint8) & 15
            return nibbles[::2] | nibbles[1::2] << 4
        size = self.dtype.itemsize
        stored = values.view(f"u{size}").astype(f"<u{size}", copy=False).view(np.uint8)
        return stored.reshape(-1, size)[:, : self.bits // 8].ravel()

    def from_bytes(self, data: np.ndarray, length: int) -> np.ndarray:
        if self.bits == 4:
            high_aligned = np.stack([data << 4, data], -1).view(np.int8).ravel()
            return (high_aligned[:length] >> 4).astype(self.dtype)
        if self.bits == 48:
            high_aligned = np.pad(data.reshape(-1, 6), ((0, 0), (2, 0))).view("<i8").ravel()
            return high_aligned >> 16
        if self.dtype == bool:
            return data != 0
        size = self.dtype.itemsize
        return data.view(f"<u{size}").astype(f"u{size}").view(self.dtype)


ELEMENTS = (
    Element("FP32", 7, np.dtype(np.float32), 32),
    Element("FP16", 8, np.dtype(np.float16), 16),
    Element("BF16", 9, np.dtype(ml_dtypes.bfloat16), 16),
    Element("FP8E4M3", 11, np.dtype(ml_dtypes.float8_e4m3fn), 8),
    Element("FP8E5M2", 12, np.dtype(ml_dtypes.float8_e5m2), 8),
    Element("INT4", 2, np.dtype(ml_dtypes.int4), 4, (-7, 7)),
    Element("INT8", 3, np.dtype(np.int8), 8),
    Element("INT16", 4, np.dtype(np.int16), 16),
    Element("INT32", 5, np.dtype(np.int32), 32),
    Element("INT48", 6, np.dtype(np.int64), 48, (-(2**47), 2**47 - 1)),
    Element("BOOL", 1, np.dtype(bool), 8),
)
BY_CODE = {element.code: element for element in ELEMENTS}
_BY_DTYPE_NAME = {element.dtype.name: element for element in ELEMENTS}


def element_of(dtype: DTypeLike, what: str) -> Element:
    name = np.dtype(dtype).name
    if name not in _BY_DTYPE_NAME:
        choices = ", ".join(f"{e.dtype.name} ({e.name})" for e in ELEMENTS)
        raise TypeError(f"{what!r} is {name}, which TOSA 1.0 lacks. Cast it to one of {choices}.")
    return _BY_DTYPE_NAME[name]
