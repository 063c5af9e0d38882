"""`export` and `load`, for integer models and for models with packed weights."""

import inspect
import os
import pathlib
from typing import Any

from flax import nnx

from qjax import files
from qjax.files import packed
from qjax.linen.converted import ConvertedModule
from qjax.nnx.converted import Conversion, value_of
from qjax.saving import probes
from qjax.saving.loader import Loader
from qjax.saving.names import RECORDS, name_of, named
from qjax.wrapping.serving import ConvertedFunction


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
        flat = nnx.to_flat_state(nnx.state(model, nnx.Not(RECORDS)))
        values = [pair for at, x in flat if at[0] != "qjax" for pair in named(value_of(x), at)]
        recipe, ranges = own.recipe, own.read()
        if any(name_of(at) not in own.paths for at, _ in flat if at[0] != "qjax"):
            converted = own.paths
    elif isinstance(model, ConvertedModule):
        values, recipe, ranges = named(model.variables), model.recipe, model.ranges
    elif isinstance(model, ConvertedFunction):
        values, recipe, ranges = named(model.params), model.transformed.recipe, model.ranges
    else:
        return files.export(model, path, batch_size=batch_size, target=target)
    path = pathlib.Path(path)
    if path.suffix.lower() != ".safetensors" or batch_size is not None or target is not None:
        raise ValueError(
            "A model under a recipe for XLA is exported to .safetensors, with no batch size or "
            'target. For devices, wrap it with an integer recipe such as "int8".'
        )
    probe = probes.probe_of(model) if isinstance(model, ConvertedModule) else None
    return packed.write(path, recipe, values, ranges, converted, probe)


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
        return Loader(packed.PackedFile(path)).load(model, variables)
