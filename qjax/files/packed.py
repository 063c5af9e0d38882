"""qjax's own format for packed weights: safetensors, with a description in the metadata."""

import dataclasses
import json
import pathlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pydantic
from jax.experimental import multihost_utils

from qjax.errors import FileFormatError
from qjax.files import streaming, write_atomically
from qjax.kernels.weights import layouts
from qjax.kernels.weights.matrix import Matrix
from qjax.recipe import Recipe
from qjax.serving import placement
from qjax.serving.views import Walk
from qjax.serving.weight import Form, PackedWeight

VERSION = 1
KEY = "qjax.packed"
MAX_DESCRIPTION_BYTES = 2**26
_PARTS = ("data", "scale", "zero_point", "tensor_scale")


class _Matrix(pydantic.BaseModel, defer_build=True):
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
    matrices: tuple[_Matrix, ...] = ()


class _Description(pydantic.BaseModel, defer_build=True):
    version: int
    recipe: dict[str, Any]
    variables: dict[str, Entry]
    ranges: tuple[str, ...]
    crc32: dict[str, int]
    # The variables' names at conversion, if layers such as adapters have been added since.
    converted: tuple[str, ...] = ()


def write(
    path: pathlib.Path,
    recipe: Recipe,
    values: Iterable[tuple[str, Any]],
    ranges: Mapping[str, Any],
    converted: Iterable[str] = (),
) -> None:
    """Holds one of `values` at a time. Each process must call it, and the first one writes."""
    entries, checksums = {}, {}
    with streaming.writer(path.resolve().parent) as file:

        def add(name: str, x: Any) -> None:
            if x is not None:
                file.add(name, x := _on_host(x))
                checksums[name] = zlib.crc32(streaming.as_bytes(x))

        for name, x in values:
            if isinstance(x, PackedWeight):
                matrices = [*map(_as_in_files, x.matrices)]
                entries[name] = _entry(x, matrices)
                add(name, x.values)
                for index, m in enumerate(matrices):
                    for part in _PARTS:
                        add(f"{name}:{index}:{part}", getattr(m, part))
            elif isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                entries[name] = Entry(shape=x.shape, random_key=str(jax.random.key_impl(x)))
                add(name, jax.random.key_data(x))
            else:
                entries[name] = Entry(shape=np.shape(x))
                add(name, x)
        for name, x in ranges.items():
            add(f"{name}:range", x)
        rules = recipe.model_dump(mode="json", exclude_unset=True)
        text = _Description(
            version=VERSION,
            recipe=rules,
            variables=entries,
            ranges=(*ranges,),
            crc32=checksums,
            converted=(*sorted(converted),),
        ).model_dump_json(exclude_defaults=True)
        if jax.process_index() == 0:
            write_atomically({path: file.chunks({KEY: text, f"{KEY}.crc32": _checksum(text)})})


class PackedFile:
    """Attributes:
    variables: what it holds, by name.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self._file = streaming.Reader(path)
        if (text := self._file.metadata.get(KEY)) is None:
            raise FileFormatError(
                "it holds no packed weights. Those come from `qjax quantize`, or from exporting a "
                "model that was converted under a recipe for XLA."
            )
        if len(text) > MAX_DESCRIPTION_BYTES:
            raise FileFormatError(f"its description is larger than {MAX_DESCRIPTION_BYTES} bytes.")
        try:
            if (version := json.loads(text)["version"]) != VERSION:
                raise FileFormatError(
                    f"it has format version {version!r}, and this release reads version "
                    f"{VERSION}. Upgrade qjax."
                )
            if _checksum(text) != self._file.metadata[f"{KEY}.crc32"]:
                raise ValueError("it does not match its checksum")
            self._description = _Description.model_validate_json(text)
            self.recipe = Recipe.model_validate(self._description.recipe)
        except FileFormatError:
            raise
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise FileFormatError(f"its description is damaged ({error}).") from None
        self.variables = self._description.variables
        self.converted = frozenset(self._description.converted)

    def ranges(self) -> dict[str, jax.Array]:
        return {
            name: jax.device_put(self._read(f"{name}:range")) for name in self._description.ranges
        }

    def value(self, name: str, sharding: Any = None) -> Any:
        """Each device gets only its own piece."""
        entry = self.variables[name]
        if entry.random_key:
            key = jax.random.wrap_key_data(self._read(name), impl=entry.random_key)
            return jax.device_put(key, sharding)
        if not entry.matrices:
            return _on_devices(self._read(name), sharding)
        weight = self.on_host(name)
        matrices = []
        for m, form in zip(weight.matrices, weight.forms, strict=True):
            shardings = placement.shardings(m, form, weight.shape, sharding)
            m = jax.tree.map(_on_devices, m, shardings)
            matrices.append(placement.placed(m, form, weight.shape, sharding))
        values = None if weight.values is None else _on_devices(weight.values, sharding)
        return dataclasses.replace(weight, matrices=tuple(matrices), values=values)

    def on_host(self, name: str) -> PackedWeight:
        entry, matrices = self.variables[name], []
        for index, m in enumerate(entry.matrices):
            arrays = (self._read_if_listed(f"{name}:{index}:{part}") for part in _PARTS)
            matrices.append(Matrix(*arrays, m.format, m.inputs, m.group, m.per_word, False))  # type: ignore[call-arg, arg-type]
        forms = tuple(Form(m.axes, m.rounding, m.meets_codes) for m in entry.matrices)
        values = self._read_if_listed(name)
        try:
            dtype = jax.numpy.dtype(entry.dtype)
            weight = PackedWeight(tuple(matrices), values, forms, entry.path, entry.shape, dtype)
            jax.eval_shape(PackedWeight.dequantize, dataclasses.replace(weight, path=""))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise FileFormatError(f"{name!r} does not fit its description ({error}).") from None
        return weight

    def _read_if_listed(self, name: str) -> Any:
        return self._read(name) if name in self._description.crc32 else None

    def _read(self, name: str) -> Any:
        x = self._file.get(name)
        if x is None or zlib.crc32(streaming.as_bytes(x)) != self._description.crc32.get(name):
            raise FileFormatError(f"it is damaged: {name!r} does not match its checksum.")
        return x


def _entry(weight: PackedWeight, matrices: list[Matrix]) -> Entry:
    described = tuple(
        _Matrix(
            **form._asdict(), format=m.format, inputs=m.inputs, group=m.group, per_word=m.per_word
        )
        for form, m in zip(weight.forms, matrices, strict=True)
    )
    return Entry(shape=weight.shape, dtype=weight.dtype.name, path=weight.path, matrices=described)


def _as_in_files(m: Matrix) -> Matrix:
    if not m.by_output:
        return m
    with placement.automatic(getattr(m.data, "sharding", None)):
        return layouts.in_words(jax.tree.map(placement.left_to_xla, m))


def _on_host(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def _on_devices(x: Any, sharding: Any) -> jax.Array:
    if sharding is None:
        return jax.device_put(x)
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))
