"""Moving a module into a subclass of its own class, whose methods are replaced."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

Members = Callable[[type], dict[str, Any]]  # For a float class, its subclass's methods by name.


def become(model: nnx.Module, prefix: str, members: Members) -> None:
    """Moves a float model into a subclass of its own class, which has these members."""
    is_pytree = not jax.tree_util.all_leaves([model])
    object.__setattr__(model, "__class__", _subclass(type(model), is_pytree, prefix, members))


def plain_method(model: nnx.Module, float_class: type, name: str) -> Callable[..., Any]:
    """For one with no inputs and no products, such as one that sets up a cache."""
    return inspect.getattr_static(float_class, name).__get__(model, float_class)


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
def _subclass(float_class: type, is_pytree: bool, prefix: str, members: Members) -> type:
    return types.new_class(
        prefix + float_class.__name__,
        (float_class,),
        {"pytree": is_pytree},
        lambda namespace: namespace.update(members(float_class), __module__=float_class.__module__),
    )
