"""What a file of packed weights says about its tensors."""

import json
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from qjax.errors import FileFormatError
from qjax.files.streaming import as_bytes
from qjax.serving.views import Walk

VERSION = 1
KEY = "qjax.packed"
MAX_BYTES = 2**26
PARTS = ("data", "scale", "zero_point", "tensor_scale")


class MatrixEntry(pydantic.BaseModel, defer_build=True):
    axes: tuple[Walk, ...]
    rounding: str
    meets_codes: bool
    format: str
    inputs: pydantic.PositiveInt
    group: pydantic.PositiveInt
    per_word: pydantic.PositiveInt

    def __str__(self) -> str:
        return self.format + f" in blocks of {self.group}" * (self.group < self.inputs)


class Entry(pydantic.BaseModel, defer_build=True):
    """A variable. Its float values, if they are stored, are the tensor of the same name."""

    shape: tuple[int, ...]
    dtype: str = ""
    random_key: str = ""  # For a PRNG key, its implementation.
    path: str = ""
    matrices: tuple[MatrixEntry, ...] = ()


class Array(pydantic.BaseModel, defer_build=True):
    shape: tuple[pydantic.NonNegativeInt, ...]
    dtype: str

    @classmethod
    def like(cls, x: Any) -> Self:
        return cls(shape=x.shape, dtype=x.dtype.name)


_Number = Annotated[float, pydantic.Field(strict=True, allow_inf_nan=False)]
_Argument = Array | pydantic.StrictBool | pydantic.StrictInt | _Number | pydantic.StrictStr | None


class Probe(pydantic.BaseModel, defer_build=True):
    """The arguments of a call of a Linen module, and the parameters that it did not read."""

    args: tuple[_Argument | dict[str, _Argument], ...]
    kwargs: dict[str, _Argument | dict[str, _Argument]]
    unread: tuple[str, ...] = ()


class Description(pydantic.BaseModel, defer_build=True):
    """A reader ignores fields that it does not know, so optional ones need no new version."""

    version: int
    recipe: dict[str, Any]
    variables: dict[str, Entry]
    ranges: tuple[str, ...]
    crc32: dict[str, int]
    # The header's own account of types and shapes has no checksum.
    tensors: dict[str, Array] = {}
    # The variables' names at conversion, if layers such as adapters have been added since.
    converted: tuple[str, ...] = ()
    probe: Probe | None = None

    def to_metadata(self) -> dict[str, str]:
        text = self.model_dump_json(exclude_defaults=True)
        return {KEY: text, f"{KEY}.crc32": str(zlib.crc32(text.encode()))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        if (text := metadata.get(KEY)) is None:
            raise FileFormatError(
                "it holds no packed weights. Those come from `qjax quantize`, or from exporting a "
                "model that was converted under a recipe for XLA."
            )
        if len(text) > MAX_BYTES:
            raise FileFormatError(f"its description is larger than {MAX_BYTES} bytes.")
        try:
            if (version := json.loads(text)["version"]) == VERSION:
                if str(zlib.crc32(text.encode())) != metadata[f"{KEY}.crc32"]:
                    raise ValueError("it does not match its checksum")
                return cls.model_validate_json(text)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise FileFormatError(f"its description is damaged ({error}).") from None
        raise FileFormatError(
            f"it has format version {version!r}, and this release reads version {VERSION}. "
            "Upgrade qjax."
        )

    def note(self, name: str, x: np.ndarray) -> None:
        self.crc32[name], self.tensors[name] = zlib.crc32(as_bytes(x)), Array.like(x)

    def matches(self, name: str, x: np.ndarray) -> bool:
        if name in self.tensors and self.tensors[name] != Array.like(x):
            return False
        return zlib.crc32(as_bytes(x)) == self.crc32.get(name)
