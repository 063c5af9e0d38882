"""The rule for layer, group and RMS norms."""

import functools

from qjax.integer import ops
from qjax.integer.lifting import layout
from qjax.integer.lifting.builder import Builder, Pattern, unsupported
from qjax.integer.lifting.epilogue import absorb
from qjax.integer.lifting.pools import emit_sum
from qjax.integer.ops.composite import MAX_LENGTH
from qjax.kernels.windows import Window
from qjax.tracing.constants import compact
from qjax.tracing.norms import Norm, find_norm
from qjax.tracing.program import Equation


def recognize(equation: Equation) -> Pattern | None:
    norm = find_norm(equation)
    # Statistics over the batch are those of a batch norm that was left in train mode.
    if norm is None or (0 in norm.axes and len(norm.x.shape) > 1):
        return None
    return Pattern([norm.x], functools.partial(_lift, norm))


def _lift(norm: Norm, builder: Builder, equation: Equation) -> None:
    (y,), shape = equation.outputs, norm.x.shape
    rows = [*([axis] for axis in range(len(norm.shape)) if axis not in norm.axes), list(norm.axes)]
    merged = layout.merged_shape(norm.shape, rows)
    if merged[-1] > MAX_LENGTH:
        raise unsupported(equation, f"it is a norm over more than {MAX_LENGTH:,} values")
    gains = [compact(gain) for gain in norm.gains]
    channels = sorted({axis for gain in gains for axis in gain.varying_axes}) or [len(shape) - 1]
    epilogue = absorb(builder, y, channels)
    epilogue.steps[:0] = [("mul", gain) for gain in gains]

    (tensor,) = builder.begin(norm.x)
    name = builder.name_from_parameters(epilogue.constants) or builder.name_after("norm", tensor)
    tensor = builder.emit_all(layout.reshape(shape, norm.shape), tensor)
    tensor = builder.emit_all(layout.merge_axes(norm.shape, rows), tensor)
    op = ops.Normalize(merged[-1], norm.centred, norm.epsilon)
    tensor = builder.emit(op, tensor, name=builder.unique(f"{name}/normalize"))
    tensor = builder.emit(ops.Reshape(merged), tensor)
    groups = layout.by_channel(len(shape), channels)
    tensor = builder.emit_all(layout.split_axes(norm.shape, rows), tensor)
    tensor = builder.emit_all(layout.reshape(norm.shape, shape), tensor)
    tensor = builder.emit_all(layout.merge_axes(shape, groups), tensor)
    tensor = emit_sum(builder, Window((1, 1)), tensor, epilogue, norm.factor, name=name)
    builder.norms.add(tensor)
    builder.end(epilogue.end, builder.emit_all(layout.split_axes(shape, groups), tensor))
