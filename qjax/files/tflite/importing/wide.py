"""Reading int16 operators. Their scales must be powers of two, as in the files that qjax writes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qjax import fixed_point, lut
from qjax.errors import UnsupportedOpError
from qjax.files.tflite.importing import arithmetic, layers
from qjax.files.tflite.importing.context import Context, factor, fused_clamp
from qjax.files.tflite.parsing import Operator, Tensor
from qjax.integer import ops

_CODES = np.arange(-(2**15), 2**15)
_MAX_STEPS = 32  # Of the int32 operators that spell a table.
_MAX_TERMS = 2**16
_INT32: dict[str, Callable[..., np.ndarray]] = {
    "CAST": np.asarray,
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": lambda a, b: np.trunc(a / np.where(b, b, np.inf)).astype(np.int64),
    "GATHER": lambda table, index: table.take(index, mode="clip"),
}


def conv(context: Context, operator: Operator) -> None:
    (x, _, *bias), (y,) = operator.inputs, operator.outputs
    window, weights, scales = layers.read_kernel(context, operator)
    name, grid = context.read(x), context.grid(y)
    codes = context.values(bias[0]) if bias and bias[0] else None
    if codes is None or codes.dtype != np.int64 or weights.dtype != np.int8:
        raise UnsupportedOpError("it lacks an int64 bias, or its weights have a zero point")
    offset = codes + 128 * weights.sum((0, 1, 2), np.int64)
    real = scales.astype(np.float64) * float(context.grids[name].scale) / float(grid.scale)
    multiplier, shift = (a.astype(np.int64) for a in fixed_point.multiplier_and_shift(real))
    if (
        max(np.abs(offset).max(), np.abs(codes).max()) >= 2**31
        or not 24 <= shift.min() <= shift.max() <= 45
        or weights[..., 0].size > _MAX_TERMS
    ):
        raise UnsupportedOpError("its bias, its factor or its window is beyond what qjax writes")
    numbers = {
        "bias": codes,
        "offset": offset,
        "numerator": np.minimum((multiplier + 2**15) >> 16, 2**15 - 1),
        "divisor": 1 << (shift - 16),
    }
    constants = {key: values.astype(np.int32) for key, values in numbers.items()} | {
        "weights": np.ascontiguousarray(weights),
        "weight_scale": scales,
        "clamp": fused_clamp(grid, operator.options),
    }
    context.finish(y, context.emit(y, ops.Conv16(window), [name], constants, grid))


def binary(context: Context, operator: Operator) -> None:
    """ADD, SUB, MUL and BATCH_MATMUL."""
    (y,), options = operator.outputs, operator.options
    op: ops.Mul16 | ops.Add16 = (
        ops.Mul16() if operator.code == "MUL" else ops.Add16(subtract=operator.code == "SUB")
    )
    if operator.code == "BATCH_MATMUL":
        op, inputs, options = ops.MatMul16(), arithmetic.matrices(context, operator), None
    else:
        inputs = arithmetic.operands(context, operator)
    site = ops.Site(tuple(context.grids[name] for name in inputs), context.grid(y))
    if site.output.scale < op.least_wide_scale(*site.inputs) or (
        isinstance(op, ops.Add16) and (not options or options.potScaleInt16)
    ):
        raise UnsupportedOpError("its scales or its kernel are not those that qjax writes")
    constants = op.derive({}, site) | {"clamp": fused_clamp(site.output, options)}
    context.finish(y, context.emit(y, op, inputs, constants, site.output))


def rescale(context: Context, operator: Operator) -> None:
    """QUANTIZE; and MAXIMUM and MINIMUM with one number."""
    (x, *limit), (y,) = operator.inputs, operator.outputs
    name, grid = context.read(x), context.grid(y)
    real, clamp = float(context.grids[name].scale) / float(grid.scale), fused_clamp(grid, None)
    if limit:
        real, clamp[int(operator.code == "MINIMUM")] = 1, context.values(limit[0]).item()
    if real >= 2**14:
        raise UnsupportedOpError("it multiplies the codes by 2^14 or more")
    op = ops.Rescale(narrows=grid.bits == 8)
    context.finish(y, context.emit(y, op, [name], factor(real) | {"clamp": clamp}, grid))


def table(context: Context, operator: Operator) -> None:
    """A CAST that ends int32 arithmetic on one int16 tensor. Its values show what it is."""
    (y,), (x, steps) = operator.outputs, spelling(context.producers, operator)
    if x is None:
        raise UnsupportedOpError("it does not end a function of one int16 tensor")
    context.file.spend(len(_CODES) // 2)
    known: dict[Any, np.ndarray] = {x: _CODES}
    for step in steps:
        inputs = [known[t] if t in known else _small(context, t, step) for t in step.inputs]
        known[step.outputs[0]] = _INT32[step.code](*inputs).astype(np.int32).astype(np.int64)
    results = np.broadcast_to(known[y], _CODES.shape)
    for error in (0, -1, 1):  # The last entry lies one code past the last result.
        last = results[-128] + round((results[-1] - results[-128]) * 128 / 127) + error
        entries = np.append(results[::128], last).astype(np.int16)
        if np.array_equal(lut.Table(entries)(_CODES.astype(np.int16)), results):  # type: ignore[arg-type]
            constants, grid = {"entries": entries}, context.grid(y)
            return context.finish(
                y, context.emit(y, ops.Table16(), [context.read(x)], constants, grid)
            )
    raise UnsupportedOpError("it ends a function that is no table of 513 entries")


def spelling(producers: dict[Any, Operator], end: Operator) -> tuple[Tensor | None, list[Operator]]:
    """The int16 tensor from which int32 operators lead to `end`, and those operators in order."""
    steps, sources, seen = [], set(), set()

    def visit(operator: Operator) -> None:
        seen.add(operator.outputs[0])
        for x in operator.inputs:
            if x is None or x.data is not None or x in seen:
                continue
            step = producers.get(x)
            if x.type == "INT16" or not step or step.code not in _INT32 or len(seen) > _MAX_STEPS:
                sources.add(x)
            else:
                visit(step)
        steps.append(operator)

    visit(end)
    is_table = len(sources) == 1 and all(x.type == "INT16" for x in sources)
    return sources.pop() if is_table else None, steps


def _small(context: Context, tensor: Any, step: Operator) -> np.ndarray:
    if len(tensor.shape) != (step.code == "GATHER") or math.prod(tensor.shape) > 512:
        raise UnsupportedOpError(f"{tensor.name!r} is no number or list of entries")
    return context.values(tensor).astype(np.int64)


READERS: dict[str, Callable[[Context, Operator], None]] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), conv),
    **dict.fromkeys(("ADD", "SUB", "MUL", "BATCH_MATMUL"), binary),
    **dict.fromkeys(("QUANTIZE", "MAXIMUM", "MINIMUM"), rescale),
    "CAST": table,
}
