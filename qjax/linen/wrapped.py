"""The class of a wrapped Linen model: the user's own, with each method run through quantization."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from flax.core import FrozenDict, unfreeze

from qjax.linen.capture import COLLECTION, capture, fields_of
from qjax.recipe import Recipe
from qjax.wrapping import calls, engines
from qjax.wrapping.arguments import Arguments, split
from qjax.wrapping.calls import QuantizerState
from qjax.wrapping.subject import Call, Changes, Example, Prepared


@dataclasses.dataclass(frozen=True)
class Setup:
    """What `wrap` was given."""

    float_class: type
    recipe: Recipe
    example: Example | None
    eval_model: nn.Module | None = dataclasses.field(hash=False)


def setup_of(model: Any) -> Setup:
    if not isinstance(found := getattr(type(model), "_qjax", None), Setup):
        raise TypeError(
            f"Expected the model that qjax.linen.wrap returned; got {type(model).__name__}."
        )
    return found


def as_class(model: nn.Module, cls: type) -> Any:
    twin = copy.copy(model)
    object.__setattr__(twin, "__class__", cls)
    return twin


def prepare(
    model: nn.Module,
    variables: Mapping[str, Any],
    method: str,
    arguments: Arguments,
    rngs: Mapping[str, Any] = FrozenDict(),
    mutable: Any = False,
) -> Prepared:
    """A call of a wrapped model, with its state and its inputs."""
    setup, given = setup_of(model), split(arguments)
    if model.scope is not None:
        _check_owns_its_layers(model)
    module = as_class(model if model.scope is None else model.unbind()[0], setup.float_class)
    subject, state = capture((module, setup.eval_model or module), variables, rngs, mutable)
    call = Call(subject, setup.recipe, method, given.signature, setup.example)
    return call, state + given.keys, given.inputs


def prepare_freely(
    model: nn.Module, variables: Mapping[str, Any], method: str, arguments: Arguments
) -> Prepared:
    """A call whose changes are thrown away, so it may change anything and use any stream."""
    return prepare(
        model, variables, method, arguments, {"params": jax.random.key(0)}, nn.DenyList("params")
    )


def quantizer_state(variables: Mapping[str, Any]) -> QuantizerState:
    own = variables.get(COLLECTION, {})
    return QuantizerState(
        dict(unfreeze(own.get("ranges", {}))), own.get("step", jnp.zeros((), jnp.int32))
    )


@functools.cache
def wrapped_class(setup: Setup) -> type:
    base: Any = setup.float_class
    cls: Any = type(base.__name__, (base,), {"__module__": base.__module__})
    fields = {field.name for field in dataclasses.fields(base)}
    for name, _ in inspect.getmembers_static(base, inspect.isfunction):
        public = name == "__call__" or not name.startswith("_")
        if public and name not in fields and name not in dir(nn.Module):
            setattr(cls, name, _quantized(name))

    def by_name(verb: str) -> Callable[..., Any]:
        """`method=Model.encode` would call the float function."""

        def run(self: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
            name = getattr(method, "__name__", "")
            own = name and getattr(base, name, None) is getattr(method, "__func__", method)
            return getattr(base, verb)(self, *args, method=name if own else method, **kwargs)

        return run

    cls._qjax, cls.apply, cls.init_with_output = (
        setup,
        by_name("apply"),
        by_name("init_with_output"),
    )
    return cls


def _quantized(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(*args, **kwargs)
        bound = self.scope is not None
        if not bound or self.is_initializing() or not _has_work(self, name, arguments):
            with _in_float(self):
                output = getattr(self, name)(*args, **kwargs)
            if bound and self.is_initializing() and _has_work(self, name, arguments):
                _add_ranges(self, name, arguments)
            return output

        rngs = {stream: _key(self, stream) for stream in self.scope.rngs}
        call, state, inputs = prepare(
            self, self.variables, name, arguments, rngs, self.scope.mutable
        )
        quantizer = quantizer_state(self.variables)
        frozen = not self.is_mutable_collection(COLLECTION)
        mode = calls.Mode(frozen, check_recipe=name == "__call__")
        output, changes, moved = calls.run(call, mode, state, inputs, quantizer)
        _apply_changes(self, changes)
        if moved and (moved.ranges or call.recipe.start_step):
            _store(self, QuantizerState(quantizer.ranges | moved.ranges, moved.step))
        return output

    method.__name__ = name
    return method


def _key(model: Any, stream: str) -> jax.Array:
    """A model's first call gets the caller's own key, so that it draws what the float one does."""
    is_first = not model.scope.path and not model.scope.rng_counters[stream]
    if not is_first:
        return model.make_rng(stream)
    model.scope.rng_counters[stream] += 1
    return model.scope.rngs[stream].as_jax_rng()


def _has_work(model: Any, name: str, arguments: Arguments) -> bool:
    if split(arguments).inputs:
        return True
    return engines.computes_products(*prepare_freely(model, model.variables, name, arguments)[:2])


def _check_owns_its_layers(model: Any) -> None:
    for layer in jax.tree.leaves(fields_of(model)):
        scope = getattr(layer, "scope", None) if isinstance(layer, nn.Module) else None
        if scope is not None and scope.path[: len(model.scope.path)] != model.scope.path:
            raise TypeError(
                f"The variables of {layer.name!r} belong to the module that created it, not to "
                f"the wrapped {model.name!r}. Wrap that module, or wrap {layer.name!r} itself."
            )


@contextlib.contextmanager
def _in_float(model: Any) -> Iterator[None]:
    cls = type(model)
    object.__setattr__(model, "__class__", setup_of(model).float_class)
    try:
        yield
    finally:
        object.__setattr__(model, "__class__", cls)


def _add_ranges(model: Any, name: str, arguments: Arguments) -> None:
    """In `init`, the example is no data: the ranges start empty."""
    # With the cache that it has just made, the same call would count as a step of decoding.
    variables = {key: tree for key, tree in model.variables.items() if key != "cache"}
    call, state, inputs = prepare_freely(model, variables, name, arguments)
    engine, old = engines.engine_for(call, state, inputs), quantizer_state(model.variables)
    if name == "__call__":
        engines.check_recipe_fits(call, [engine])
    if engine.range_shapes or call.recipe.start_step:
        _store(model, old._replace(ranges=old.ranges | calls.ranges_for(engine, old.ranges, False)))
    if steps := calls.initial_steps(engine.learned):
        model.scope.put_variable("params", COLLECTION, steps)


def _store(model: Any, state: QuantizerState) -> None:
    if model.is_mutable_collection(COLLECTION):
        for key, value in state._asdict().items():
            model.scope.put_variable(COLLECTION, key, value)


def _apply_changes(model: Any, changes: Changes) -> None:
    nested = traverse_util.unflatten_dict({path.parts: new for path, new in changes})
    for collection, variables in nested.items():
        for name, value in variables.items():
            model.scope.put_variable(collection, name, value)
