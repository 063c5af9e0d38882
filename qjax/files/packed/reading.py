"""Reading packed weights, one tensor at a time."""

import dataclasses
import pathlib
from typing import Any

import jax
import pydantic

from qjax.errors import FileFormatError
from qjax.files import streaming
from qjax.files.packed.description import KEY, PARTS, Description
from qjax.kernels.weights.matrix import Matrix
from qjax.recipe import Recipe
from qjax.serving import placement
from qjax.serving.weight import Form, PackedWeight


def holds_packed_weights(path: pathlib.Path) -> bool:
    return KEY in streaming.Reader(path).metadata


class PackedFile:
    """Its `variables` list what it holds, by name."""

    def __init__(self, path: pathlib.Path) -> None:
        self._file = streaming.Reader(path)
        self._description = Description.from_metadata(self._file.metadata)
        try:
            self.recipe = Recipe.model_validate(self._description.recipe)
        except pydantic.ValidationError as error:
            raise FileFormatError(f"this release cannot read its recipe ({error}).") from None
        self.variables, self.probe = self._description.variables, self._description.probe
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
            arrays = (self._read_if_listed(f"{name}:{index}:{part}") for part in PARTS)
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
        if x is None or not self._description.matches(name, x):
            raise FileFormatError(f"it is damaged: {name!r} does not match its checksum.")
        return x


def _on_devices(x: Any, sharding: Any) -> jax.Array:
    if sharding is None:
        return jax.device_put(x)
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
