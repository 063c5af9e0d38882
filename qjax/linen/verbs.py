"""`wrap`, `calibrate` and `convert`, for Flax Linen."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from flax import linen as nn
from flax import traverse_util

from qjax.linen import converted
from qjax.linen.capture import COLLECTION
from qjax.linen.wrapped import (
    Setup,
    as_class,
    prepare,
    prepare_freely,
    quantizer_state,
    setup_of,
    wrapped_class,
)
from qjax.recipe import Recipe
from qjax.wrapping import calibration, integer
from qjax.wrapping.arguments import Arguments
from qjax.wrapping.fitting import replaced
from qjax.wrapping.subject import Example, Prepared

Model = TypeVar("Model", bound=nn.Module)


def wrap(
    model: Model,
    recipe: str | os.PathLike[str] | Recipe,
    *example: Any,
    method: str = "__call__",
    eval_model: nn.Module | None = None,
    **options: Any,
) -> Model:
    """A quantized twin of a model or of one layer. It takes the float model's variables.

    Static ranges live in the collection "qjax", and follow the data while that is mutable.
    Learned step sizes are among the "params", under "qjax".

    Args:
      example: the inputs of `method`, which is the one that ships. A recipe for XLA needs them
        only to convert.
      eval_model: for an integer recipe, the model in eval mode, if an attribute sets the mode.
      options: keyword arguments for the model, with the values that they have in eval mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"qjax.linen.wrap takes a Linen module; got {type(model).__name__}.")
    if hasattr(type(model), "_qjax"):
        raise TypeError("The model is wrapped already.")
    setup = Setup(
        type(model), Recipe.load(recipe), Example.of(method, example, options), eval_model
    )
    return as_class(model, wrapped_class(setup))


def calibrate(
    model: nn.Module,
    variables: Mapping[str, Any],
    batches: Iterable[Any],
    *,
    method: str | None = None,
    progress: bool = True,
    fit_weights: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """`variables`, as `qjax.calibrate` would change them. A float checkpoint will do."""
    old = quantizer_state(variables)
    ranges, steps, leaves = calibration.calibrate(
        lambda arguments: prepare_as_example(model, variables, method, arguments),
        batches,
        setup_of(model).example,
        options,
        progress,
        fit_weights,
        old.ranges,
    )
    if leaves:
        call, state, _ = prepare(model, variables, "", Arguments())
        subject: Any = call.subject
        values, _ = subject.tree.unflatten(replaced(state, leaves))
        variables = {
            **variables,
            **traverse_util.unflatten_dict(dict(zip(subject.paths, values, strict=True))),
        }
    own = {COLLECTION: old._replace(ranges=old.ranges | ranges)._asdict()} if ranges else {}
    if steps:
        own["params"] = {**variables["params"], COLLECTION: steps}
    return {**variables, **own}


def convert(model: nn.Module, variables: Mapping[str, Any]) -> Any:
    """What `model.apply` is in eval mode, ready to ship: see `qjax.convert`."""
    if setup_of(model).recipe.target == "xla":
        return converted.convert(model, variables)
    call, state, _ = prepare(model, variables, "", Arguments())
    return integer.convert(call, state, quantizer_state(variables).ranges)


def prepare_as_example(
    model: nn.Module, variables: Mapping[str, Any], method: str | None, arguments: Arguments
) -> Prepared:
    """A call in eval mode, whose arguments are completed with the options of the example."""
    setup = setup_of(model)
    method = method or (setup.example.method if setup.example else "__call__")
    if setup.example and method == setup.example.method:
        arguments = setup.example.signature.completing(arguments)
    evaluating = as_class(setup.eval_model, type(model)) if setup.eval_model else model
    return prepare_freely(evaluating, variables, method, arguments)
