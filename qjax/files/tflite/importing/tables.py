"""Reading the operators on one activation, each as a table of its reference kernel's results."""

from typing import Any

import numpy as np

from qjax import fixed_point, lut
from qjax.errors import UnsupportedOpError
from qjax.files.tflite.fusing import FUSED_ACTIVATIONS
from qjax.files.tflite.importing.context import OFFSETS, Context, clamp
from qjax.files.tflite.parsing import Operator, Tensor
from qjax.integer import ops
from qjax.integer.grid import EVERY_CODE, HIGHEST, LOWEST, Grid


def function(context: Context, operator: Operator) -> None:
    (x,), (y,) = operator.inputs, operator.outputs
    name = operator.code.lower()
    if name == "gelu" and operator.options and operator.options.approximate:
        name = "gelu_tanh"
    _finish(context, x, y, lut.build(name, *context.grid(x), *context.grid(y)).entries)


def rescale(context: Context, operator: Operator) -> None:
    """QUANTIZE from codes to codes, and the kinds of ReLU."""
    (x,), (y,) = operator.inputs, operator.outputs
    source, grid = context.grid(x), context.grid(y)
    if operator.code == "QUANTIZE":
        entries = _requantized(source, grid, np.float64(source.scale) / np.float64(grid.scale))
    else:
        entries = _requantized(source, grid, source.scale / grid.scale)
    if operator.code == "LEAKY_RELU":
        slope = source.scale * np.float32(operator.options.alpha) / grid.scale
        if slope < 0:
            raise UnsupportedOpError("its slope is negative")
        entries = np.where(
            source.zero_point <= EVERY_CODE, entries, _requantized(source, grid, slope)
        )
    elif operator.code != "QUANTIZE":
        entries = entries.clip(*clamp(grid, FUSED_ACTIVATIONS.get(operator.code, (0, 1))))
    _finish(context, x, y, entries)


def bound(context: Context, operator: Operator) -> None:
    """MAXIMUM and MINIMUM with one number, which they compare with codes as stored."""
    x, limit = sorted(operator.inputs, key=lambda tensor: bool(tensor and tensor.data is not None))
    (y,), code = operator.outputs, context.values(limit)
    if code.size != 1:
        raise UnsupportedOpError("its bound is not a single number")
    pick = np.maximum if operator.code == "MAXIMUM" else np.minimum
    _finish(context, x, y, pick(EVERY_CODE, code.item() + OFFSETS.get(y.type, 0)))


def gather(context: Context, operator: Operator) -> None:
    (y,), x = operator.outputs, gathered_codes(context.producers, operator)
    if x is None:
        return _embed(context, operator)
    (table, indices), producers = operator.inputs, context.producers
    entries, offset = context.values(table), context.values(producers[indices].inputs[1])
    if entries.shape != (256,) or y.type != "INT8" or offset.ravel().tolist() != [-LOWEST]:
        raise UnsupportedOpError("it is not a table of 256 entries over int8 codes")
    _finish(context, x, y, entries)


def _embed(context: Context, operator: Operator) -> None:
    (table, indices), (y,), options = operator.inputs, operator.outputs, operator.options
    if y.type != "INT8" or table.type != "INT8" or indices.type != "INT32" or not table.shape[0]:
        raise UnsupportedOpError("it does not take int8 rows by int32 indices")
    if options and (options.axis or options.batchDims):
        raise UnsupportedOpError("it does not gather along the first axis")
    constants, grid = {"codes": context.values(table)}, context.grid(y)
    context.finish(y, context.emit(y, ops.Lookup(), [context.read(indices)], constants, grid))


def gathered_codes(producers: dict[Any, Operator], operator: Operator) -> Tensor | None:
    """The int8 tensor behind a GATHER whose indices come from a CAST and an ADD."""
    add = producers.get(operator.inputs[1])
    cast = producers.get(add.inputs[0]) if add and add.code == "ADD" else None
    x = cast.inputs[0] if cast and cast.code == "CAST" else None
    return x if x and x.type == "INT8" else None


def _requantized(source: Grid, grid: Grid, factor: Any) -> np.ndarray:
    steps = fixed_point.requantize(
        EVERY_CODE - source.zero_point, *fixed_point.multiplier_and_shift(factor)
    )
    return np.asarray(steps, np.int64) + grid.zero_point


def _finish(context: Context, x: Any, y: Tensor, entries: Any) -> None:
    constants = {"entries": np.asarray(entries).clip(LOWEST, HIGHEST).astype(np.int8)}
    name, grid = context.read(x), context.grid(y)
    if grid != context.grids[name] or not np.array_equal(constants["entries"], EVERY_CODE):
        name = context.emit(y, ops.Table(), [name], constants, grid)
    context.finish(y, name)
