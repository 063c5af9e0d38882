"""Writing integer models to files, and reading them back. The suffix chooses the format."""

import importlib
import os
import pathlib
import uuid

from qjax.errors import FileFormatError
from qjax.integer.model import IntegerModel
from qjax.numerics.checks import check_choice

# Each is a module of this package, imported on use, with `encode` and perhaps `decode`.
_WRITABLE = (".tflite", ".safetensors")
_READABLE = (".safetensors",)


def export(
    model: IntegerModel, path: str | os.PathLike[str], *, batch_size: int | None = None
) -> None:
    """Writes `model` to a .tflite or .safetensors file, whole or not at all.

    Args:
      batch_size: the length of the inputs' first axis in the file. By default the example's.
    """
    if not isinstance(model, IntegerModel):
        raise TypeError(
            f"export takes the model that qjax.convert returned; got {type(model).__name__}. "
            "Wrap, calibrate and convert it first."
        )
    path = pathlib.Path(path)
    check_choice("suffix", path.suffix.lower(), _WRITABLE)
    model = model if batch_size is None else model.with_batch_size(batch_size)
    _write_atomically(path, importlib.import_module(path.suffix.lower(), __name__).encode(model))


def load(path: str | os.PathLike[str]) -> IntegerModel:
    """Reads a .safetensors file that `export` wrote."""
    path = pathlib.Path(path)
    check_choice("suffix", path.suffix.lower(), _READABLE)
    try:
        return importlib.import_module(path.suffix.lower(), __name__).decode(path)
    except FileFormatError as error:
        raise FileFormatError(f"Cannot load {path}: {error}") from None


def _write_atomically(path: pathlib.Path, data: bytes | bytearray) -> None:
    target = path.resolve()  # Through a symbolic link, not over it.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
