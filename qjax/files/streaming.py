"""Safetensors files, one tensor at a time.

The library writes only a whole dictionary, maps the whole file into memory to read it, and has no
FP8 for NumPy.
"""

import contextlib
import json
import math
import pathlib
import struct
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors

from qjax.errors import FileFormatError

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{
        f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
        for kind in "iu"
        for size in (1, 2, 4, 8)
    },
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "C64": np.dtype("<c8"),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH = struct.Struct("<Q")
_METADATA, _CHUNK_BYTES = "__metadata__", 2**22


class Reader(Mapping[str, np.ndarray]):
    """Reads a tensor when it is asked for, and keeps none."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        with path.open("rb") as file:
            try:
                with safetensors.safe_open(path, "numpy"):  # It checks the header against the file.
                    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            except safetensors.SafetensorError as error:
                raise FileFormatError(f"it is damaged, or no safetensors file ({error}).") from None
            self._entries, self._start = json.loads(file.read(length)), _LENGTH.size + length
        self.metadata: dict[str, str] = self._entries.pop(_METADATA, None) or {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> np.ndarray:
        shape, dtype = self.describe(name)
        offset = self._start + self._entries[name]["data_offsets"][0]
        return np.fromfile(self.path, dtype, math.prod(shape), offset=offset).reshape(shape)

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise FileFormatError(f"{name!r} has the unsupported type {entry['dtype']}.")
        return tuple(entry["shape"]), _DTYPES[entry["dtype"]]


class Writer:
    """Collects tensors in a temporary file, since the header that lists them must come first."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._added: dict[str, tuple[np.dtype, tuple[int, ...], int]] = {}

    def add(self, name: str, x: np.ndarray) -> None:
        if name in self._added or name == _METADATA:
            raise ValueError(f"Two tensors would have the name {name!r}.")
        if x.dtype not in _NAMES:
            raise ValueError(f"Safetensors cannot hold {name!r}, which is {x.dtype}.")
        self._added[name] = (x.dtype, x.shape, self._spool.tell())
        self._spool.write(as_bytes(x))

    def chunks(self, metadata: Mapping[str, str]) -> Iterator[bytes]:
        """The file. The widest types come first, which aligns every tensor."""
        header: dict[str, Any] = {_METADATA: dict(metadata)}
        pieces, end = [], 0
        for name in sorted(self._added, key=lambda name: (-self._added[name][0].itemsize, name)):
            dtype, shape, start = self._added[name]
            size = math.prod(shape) * dtype.itemsize
            header[name] = {
                "dtype": _NAMES[dtype],
                "shape": shape,
                "data_offsets": (end, end + size),
            }
            pieces.append((start, size))
            end += size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        yield _LENGTH.pack(len(text)) + text
        for start, size in pieces:
            self._spool.seek(start)
            for done in range(0, size, _CHUNK_BYTES):
                yield self._spool.read(min(_CHUNK_BYTES, size - done))


@contextlib.contextmanager
def writer(folder: pathlib.Path) -> Iterator[Writer]:
    """Its temporary file is in `folder`, since the system's own may be held in memory."""
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot write there: the folder {folder} does not exist.")
    with tempfile.TemporaryFile(dir=folder) as spool:
        yield Writer(spool)


def as_bytes(x: np.ndarray) -> memoryview:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8).data
