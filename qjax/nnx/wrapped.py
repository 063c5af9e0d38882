"""The class of a wrapped model: the user's own, with each method run through quantization."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from qjax.nnx.capture import apply_changes, capture, is_node
from qjax.nnx.quantizer import Quantizer
from qjax.wrapping import calls
from qjax.wrapping.arguments import Arguments, Split, split
from qjax.wrapping.engines import computes_products
from qjax.wrapping.subject import Call

# Keyword arguments by which models commonly choose eval mode, with the value that does so.
_EVAL_OPTIONS = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}


def quantizer_of(model: Any) -> Quantizer:
    if not isinstance(found := getattr(model, "qjax", None), Quantizer):
        raise TypeError(f"Expected the model that qjax.wrap returned; got {type(model).__name__}.")
    return found


def prepare(model: Any, method: str, given: Split) -> tuple[Call, list[Any], list[Any]]:
    """A call of a wrapped model, with its state and its inputs."""
    setup = quantizer_of(model).setup
    subject, state = capture(setup.float_class, [model, *given.nodes])
    call = Call(subject, setup.recipe, method, given.signature, setup.example)
    return call, state + given.keys, given.inputs


def become_wrapped(model: nnx.Module) -> None:
    is_pytree = not jax.tree_util.all_leaves([model])
    object.__setattr__(model, "__class__", _wrapped_class(type(model), is_pytree))


def method_names(float_class: type) -> list[str]:
    """The methods that the user wrote, and may call from outside."""
    return [
        name
        for name, member in inspect.getmembers_static(float_class, callable)
        if (name == "__call__" or not name.startswith("_"))
        and hasattr(member, "__get__")
        and not isinstance(member, staticmethod | type)
        and name != "set_view"
        and name not in dir(nnx.Module)
    ]


@functools.cache
def _wrapped_class(float_class: type, is_pytree: bool) -> type:
    members: dict[str, Any] = {name: _quantized(name) for name in method_names(float_class)}
    members |= {name: _setting_mode(float_class, name) for name in ("train", "eval")}
    members["__module__"] = float_class.__module__
    return types.new_class(
        f"Quantized{float_class.__name__}",
        (float_class,),
        {"pytree": is_pytree},
        lambda namespace: namespace.update(members),
    )


def _quantized(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        own, given = quantizer_of(self), split(Arguments(*args, **kwargs), is_node)
        call, state, inputs = prepare(self, name, given)
        if not (inputs or name == own.setup.example.method or computes_products(call, state)):
            return _call_in_float(self, name, args, kwargs)
        frozen = own.use_running_average or own.step is None or _asks_for_eval(kwargs)
        mode = calls.Mode(frozen, own.calibrated)
        output, changes, moved = calls.run(call, mode, state, inputs, own.read())
        if moved:
            own.write(*moved)
        apply_changes([self, *given.nodes], changes)
        return output

    method.__name__ = name
    return method


def _call_in_float(model: Any, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """A method with no inputs and no products, such as one that sets up a cache."""
    float_class = quantizer_of(model).setup.float_class
    return inspect.getattr_static(float_class, name).__get__(model, float_class)(*args, **kwargs)


def _asks_for_eval(kwargs: Mapping[str, Any]) -> bool:
    return any(kwargs.get(name) is value for name, value in _EVAL_OPTIONS.items())


def _setting_mode(float_class: Any, name: str) -> Callable[..., Any]:
    """The model's own train() or eval() may not know of the quantizer."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(float_class, name)(self, *args, **kwargs)
        leaving = bool(args) and args[0] is False  # As in train(False).
        self.qjax.use_running_average = (name == "eval") != leaving
        return result

    return method
