"""The rule for `where`, as products with its condition and with the opposite."""

import jax
import jax.numpy as jnp

from qjax.integer import ops
from qjax.integer.lifting import layout, operands
from qjax.integer.lifting.builder import Builder, Pattern, unsupported
from qjax.tracing.constants import fixed_value
from qjax.tracing.masks import HIDING
from qjax.tracing.pointwise import Chain
from qjax.tracing.program import Equation
from qjax.tracing.views import View


def recognize(equation: Equation) -> Pattern | None:
    """A condition that is broadcast need not be stored at that size."""
    if equation.name != "select_n" or not equation.inputs[0].is_activation:
        return None
    condition = View.of(equation.inputs[0]).source()
    if condition.sizes == View.of(equation.inputs[0]).sizes or len(equation.activations) == 1:
        return None
    return Pattern([condition.value, *equation.inputs[1:]], select)


def select(builder: Builder, equation: Equation) -> None:
    (y,), (flag, *cases) = equation.outputs, equation.inputs
    if flag.dtype != bool or not jnp.issubdtype(y.dtype, jnp.floating):
        raise unsupported(equation, "it does not choose between two floats")
    condition, rank = View.of(flag).source(), len(y.shape)
    first, *_ = builder.begin(*(v for v in (condition.value, *cases) if v.is_activation))
    terms: list[str] = []
    for case, function in zip(cases, (_opposite, None), strict=True):
        if (array := fixed_value(case)) is not None and not array.any() and not terms:
            continue
        if array is not None and not abs(array).max() < -HIDING:
            raise unsupported(equation, "it fills in a mask's value, and no softmax follows")
        x = builder.tensors.get(case) or operands.constant(builder, View.of(case), rank, first)
        if not condition.value.is_activation:
            share = operands.constant(builder, condition, rank, x, function or jnp.asarray)
        else:
            share = first
            if function:
                same = Chain(condition.value, condition.value)
                share = builder.emit_table(same, first, lambda f, x: _opposite(f(x)))
                builder.flags.add(share)
            share = builder.emit_all(layout.place(condition, rank), share)
        terms.append(builder.emit(ops.Mul(), x, share))
    builder.end(y, builder.emit(ops.Add(), *terms) if len(terms) > 1 else terms[0])


def _opposite(flags: jax.Array) -> jax.Array:
    return 1 - flags
