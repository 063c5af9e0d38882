"""The class of a wrapped model: the user's own, with each method run through quantization."""

import inspect
from collections.abc import Callable
from typing import Any

from flax import nnx

from qjax.nnx.capture import apply_changes, capture, is_node
from qjax.nnx.quantizer import Quantizer
from qjax.nnx.subclasses import become, method_names, plain_method
from qjax.wrapping import calls
from qjax.wrapping.arguments import Arguments, Split, split
from qjax.wrapping.engines import computes_products
from qjax.wrapping.subject import Call, Prepared

# Arguments by which models commonly choose eval mode, with the value that does so.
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


def prepare(model: Any, method: str, given: Split) -> Prepared:
    """A call of a wrapped model, with its state and its inputs."""
    setup = quantizer_of(model).setup
    subject, state = capture(setup.float_class, [model, *given.nodes])
    call = Call(subject, setup.recipe, method, given.signature, setup.example)
    return call, state + given.keys, given.inputs


def become_wrapped(model: nnx.Module) -> None:
    become(model, "Quantized", _wrapped_members)


def _wrapped_members(float_class: type) -> dict[str, Any]:
    modes = {name: _setting_mode(float_class, name) for name in ("train", "eval")}
    return {name: _quantized(name) for name in method_names(float_class)} | modes


def _quantized(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        own, given = quantizer_of(self), split(Arguments(*args, **kwargs), is_node)
        call, state, inputs = prepare(self, name, given)
        if not (inputs or name == own.setup.example.method or computes_products(call, state)):
            return plain_method(self, own.setup.float_class, name)(*args, **kwargs)
        frozen = own.use_running_average or own.step is None
        frozen = frozen or _asks_for_eval(getattr(own.setup.float_class, name), args, kwargs)
        mode = calls.Mode(frozen, own.calibrated)
        output, changes, moved = calls.run(call, mode, state, inputs, own.read())
        if moved:
            own.write(*moved)
        apply_changes([self, *given.nodes], changes)
        return output

    method.__name__ = name
    return method


def _asks_for_eval(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if any(isinstance(arg, bool) for arg in args):
        _, *names = inspect.signature(method).parameters
        kwargs = dict(zip(names, args, strict=False)) | kwargs
    return any(kwargs.get(name) is value for name, value in _EVAL_OPTIONS.items())


def _setting_mode(float_class: Any, name: str) -> Callable[..., Any]:
    """The model's own train() or eval() may not know of the quantizer."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(float_class, name)(self, *args, **kwargs)
        leaving = bool(args) and args[0] is False  # As in train(False).
        self.qjax.use_running_average = (name == "eval") != leaving
        return result

    return method
