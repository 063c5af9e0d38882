"""Writing integer models to files, and reading them back. The suffix chooses the format.

Each format is the module of this package that has its suffix for a name, imported on use. It has:
  encode(model, name): the contents by suffix of the files to write; `name` is their stem.
  SUPPORT: the ops that it can hold, each with its constraints in words, if any.
  decode(path), if it can be read.
  inexact(model), if some imported ops can come out differently in it.

Packed weights have a format of their own, in `packed`.
"""

import contextlib
import importlib
import os
import pathlib
import types
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping

from qjax.errors import FileFormatError
from qjax.files.constant import StoredConstant
from qjax.integer.model import IntegerModel
from qjax.numerics.checks import check_choice

WRITABLE = (".tflite", ".tosa", ".onnx", ".c", ".mlir", ".safetensors")
READABLE = (".tflite", ".safetensors")


def export(
    model: IntegerModel,
    path: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    target: str | None = None,
) -> None:
    """`qjax.export`, for an integer model."""
    if not isinstance(model, IntegerModel):
        raise TypeError(
            f"export takes the model that qjax.convert returned; got {type(model).__name__}. "
            "Wrap, calibrate and convert it first."
        )
    path = pathlib.Path(path)
    suffix = path.suffix.lower()
    writer = format_module(suffix, WRITABLE)
    model = model if batch_size is None else model.with_batch_size(batch_size)
    model = model if suffix == ".safetensors" else model.with_int8_codes()
    if target is None:
        contents = writer.encode(model, path.stem)
    else:
        contents = importlib.import_module(".ethos_u", __name__).encode(model, suffix, target)
    write_atomically({path if s == suffix else path.with_suffix(s): c for s, c in contents.items()})


def load(path: str | os.PathLike[str]) -> IntegerModel:
    """`qjax.load`, for an integer model."""
    path = pathlib.Path(path)
    with naming(path):
        return format_module(path.suffix.lower(), READABLE).decode(path)


def read_constants(path: str | os.PathLike[str]) -> dict[str, StoredConstant]:
    """The numeric constants of any .tflite file by name, whether or not `load` can run it."""
    path = pathlib.Path(path)
    with naming(path):
        return format_module(path.suffix.lower(), [".tflite"]).read_constants(path)


def inexact(model: IntegerModel, suffix: str) -> dict[str, str]:
    """The nodes whose bits are not guaranteed in a format, each with its bound.

    There are none in a model that qjax trained.
    """
    return getattr(format_module(suffix), "inexact", lambda model: {})(model)


@contextlib.contextmanager
def naming(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except FileFormatError as error:
        raise FileFormatError(f"Cannot load {path}: {error}") from None


def format_module(suffix: str, choices: Collection[str] = WRITABLE) -> types.ModuleType:
    check_choice("suffix", suffix, choices)
    return importlib.import_module(suffix, __name__)


def write_atomically(files: Mapping[pathlib.Path, bytes | bytearray | Iterable[bytes]]) -> None:
    """No file is replaced before all are written in full."""
    partials = {}
    try:
        for path, contents in files.items():
            target = path.resolve()  # Through a symbolic link, not over it.
            if not target.parent.is_dir():
                raise FileNotFoundError(
                    f"Cannot write {path}: the folder {path.parent} does not exist."
                )
            if target.is_dir():
                raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
            partials[target] = target.with_name(f".{uuid.uuid4().hex}.partial")
            with partials[target].open("xb") as file:
                file.writelines([contents] if isinstance(contents, bytes | bytearray) else contents)
                file.flush()
                os.fsync(file.fileno())
        for target, partial in partials.items():
            partial.replace(target)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
