"""Exported C, compiled by the system's `cc` and loaded into this process."""

import ctypes
import dataclasses
import pathlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

import numpy as np

from qjax.errors import FileFormatError
from qjax.runtimes.base import Run, Runtime

_PORT = re.compile(
    r"^#define (\w+)_OFFSET (\d+)\n.*\n#define \1_SHAPE \{([\d, ]*)\}\n.*_TYPE (int\d+)_t$",
    flags=re.MULTILINE,
)


@dataclasses.dataclass(frozen=True)
class Port:
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def view(self, arena: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, arena, self.offset)


@dataclasses.dataclass(frozen=True)
class Header:
    """What a header states."""

    prefix: str
    arena_bytes: int
    inputs: list[Port]
    outputs: list[Port]


def read_header(path: pathlib.Path) -> Header:
    text = path.read_text("ascii", errors="replace")
    function = re.search(r"^void (\w+)_run\(", text, re.MULTILINE)
    size = re.search(r"^#define \w+_ARENA_BYTES (\d+)$", text, re.MULTILINE)
    if not function or not size:
        raise FileFormatError(f"{path} is not a header that qjax.export wrote.")
    header = Header(function[1], int(size[1]), [], [])
    for macro, offset, shape, dtype in _PORT.findall(text):
        is_input = macro.startswith(f"{header.prefix.upper()}_INPUT")
        ports = header.inputs if is_input else header.outputs
        ports.append(Port(int(offset), tuple(map(int, re.findall(r"\d+", shape))), dtype))
    return header


def open_c(path: pathlib.Path, flags: Sequence[str] = ("-O2",)) -> Run:
    """Compiles the source and runs its code: open only files that you trust."""
    header = read_header(path.with_suffix(".h"))
    function = _compile(path, flags)[f"{header.prefix}_run"]
    function.argtypes, function.restype = [ctypes.c_void_p], None

    def run(*codes: np.ndarray) -> list[np.ndarray]:
        arena = np.zeros(header.arena_bytes, np.int8)
        given, expected = [np.shape(x) for x in codes], [port.shape for port in header.inputs]
        if given != expected:
            raise ValueError(f"{path} takes inputs of shape {expected}; got {given}.")
        for port, x in zip(header.inputs, codes, strict=True):
            np.copyto(port.view(arena), x, casting="no")
        function(arena.ctypes.data)
        return [port.view(arena).copy() for port in header.outputs]

    return run


def _compile(path: pathlib.Path, flags: Sequence[str]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = pathlib.Path(folder, "model.so")
        options = ["-std=c99", *flags, "-shared", "-fPIC", "-o", str(library), "-x", "c"]
        done = subprocess.run(["cc", *options, path.absolute()], capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(
                f"cc failed on {path}:\n{done.stderr[:2000].decode(errors='replace')}"
            )
        return ctypes.CDLL(str(library))


RUNTIMES = (
    Runtime("C", ".c", lambda: bool(shutil.which("cc")), open_c, "install a C compiler as `cc`"),
)
