"""Recognizing a softmax, and the masks on its input."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.tracing.constants import compact, fixed_value
from qjax.tracing.pointwise import Chain, is_pointwise
from qjax.tracing.program import Equation, Value, ancestry
from qjax.tracing.views import View

HIDING = -9000  # Masks are written as -1e4, -1e9 or lower, and bfloat16 rounds the first up.


class Mask(NamedTuple):
    """Hides the positions where its value is zero, or is not, or is a low `bias`."""

    view: View
    hides: Literal["zero", "nonzero", "bias"]

    def hidden(self, values: Any) -> jax.Array:
        if self.hides == "bias":
            return (values < HIDING).astype(jnp.float32)
        return ((values == 0) == (self.hides == "zero")).astype(jnp.float32)


@dataclasses.dataclass
class Softmax:
    """Of `beta * (logits + bias)` along `axis`. The views' last axis is that one."""

    axis: int
    logits: View
    beta: float = 1.0
    masks: list[Mask] = dataclasses.field(default_factory=list)
    bias: View | None = None  # A constant that is among the masks, and also has other values.


def find_softmax(equation: Equation) -> Softmax | None:
    """The softmax that ends in this quotient, if any."""
    if equation.name != "div" or not (exp := View.of(equation.inputs[0]).made_by("exp")):
        return None
    if (summed := _summed_axis(equation.inputs[1], equation.inputs[0])) is None:
        return None
    (axis, where), (x,) = summed, exp.inputs
    # What is taken from a whole row changes nothing. Usually it is the row's maximum.
    if (shift := View.of(x).made_by("sub")) and shift.inputs[0].shape == x.shape:
        taken = View.of(shift.inputs[1]).source()
        x = shift.inputs[0] if axis not in taken.sizes and taken.value.is_activation else x
    axes = [*range(len(x.shape) - 1)]
    axes.insert(axis, len(axes))
    found = Softmax(axis, View(x, tuple(axes)))
    while found.bias is None and _peel(found):
        pass
    conditions = {(mask.view.value, mask.hides) for mask in found.masks}
    return found if conditions.issuperset((mask.view.value, mask.hides) for mask in where) else None


def has_low_number(value: Value) -> bool:
    """Whether a number as large as a mask's went into `value`, since the last product."""

    def is_product(value: Value) -> bool:
        return bool(View.of(value).made_by("dot_general", "conv_general_dilated", "exp", "gather"))

    values = [value, *(v for equation in ancestry([value], is_product) for v in equation.inputs)]
    literals = (v.literal for v in values if v.literal is not None and _is_float(v))
    return any(
        np.any(np.abs(np.asarray(array, np.float32)) > -HIDING)
        for array in literals
        if not isinstance(array, jax.core.Tracer)
    )


def pointwise_root(value: Value) -> Value:
    """The earliest activation of which `value` is an elementwise function."""
    equations = ancestry([value], lambda v: not v.is_activation or not is_pointwise(v.producer))  # type: ignore[arg-type]
    made = {equation.outputs[0] for equation in equations}
    roots = {v for equation in equations for v in equation.activations} - made
    return roots.pop() if len(roots) == 1 else value


def _summed_axis(total: Value, x: Value) -> tuple[int, list[Mask]] | None:
    """If `total` is the sum of each row of `x`: the axis, and the masks of the sum's `where`."""
    view = View.of(total).source()
    if not (made := view.made_by("reduce_sum")) or len(made.params["axes"]) != 1:
        return None
    (terms,), (summed,), where = made.inputs, made.params["axes"], []
    if (choice := View.of(terms).made_by("select_n")) and _number(choice.inputs[1]) == 0:
        terms, where = choice.inputs[-1], [*_conditions(Mask(View.of(choice.inputs[0]), "zero"))]
    # Under vmap, the two can be different transposes of one value.
    in_x, in_terms = View.of(x).source(), View.of(terms).source()
    if in_x.value is not in_terms.value or in_x.sizes != View.of(x).sizes:
        return None
    if terms.shape[summed] == 1:
        return (int(summed), where) if terms.shape == x.shape else None
    places = dict(zip(in_terms.sizes, in_x.sizes, strict=True))
    if summed not in places:
        return None
    back = [*view.axes[:summed], places[summed], *view.axes[summed:]]
    return (back[summed], where) if all(back[a] == place for a, place in places.items()) else None


def _peel(found: Softmax) -> bool:
    """Takes one scale or mask off the logits."""
    view = found.logits.source()
    made = view.made_by("select_n", "add", "mul", "div")
    if made is None or view.sizes != found.logits.sizes:
        return False
    operands = [view.operand(value) for value in made.inputs]
    whole = [x.value.is_activation and x.sizes == view.sizes for x in operands]
    if made.name == "select_n" and len(operands) == 3:
        for kept, other in ((1, 2), (2, 1)):
            if whole[kept] and _number(made.inputs[other]) < HIDING:
                found.masks += _conditions(Mask(operands[0], "zero" if kept == 2 else "nonzero"))
                found.logits = operands[kept]
                return True
    for kept, other in ((0, 1), (1, 0)) if made.name != "select_n" else ():
        if not whole[kept]:
            continue
        if made.name == "add" and (masks := _biases(operands[other])):
            found.masks += masks
            found.bias = masks[0].view if not _only_hides(masks[0].view.value) else None
        elif made.name == "add" or not 0 < (number := _number(made.inputs[other])) < np.inf:
            continue
        elif made.name == "mul" or kept == 0:
            found.beta *= number if made.name == "mul" else 1 / number
        else:
            continue
        found.logits = operands[kept]
        return True
    return False


def _conditions(mask: Mask) -> Iterator[Mask]:
    """The factors of a mask. Each is usually far smaller than the whole."""
    view = mask.view.source()
    made = view.made_by("and", "mul", "or", "not", "ne", "eq", "convert_element_type")
    inputs = [view.operand(value) for value in made.inputs] if made else []
    other: Literal["zero", "nonzero"] = "nonzero" if mask.hides == "zero" else "zero"
    is_boolean = view.value.dtype == bool
    if not view.value.is_activation:
        if (array := fixed_value(view.value)) is None or mask.hidden(array).any():
            yield Mask(view, mask.hides)
    elif made is None:
        yield Mask(view, mask.hides)
    elif (made.name, mask.hides, is_boolean) in (
        ("and", "zero", True),
        ("or", "nonzero", True),
        ("mul", "zero", is_boolean),
    ):
        for operand in inputs:
            yield from _conditions(Mask(operand, mask.hides))
    elif made.name in ("ne", "eq") and _number(made.inputs[1]) == 0:
        yield from _conditions(Mask(inputs[0], mask.hides if made.name == "ne" else other))
    elif made.name == "not" and is_boolean:
        yield from _conditions(Mask(inputs[0], other))
    elif made.name == "convert_element_type" and (is_boolean or made.inputs[0].dtype == bool):
        yield from _conditions(Mask(inputs[0], mask.hides))
    else:
        yield Mask(view, mask.hides)


def _biases(view: View) -> list[Mask]:
    """The masks that a term of a sum stands for. There are none if it is more than that."""
    view = view.source()
    if not has_low_number(view.value):
        return []
    if not view.value.is_activation or _only_hides(view.value):
        return [Mask(view, "bias")]
    made = view.made_by("add", "min")
    parts = [_biases(view.operand(value)) for value in made.inputs] if made else [[]]
    masks = [mask for part in parts for mask in part]
    return masks if all(parts) and all(_only_hides(mask.view.value) for mask in masks) else []


def _only_hides(bias: Value) -> bool:
    """Whether it is 0 where it does not hide. An activation must be a function of flags."""
    if not bias.is_activation:
        values = fixed_value(bias)
    else:
        chain = Chain(pointwise_root(bias), bias)
        scalars = [fixed_value(value) for value in chain.scalars]
        if not chain.equations or any(scalar is None for scalar in scalars):
            return False
        with jax.ensure_compile_time_eval():
            values = np.asarray(chain(scalars, jnp.arange(2.0)))  # type: ignore[arg-type]
    return values is not None and bool(np.all((values == 0) | (values < HIDING)))


def _number(value: Value) -> float:
    """NaN unless it is one fixed number."""
    if value.is_activation or value.is_random:
        return np.nan
    constant = compact(View.of(value).source().value)
    array = None if constant.varying_axes else fixed_value(constant.source)
    return np.nan if array is None else float(array.item())


def _is_float(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))
