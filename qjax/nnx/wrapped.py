"""`wrap`: a copy of an NNX model whose calls run through quantization."""

import functools
import inspect
import os
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import lax

from qjax.integer.schedule import schedule
from qjax.integer.simulation import Simulation
from qjax.nnx import arguments, quantizer
from qjax.nnx.capture import Capture, Setup, capture
from qjax.nnx.quantizer import Quantizer, Ranges
from qjax.recipe import Recipe

Model = TypeVar("Model", bound=nnx.Module)
_MODE_ATTRIBUTES = ("deterministic", "use_running_average")


def wrap(
    model: Model, recipe: str | os.PathLike[str] | Recipe, *example: Any, **options: Any
) -> Model:
    """A quantized copy of `model`, in the same mode. `model` itself is untouched.

    The copy has the model's state under the same paths, and its ranges under `qjax`.

    Args:
      recipe: a preset name such as "int8", the path of a YAML file, or a `Recipe`.
      example: the model's inputs, as arrays or `jax.ShapeDtypeStruct`s, one by one or in a tuple.
      options: keyword arguments for the model, with the values that they have in eval mode.
    """
    if not isinstance(model, nnx.Module) or not callable(model):
        raise TypeError(f"wrap takes an nnx.Module that can be called; got {type(model).__name__}.")
    if hasattr(model, "qjax"):
        raise TypeError(
            "The model is wrapped already, or has an attribute named `qjax` of its own."
        )
    given = arguments.split(spread(example[0]) if len(example) == 1 else example, options)
    shapes = tuple(
        jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in given.inputs
    )
    setup = Setup(type(model), Recipe.load(recipe), given.signature, shapes)
    captured, state = capture(setup, model)
    graph = captured.lift(state, shapes).graph
    setup.recipe.check_all_rules_apply([node.name for node in graph.nodes if node.op.has_range])

    # With arrays of its own, the copy can be donated to a training step and leave `model` whole.
    graphdef, variables = nnx.split(model)
    copy = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, variables)
    wrapped: Any = nnx.merge(graphdef, copy)
    is_pytree = not jax.tree_util.all_leaves([model])
    object.__setattr__(wrapped, "__class__", _wrapped_class(type(model), is_pytree))
    wrapped.qjax = Quantizer(setup, graph.range_names, _is_in_eval_mode(model))
    return wrapped


def spread(batch: Any) -> tuple[Any, ...]:
    """A plain tuple stands for several arguments."""
    return batch if type(batch) is tuple else (batch,)


def quantizer_of(model: Any) -> Quantizer:
    if not isinstance(found := getattr(model, "qjax", None), Quantizer):
        raise TypeError(f"Expected the model that qjax.wrap returned; got {type(model).__name__}.")
    return found


def check_inputs(setup: Setup, given: arguments.Arguments) -> None:
    ranks, expected = ([len(x.shape) for x in part] for part in (given.inputs, setup.example))
    if given.signature.input_tree != setup.signature.input_tree or ranks != expected:
        wrapped_with, got = (
            signature.input_tree.unflatten(list(x.shape) for x in inputs)
            for signature, inputs in ((setup.signature, setup.example), given[:2])
        )
        raise TypeError(f"The model was wrapped with inputs of shapes {wrapped_with}; got {got}.")


def _quantized_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    own, given = quantizer_of(self), arguments.split(args, kwargs)
    check_inputs(own.setup, given)
    ranges, frozen, checked = own.read(), own.use_running_average, own.calibrated
    if frozen and not checked and not any(isinstance(x, jax.core.Tracer) for x in ranges.values()):
        quantizer.check_known(ranges)
        checked = True
    captured, state = capture(own.setup, self, given.rngs)
    (output, changed), ranges = _call(
        captured, given.signature, frozen, checked, state + given.keys, given.inputs, ranges
    )
    if changed:
        nnx.update([self, *given.rngs], changed)
    own.write(ranges)
    return output


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _call(
    captured: Capture,
    signature: arguments.Signature,
    frozen: bool,
    checked: bool,
    state: list[jax.Array],
    inputs: list[jax.Array],
    ranges: Ranges,
) -> tuple[tuple[Any, nnx.State], Ranges]:
    """The output with the state that changed, and the ranges that moved."""
    lifted = captured.lift(state, inputs, ranges)
    program = captured.trace(signature, state, inputs)
    steps = schedule(lifted, program, captured.parameters)
    simulate = functools.partial(Simulation, lifted, program, steps)
    if frozen:
        ranges = ranges if checked else quantizer.check_known_when_run(ranges)
        return simulate(state, inputs, ranges).result, {}

    def first_ranges(ranges: Ranges) -> Ranges:
        observed = simulate(*lax.stop_gradient((state, inputs)), None).observed
        return quantizer.moving_average(ranges, observed, 1.0)

    ranges = lax.stop_gradient(ranges)
    if not checked:
        ranges = lax.cond(quantizer.all_known(ranges), lambda known: known, first_ranges, ranges)
    run = simulate(state, inputs, ranges)
    momentum = captured.setup.recipe.range_momentum
    return run.result, quantizer.moving_average(ranges, run.observed, momentum)


@functools.cache
def _wrapped_class(float_class: type, is_pytree: bool) -> type:
    def refuse(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            raise TypeError(
                f"Only calling the model is quantized; {name}() would run in float. Use the "
                "float model, or wrap a module whose __call__ does the work."
            )

        return method

    members: dict[str, Any] = {
        name: refuse(name)
        for name, _ in inspect.getmembers_static(float_class, inspect.isfunction)
        if not name.startswith("_") and name != "set_view" and not hasattr(nnx.Module, name)
    }
    members |= {"__call__": _quantized_call, "__module__": float_class.__module__}
    return types.new_class(
        f"Quantized{float_class.__name__}",
        (float_class,),
        {"pytree": is_pytree},
        lambda namespace: namespace.update(members),
    )


def _is_in_eval_mode(model: nnx.Module) -> bool:
    """A model with no mode of its own starts in train mode, as Flax's layers do."""
    modes = [
        bool(getattr(module, name))
        for _, module in nnx.iter_modules(model)
        for name in _MODE_ATTRIBUTES
        if hasattr(module, name)
    ]
    return bool(modes) and all(modes)
