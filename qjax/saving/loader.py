"""Filling a float model's structure from a file of packed weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util

from qjax.files import packed
from qjax.linen import capture
from qjax.linen.converted import ConvertedModule
from qjax.linen.verbs import wrap
from qjax.nnx.converted import assembled, value_of
from qjax.saving import probes
from qjax.saving.names import RECORDS, name_of, named
from qjax.serving.placement import sharding_of
from qjax.wrapping.functions import transform
from qjax.wrapping.serving import ConvertedFunction


class Loader:
    def __init__(self, file: packed.PackedFile) -> None:
        self._file = file
        # PyTorch joins names with dots, and Flax with slashes.
        self._by_slashes = {name.replace(".", "/"): name for name in file.variables}
        self._unused = set(file.variables)

    def load(self, model: Any, variables: Any) -> Any:
        recipe, ranges = self._file.recipe, self._file.ranges()
        if isinstance(model, nnx.Module):
            loaded = assembled(model, self._of_variable, recipe, ranges)
            loaded.qjax.paths = self._file.converted or loaded.qjax.paths
        elif isinstance(model, linen.Module):
            loaded = self._linen(model, variables, ranges)
        else:
            loaded = ConvertedFunction(self._tree(variables), ranges, transform(model, recipe))
        if self._unused:
            raise ValueError(f"The file has {min(self._unused)!r}, which the model does not have.")
        return loaded

    def _linen(self, model: linen.Module, variables: Any, ranges: Any) -> ConvertedModule:
        if variables is not None:
            variables = {k: v for k, v in variables.items() if k not in capture.RECORDS}
        probe = self._file.probe if variables is None else None
        example = [probes.arguments_of(probe)] if probe else []
        wrapped = wrap(model, self._file.recipe, *example)
        loaded = ConvertedModule(self._tree(variables), ranges, wrapped)
        if probe:
            probes.check_fits(loaded, probe)
        return loaded

    def _tree(self, like: Any, at: tuple[Any, ...] = ()) -> Any:
        if like is None and not at:
            self._unused.clear()
            flat = {name: self._file.value(name) for name in self._file.variables}
            return traverse_util.unflatten_dict(flat, "/")
        return jax.tree.unflatten(
            jax.tree.structure(like), [self._value(*x) for x in named(like, at)]
        )

    def _of_variable(self, at: tuple[Any, ...], variable: Any) -> Any:
        value = value_of(variable)
        lacking = isinstance(variable, nnx.RngState) and name_of(at) not in self._file.variables
        if lacking or isinstance(variable, RECORDS):
            return jax.tree.map(_blank, value)
        return self._tree(value, at)

    def _value(self, name: str, like: Any) -> Any:
        stored = name if name in self._file.variables else self._by_slashes.get(name)
        if stored is None:
            raise ValueError(f"The model has {name!r}, which the file does not have.")
        if (shape := self._file.variables[stored].shape) != np.shape(like):
            raise ValueError(f"{name!r} is {np.shape(like)} in the model and {shape} in the file.")
        self._unused.discard(stored)
        value = self._file.value(stored, _sharding(like))
        return value.item() if isinstance(like, int | float) else value


def _sharding(like: Any) -> Any:
    sharding = sharding_of(like)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()  # An abstract model names axes, and no devices.
        return None if mesh.empty else jax.NamedSharding(mesh, sharding.spec)  # type: ignore[union-attr]
    return sharding


def _blank(x: Any) -> Any:
    if not isinstance(x, jax.ShapeDtypeStruct):
        return x
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), x.shape)
    return jnp.zeros(x.shape, x.dtype, device=_sharding(x))
