"""`wrap`, `calibrate` and `convert`, for Flax NNX."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
from flax import nnx

from qjax.nnx import converted
from qjax.nnx.capture import apply_changes, capture, enter_eval_mode, is_node
from qjax.nnx.quantizer import Quantizer, Setup
from qjax.nnx.sublayers import guard, unguard
from qjax.nnx.wrapped import become_wrapped, prepare, quantizer_of
from qjax.recipe import Recipe
from qjax.wrapping import calibration, calls, engines, integer
from qjax.wrapping.arguments import Arguments, Split, split
from qjax.wrapping.fitting import Leaves, replaced
from qjax.wrapping.subject import Call, Changes, Example, Path, Prepared

Model = TypeVar("Model", bound=nnx.Module)


def wrap(
    model: Model,
    recipe: str | os.PathLike[str] | Recipe,
    *example: Any,
    methods: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """A quantized copy of `model`, in the same mode. `model` itself is untouched.

    The copy has the model's state under the same paths, and its ranges under `qjax`.

    Args:
      model: it may be abstract, as from `nnx.eval_shape`.
      recipe: a preset name such as "int8", the path of a YAML file, or a `Recipe`.
      example: the model's inputs, as arrays or `jax.ShapeDtypeStruct`s, one by one or in a tuple.
      methods: examples for other methods than `__call__`, by name. They are needed where those
        reach other layers with static ranges. An integer model is made of exactly one method.
      options: keyword arguments for the model, with the values that they have in eval mode.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"wrap takes an nnx.Module; got {type(model).__name__}. For Linen use qjax.linen.wrap, "
            "and for a function qjax.transform."
        )
    if hasattr(model, "qjax"):
        raise TypeError(
            "The model is wrapped already, or has an attribute named `qjax` of its own."
        )
    unguard(model := nnx.clone(model))  # It may be a part of another wrapped model.
    recipe, batches = Recipe.load(recipe), dict(methods or {})
    if example or not batches:
        batches = {"__call__": example[0] if len(example) == 1 else example} | batches
    if recipe.target == "integer" and len(batches) > 1:
        raise TypeError(f"An integer model is made of one method; got {', '.join(batches)}.")
    given = {
        name: split(Arguments.of(batch, **options), is_node) for name, batch in batches.items()
    }
    first, *others = (Example(name, x.signature, x.shapes()) for name, x in given.items())
    setup = Setup(type(model), recipe, first, tuple(others))
    found = _engines(eval_twin(model), setup, given)
    shapes = {name: shape for engine in found for name, shape in engine.range_shapes.items()}

    # With arrays of its own, the copy can be donated to a training step and leave `model` whole.
    graphdef, variables = nnx.split(model)
    copy = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, variables)
    wrapped: Any = nnx.merge(graphdef, copy)
    guard(wrapped, (layer for engine in found for layer in engine.with_weights))
    become_wrapped(wrapped)
    wrapped.qjax = Quantizer(
        setup, shapes, calls.initial_steps(found[0].learned), _is_in_eval_mode(model)
    )
    return wrapped


def calibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    method: str | None = None,
    progress: bool = True,
    fit_weights: bool = False,
    **options: Any,
) -> None:
    """Sets a wrapped model's static ranges to the extremes that `batches` produce in eval mode.

    Learned step sizes start anew, from the ranges with the least squared error.

    With the method "gptq" for XLA it also moves the wrapped model's weights onto their grids.
    Nothing else changes: not the mode, the batch statistics, a cache or the random streams. NaN,
    infinities and mask values such as -1e30 do not count towards a range.

    Args:
      batches: an iterable of inputs, of tuples of inputs, or of `qjax.Arguments`.
      method: the one to call, by default that of the example. Ranges that it does not reach stay.
      progress: whether to show a progress bar on a terminal.
      fit_weights: for learned steps, whether to also fit weights, biases and the means of batch
        norms to the batches. Use it once, on a trained float model: see docs/low-bits.md.
      options: keyword arguments for every call. By default, the example's plain ones.
    """
    own = quantizer_of(model)
    evaluating = eval_twin(model)
    ranges, steps, leaves = calibration.calibrate(
        lambda arguments: prepare_as_example(evaluating, method, arguments),
        batches,
        own.setup.example,
        options,
        progress,
        fit_weights,
        own.read().ranges,
    )
    changes = _new_weights(model, leaves)
    own.write(ranges)
    apply_changes([model], changes)
    for name, variable in (own.learned or {}).items():
        variable.set_value(steps[name])
    own.calibrated = all(calls.are_set(own.read().ranges).values())


def convert(model: nnx.Module) -> Any:
    """The wrapped `model` as it is in eval mode, ready to ship.

    An integer recipe gives an `IntegerModel` with the same bits. A recipe for XLA gives a module
    with the model's own methods, which holds the same codes, packed, in place of float weights.
    """
    if quantizer_of(model).setup.recipe.target == "xla":
        return converted.convert(model)
    call, state, _ = prepare(model, "", split(Arguments()))
    return integer.convert(call, state, quantizer_of(model).read().ranges)


def prepare_as_example(model: Any, method: str | None, arguments: Arguments) -> Prepared:
    """A call whose arguments are completed with the options of the example."""
    example = quantizer_of(model).setup.example
    if method in (None, example.method):
        arguments = example.signature.completing(arguments, lambda: nnx.Rngs(0))
    return prepare(model, method or example.method, split(arguments, is_node))


def _new_weights(model: nnx.Module, leaves: Leaves) -> Changes:
    if not leaves:
        return []
    call, state, _ = prepare(model, "", split(Arguments()))
    subject: Any = call.subject
    changed = {leaf.path for number, leaf in enumerate(subject.leaves()) if number in leaves}
    variables = zip(
        map(Path, subject.paths), subject.tree.unflatten(replaced(state, leaves)), strict=True
    )
    return [(path, variable) for path, variable in variables if path in changed]


def _engines(model: nnx.Module, setup: Setup, given: Mapping[str, Split]) -> list[engines.Engine]:
    found = []
    for method, arguments in given.items():
        if not callable(getattr(model, method, None)):
            raise TypeError(
                f"{type(model).__name__} has no method {method}. Name one in `methods`."
            )
        subject, state = capture(setup.float_class, [model, *arguments.nodes])
        call = Call(subject, setup.recipe, method, arguments.signature, setup.example)
        found.append(engines.engine_for(call, state + arguments.keys, arguments.inputs))
    engines.check_recipe_fits(call, found)
    return found


def eval_twin(model: Model) -> Model:
    """A twin with the same arrays."""
    twin = nnx.clone(model)
    enter_eval_mode(twin)
    return twin


def _is_in_eval_mode(model: nnx.Module) -> bool:
    """A model with no mode of its own starts in train mode, as Flax's layers do."""
    modes = [
        bool(getattr(module, name))
        for _, module in nnx.iter_modules(model)
        for name in ("deterministic", "use_running_average")
        if hasattr(module, name)
    ]
    return bool(modes) and all(modes)
