"""A quantized layer is rewritten only in its model's calls. Alone it would run in float."""

from collections.abc import Callable, Iterable
from typing import Any

from flax import nnx

from qjax.nnx.subclasses import become, method_names, plain_method
from qjax.wrapping.arguments import Arguments, split
from qjax.wrapping.subject import Path


def guard(model: nnx.Module, layers: Iterable[str]) -> None:
    """Makes the modules that hold the weights of these layers refuse arrays."""
    modules = {str(Path((0, *path))): x for path, x in nnx.iter_modules(model) if path}
    for name in {layer.partition("#")[0] for layer in layers}:
        module = modules.get(name, modules.get(name.rpartition("/")[0]))
        if module is not None and not hasattr(module, "_qjax_float_class"):
            become(module, "Quantized", _guarded_members)


def unguard(nodes: Any) -> None:
    for _, node in nnx.iter_graph(nodes):
        if float_class := getattr(type(node), "_qjax_float_class", None):
            object.__setattr__(node, "__class__", float_class)


def _guarded_members(float_class: type) -> dict[str, Any]:
    methods = {name: _guarded(float_class, name) for name in method_names(float_class)}
    return methods | {"_qjax_float_class": float_class}


def _guarded(float_class: type, name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if split(Arguments(*args, **kwargs)).inputs:
            raise TypeError(
                f"This {float_class.__name__} is part of a wrapped model, and would run in float "
                "by itself. Call it from a method of that model, which is quantized too."
            )
        return plain_method(self, float_class, name)(*args, **kwargs)

    return method
