"""A converted model under a recipe for XLA: the user's own class, with packed weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from qjax.nnx.capture import apply_changes, capture, enter_eval_mode, is_node
from qjax.nnx.quantizer import ActivationRange
from qjax.nnx.subclasses import become, method_names, plain_method
from qjax.nnx.sublayers import unguard
from qjax.nnx.wrapped import prepare, quantizer_of
from qjax.recipe import Recipe
from qjax.serving.weight import PackedWeight, is_packed
from qjax.wrapping import serving
from qjax.wrapping.arguments import Arguments, Split, split
from qjax.wrapping.engines import Ranges, computes_products
from qjax.wrapping.subject import Call, Path, Prepared


class PackedParam(nnx.Variable):
    """Holds a `PackedWeight`. Being no `nnx.Param`, optimizers leave it alone."""


@dataclasses.dataclass(frozen=True)
class _Original:
    """A variable but for its value. Lifted transforms in the model's code go by its type."""

    kind: type
    metadata: dict[str, Any] = dataclasses.field(hash=False)


class Conversion(nnx.Module):
    """What a converted model keeps under `qjax`."""

    def __init__(
        self, float_class: type, recipe: Recipe, paths: frozenset[str], ranges: Ranges
    ) -> None:
        self.float_class: type = nnx.static(float_class)
        self.recipe: Recipe = nnx.static(recipe)
        self.paths: frozenset[str] = nnx.static(paths)
        self.ranges = nnx.data({name: ActivationRange(x) for name, x in ranges.items()})

    def read(self) -> Ranges:
        return {name: variable.get_value() for name, variable in self.ranges.items()}


def convert(model: Any) -> Any:
    own, twin = quantizer_of(model), nnx.clone(model)
    enter_eval_mode(twin)
    calls = [
        prepare(twin, example.method, split(serving.arguments_of(example, nnx.Rngs), is_node))
        for example in (own.setup.example, *own.setup.others)
    ]
    subject: Any = calls[0][0].subject
    variables = dict(nnx.to_flat_state(nnx.state([twin])))
    holders = [variables.get(leaf.path.parts) for leaf in subject.leaves()]
    adapters = [i for i, x in enumerate(holders) if isinstance(x, nnx.LoRAParam)]
    unfit = [i for i, x in enumerate(holders) if not _holds_one_array(x)]
    leaves, ranges = serving.convert(calls, own.read().ranges, adapters, unfit)
    new = dict(zip(subject.paths, subject.tree.unflatten(leaves), strict=True))
    object.__setattr__(twin, "__class__", own.setup.float_class)
    del twin.qjax
    unguard(twin)
    return assembled(twin, lambda path, _: value_of(new[0, *path]), own.setup.recipe, ranges)


def value_of(variable: Any) -> Any:
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def assembled(
    model: nnx.Module, value_at: Callable[[tuple, Any], Any], recipe: Recipe, ranges: Ranges
) -> Any:
    """A converted twin of a float model, in eval mode. `value_at` takes a path and a variable."""
    graphdef, state = nnx.split(model)
    flat = []
    for path, old in nnx.to_flat_state(state):
        if not isinstance(old, nnx.Variable):
            flat.append((path, value_at(path, old)))
        elif is_packed(new := value_at(path, old)):
            flat.append((path, PackedParam(new, original=_Original(type(old), old.get_metadata()))))
        else:
            flat.append((path, type(old).from_metadata(new, old.get_metadata())))
    twin: Any = nnx.merge(graphdef, nnx.from_flat_state(flat))
    enter_eval_mode(twin)
    become(twin, "Converted", _converted_members)
    paths = frozenset(str(Path((0, *path))) for path, _ in flat)
    twin.qjax = Conversion(type(model), recipe, paths, ranges)
    return twin


def _prepare(model: Any, method: str, given: Split) -> Prepared:
    subject, leaves = capture(model.qjax.float_class, [model, *given.nodes], _as_it_was)
    call = Call(subject, model.qjax.recipe, method, given.signature, None)
    return call, leaves + given.keys, given.inputs


def _as_it_was(variable: Any) -> Any:
    if not isinstance(variable, PackedParam):
        return variable
    if (original := variable.get_metadata().get("original")) is None:
        raise TypeError(
            "Float weights were written over packed ones. Update the wrapped model instead, and "
            "convert it again."
        )
    return original.kind.from_metadata(variable.get_raw_value(), original.metadata)


def _converted_members(float_class: type) -> dict[str, Any]:
    return {name: _served(name) for name in method_names(float_class)}


def _served(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        own, given = self.qjax, split(Arguments(*args, **kwargs), is_node)
        call, state, inputs = _prepare(self, name, given)
        if not (inputs or computes_products(call, [*map(_stand_in, state)])):
            return plain_method(self, own.float_class, name)(*args, **kwargs)
        output, changes = serving.run(call, own.paths, state, inputs, own.read())
        apply_changes([self, *given.nodes], changes)
        return output

    method.__name__ = name
    return method


def _stand_in(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, PackedWeight) else x


def _holds_one_array(x: Any) -> bool:
    return isinstance(x, nnx.Variable) and hasattr(x.get_raw_value(), "shape")
