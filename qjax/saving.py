"""`export` and `load`, for integer models and for models with packed weights."""

import functools
import inspect
import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util

from qjax import files
from qjax.files import packed
from qjax.linen.converted import ConvertedModule
from qjax.linen.verbs import wrap
from qjax.nnx.converted import Conversion, assembled, value_of
from qjax.serving.weight import is_packed
from qjax.wrapping.functions import transform
from qjax.wrapping.serving import ConvertedFunction

# What a model notes down about its inputs is no part of its file.
_RECORDS = (nnx.Cache, nnx.Intermediate)
_RECORD_COLLECTIONS = ("cache", "intermediates")


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    target: str | None = None,
) -> None:
    """Writes what `convert` returned in the format of the path's suffix, whole or not at all.

    A model that was converted under a recipe for XLA goes to .safetensors, and has no options.

    Args:
      batch_size: the length of the inputs' first axis in the file. By default the example's.
      target: an NPU, such as "ethos-u55". It is an error if an op would not run on it.
    """
    converted: frozenset[str] = frozenset()
    if isinstance(own := getattr(model, "qjax", None), Conversion):
        flat = nnx.to_flat_state(nnx.state(model, nnx.Not(_RECORDS)))
        values = [pair for at, x in flat if at[0] != "qjax" for pair in _named(value_of(x), at)]
        recipe, ranges = own.recipe, own.read()
        if any(_name(at) not in own.paths for at, _ in flat if at[0] != "qjax"):
            converted = own.paths
    elif isinstance(model, ConvertedModule):
        values, recipe, ranges = _named(model.variables), model.recipe, model.ranges
    elif isinstance(model, ConvertedFunction):
        values, recipe, ranges = _named(model.params), model.transformed.recipe, model.ranges
    else:
        return files.export(model, path, batch_size=batch_size, target=target)
    path = pathlib.Path(path)
    if path.suffix.lower() != ".safetensors" or batch_size is not None or target is not None:
        raise ValueError(
            "A model under a recipe for XLA is exported to .safetensors, with no batch size or "
            'target. For devices, wrap it with an integer recipe such as "int8".'
        )
    return packed.write(path, recipe, values, ranges, converted)


def load(path: str | os.PathLike[str], model: Any = None, variables: Any = None) -> Any:
    """Reads a .safetensors file that qjax wrote, or any tool's int8 .tflite file.

    Args:
      model: for packed weights, the float model, since their file holds no code. An NNX model,
        which may be abstract; a Linen module; or a function that `transform` takes.
      variables: those of a Linen module or a function, which may be abstract. They give the
        structure, by default nested dictionaries, and the shardings. An NNX model has its own.
    """
    if model is None:
        return files.load(path)
    if not callable(model) and not isinstance(model, nnx.Module):
        raise TypeError(f"load takes a float model or a function; got {type(model).__name__}.")
    if isinstance(model, type) or (
        inspect.isfunction(model) and not inspect.signature(model).parameters
    ):
        raise TypeError("load takes the model, not what builds it. Pass nnx.eval_shape(build).")
    if hasattr(model, "qjax") or hasattr(model, "_qjax"):
        raise TypeError("load takes the float model, not a wrapped or converted one.")
    with files.naming(path := pathlib.Path(path)):
        return _Loader(packed.PackedFile(path)).load(model, variables)


class _Loader:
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
            if variables is not None:
                variables = {k: v for k, v in variables.items() if k not in _RECORD_COLLECTIONS}
            loaded = ConvertedModule(self._tree(variables), ranges, wrap(model, recipe))
        else:
            loaded = ConvertedFunction(self._tree(variables), ranges, transform(model, recipe))
        if self._unused:
            raise ValueError(f"The file has {min(self._unused)!r}, which the model does not have.")
        return loaded

    def _tree(self, like: Any, at: tuple[Any, ...] = ()) -> Any:
        if like is None and not at:
            self._unused.clear()
            flat = {name: self._file.value(name) for name in self._file.variables}
            return traverse_util.unflatten_dict(flat, "/")
        return jax.tree.unflatten(
            jax.tree.structure(like), [self._value(*x) for x in _named(like, at)]
        )

    def _of_variable(self, at: tuple[Any, ...], variable: Any) -> Any:
        value = value_of(variable)
        lacking = isinstance(variable, nnx.RngState) and _name(at) not in self._file.variables
        if lacking or isinstance(variable, _RECORDS):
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


def _named(tree: Any, at: tuple[Any, ...] = ()) -> list[tuple[str, Any]]:
    """The leaves, under the same names whether or not Linen has boxed them."""
    keystr = functools.partial(jax.tree_util.keystr, simple=True)

    def is_leaf(x: Any) -> bool:
        return is_packed(x) or isinstance(x, linen.meta.AxisMetadata)

    return [
        (_name((*at, *(keystr((key,)) for key in keys))), leaf)
        for keys, x in jax.tree.leaves_with_path(tree, is_leaf)
        for leaf in jax.tree.leaves(x, is_packed)
    ]


def _name(at: tuple[Any, ...]) -> str:
    return "/".join(map(str, at)) or "params"


def _sharding(like: Any) -> Any:
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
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
