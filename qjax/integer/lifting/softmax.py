"""The rule for a softmax with its masks."""

import functools

import jax.numpy as jnp

from qjax.integer import ops
from qjax.integer.lifting import layout, operands
from qjax.integer.lifting.builder import Builder, Pattern, unsupported
from qjax.integer.ops.composite import MAX_LENGTH
from qjax.tracing import masks
from qjax.tracing.pointwise import Chain
from qjax.tracing.program import Equation, Value


def recognize(equation: Equation) -> Pattern | None:
    if (found := masks.find_softmax(equation)) is None:
        return None
    views = [found.logits, *(mask.view for mask in found.masks)]
    return Pattern([view.value for view in views], functools.partial(_lift, found))


def _lift(found: masks.Softmax, builder: Builder, equation: Equation) -> None:
    (y,), logits = equation.outputs, found.logits.value
    rank, length = len(y.shape), y.shape[found.axis]
    _check(found, equation, length)
    flags = [_root(builder, mask.view.value) for mask in found.masks]
    tensor, *_ = builder.begin(logits, *(flag for flag in flags if flag.is_activation))
    tensor = builder.emit_all(layout.place(found.logits, rank), tensor)
    if found.bias is not None:
        rest = operands.constant(
            builder, found.bias, rank, tensor, lambda bias: jnp.where(bias < masks.HIDING, 0, bias)
        )
        tensor = builder.emit(ops.Add(), tensor, rest)
    hidden = [
        _hidden(builder, mask, flag, rank, tensor)
        for mask, flag in zip(found.masks, flags, strict=True)
    ]
    op = ops.MaskedSoftmax(length, found.beta)
    tensor = builder.emit(op, tensor, *hidden, after=tensor)
    groups = [[axis] for axis in range(rank) if axis != found.axis] + [[found.axis]]
    tensor = builder.emit(ops.Reshape(layout.merged_shape(y.shape, groups)), tensor)
    builder.end(y, builder.emit_all(layout.split_axes(y.shape, groups), tensor))


def _check(found: masks.Softmax, equation: Equation, length: int) -> None:
    if length > MAX_LENGTH:
        raise unsupported(equation, f"it is a softmax over more than {MAX_LENGTH:,} values")
    view = found.logits.source()
    total = view.made_by("add")
    terms = [view.operand(value).source().value for value in total.activations] if total else []
    if any(term.producer is None for term in terms) and any(term.producer for term in terms):
        raise unsupported(
            equation,
            "an input is added to the logits of this softmax, and no grid holds both a mask's "
            "-1e9 and a bias. Pass the mask as booleans, and apply it with jnp.where",
        )
    if masks.has_low_number(view.value) and view.made_by("add", "select_n", "sub", "min"):
        raise unsupported(
            equation,
            "the logits of this softmax hold a mask that qjax cannot take apart. Apply it last, "
            "as jnp.where(mask, logits, -1e9)",
        )


def _root(builder: Builder, value: Value) -> Value:
    return builder.roots.get(value, value)


def _hidden(builder: Builder, mask: masks.Mask, root: Value, rank: int, logits: str) -> str:
    """A tensor that is 1 where `mask` hides, and otherwise 0."""
    if not root.is_activation:
        return operands.constant(builder, mask.view, rank, logits, mask.hidden)
    chain = Chain(root, mask.view.value)
    # In (1 - x) * -1e9, x is a flag, and the least error in its 1 would hide a position.
    is_flag = mask.hides == "bias" and all(e.outputs[0].dtype != bool for e in chain.equations)

    tensor = builder.emit_table(
        chain, builder.tensors[root], lambda f, x: mask.hidden(f(jnp.rint(x) if is_flag else x))
    )
    builder.flags.add(tensor)
    return builder.emit_all(layout.place(mask.view, rank), tensor)
