"""Reading the operators that only rearrange codes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.errors import UnsupportedOpError
from qjax.files.tflite.importing.context import OFFSETS, Context
from qjax.files.tflite.parsing import MAX_RANK, Operator, Tensor
from qjax.integer import ops
from qjax.integer.lifting import layout


def reshape(context: Context, operator: Operator) -> None:
    """RESHAPE, SQUEEZE and EXPAND_DIMS. The output's stated shape says all that they need."""
    _move(context, operator, layout.reshape(operator.inputs[0].shape, operator.outputs[0].shape))


def transpose(context: Context, operator: Operator) -> None:
    axes = range(len(operator.inputs[0].shape))
    _move(context, operator, layout.transpose([axes[i] for i in _numbers(context, operator, 1)]))


def pad(context: Context, operator: Operator) -> None:
    (y,), numbers = operator.outputs, _numbers(context, operator, 1)
    op = ops.Pad(tuple(zip(numbers[::2], numbers[1::2], strict=True)))
    name, constants = context.read(operator.inputs[0]), None
    if len(operator.inputs) > 2 and operator.inputs[2] is not None:
        value = context.values(operator.inputs[2]).item() + OFFSETS[y.type]
        constants = {"value": np.asarray(value, context.grids[name].dtype)}
    context.finish(y, context.emit(y, op, [name], constants))


def slice_by_size(context: Context, operator: Operator) -> None:
    starts, sizes = _numbers(context, operator, 1), operator.outputs[0].shape
    bounds = [(start, start + size, 1) for start, size in zip(starts, sizes, strict=True)]
    _move(context, operator, layout.crop(operator.inputs[0].shape, bounds))


def strided_slice(context: Context, operator: Operator) -> None:
    options, shape, slices = operator.options, operator.inputs[0].shape, []
    if options.ellipsisMask or options.newAxisMask or options.offset:
        raise UnsupportedOpError("it has an ellipsis, a new axis or an offset")
    parts = zip(*(_numbers(context, operator, position) for position in (1, 2, 3)), strict=True)
    for axis, (start, stop, step) in enumerate(parts):
        first = None if options.beginMask >> axis & 1 else start
        last = None if options.endMask >> axis & 1 else stop
        if options.shrinkAxisMask >> axis & 1:
            first = range(shape[axis])[first or 0]
            last, step = first + 1, 1
        whole = range(shape[axis])[first:last:step] == range(shape[axis])
        slices.append((None, None, 1) if whole else (first, last, step))
    slices += [(None, None, 1)] * (len(shape) - len(slices))
    sliced = tuple(len(range(n)[slice(*part)]) for n, part in zip(shape, slices, strict=True))
    kept = [size for axis, size in enumerate(sliced) if not options.shrinkAxisMask >> axis & 1]
    sequence = [ops.Slice(tuple(slices)), *layout.reshape(sliced, kept)]
    _move(context, operator, sequence)


def split(context: Context, operator: Operator) -> None:
    """SPLIT, SPLIT_V and UNPACK."""
    x = operator.inputs[1 if operator.code == "SPLIT" else 0]
    if operator.code == "UNPACK":
        axis = operator.options.axis
    else:
        (axis,) = _numbers(context, operator, 0 if operator.code == "SPLIT" else 2)
    axis, start = range(len(x.shape))[axis], 0
    for y in operator.outputs:
        stop = start + (1 if operator.code == "UNPACK" else y.shape[axis])
        sequence = layout.piece(x.shape, axis, start, stop, y.shape)
        context.finish(y, context.emit_all(y, sequence, context.read(x)))
        start = stop


def concatenate(context: Context, operator: Operator) -> None:
    """CONCATENATION and PACK."""
    (y,), names = operator.outputs, [context.read(x) for x in operator.inputs]
    axis = range(len(y.shape))[operator.options.axis if operator.options else 0]
    if any(context.grids[name] != context.grid(y) for name in names):
        raise UnsupportedOpError("its inputs and output do not share one scale")
    if getattr(operator.options, "fusedActivationFunction", 0):
        raise UnsupportedOpError("it has a fused activation")
    if operator.code == "PACK":
        op = ops.Reshape((*y.shape[:axis], 1, *y.shape[axis + 1 :]))
        names = [context.emit(y, op, [name]) for name in names]
    context.finish(y, context.emit(y, ops.Concat(axis), names))


def resize_nearest(context: Context, operator: Operator) -> None:
    (y,), (batch, height, width, channels) = operator.outputs, operator.inputs[0].shape
    if (
        y.shape[1] % height
        or y.shape[2] % width
        or (operator.options and operator.options.alignCorners)
    ):
        raise UnsupportedOpError("it does not enlarge by a whole factor, or aligns corners")
    spaced = (batch, height, 1, width, channels)
    name = context.emit(y, ops.Reshape(spaced), [context.read(operator.inputs[0])])
    name = _tiled(context, y, name, (1, 1, y.shape[1] // height, 1, y.shape[2] // width))
    context.finish(y, context.emit(y, ops.Reshape(y.shape), [name]))


def tile(context: Context, operator: Operator) -> None:
    (y,), x = operator.outputs, operator.inputs[0]
    copies = [new // old for new, old in zip(y.shape, x.shape, strict=True)]
    context.finish(y, _tiled(context, y, context.read(x), copies))


def _tiled(context: Context, y: Tensor, name: str, copies: Sequence[int]) -> str:
    for axis, count in enumerate(copies):
        if count > 1:
            context.file.spend(8 * count)
            name = context.emit(y, ops.Concat(axis), [name] * count)
    return name


def space_to_batch(context: Context, operator: Operator) -> None:
    """Converters put this and its inverse around a convolution, to dilate it."""
    shape, (blocks, edges) = (
        operator.inputs[0].shape,
        _blocks(context, operator, operator.inputs[0]),
    )
    sequence = layout.pad(shape, [(before, after, 0) for before, after in edges])
    sizes = [size + sum(pair) for size, pair in zip(shape, edges, strict=True)]
    for axis, block in enumerate(blocks, 1):
        sizes[axis] //= block
        parts = (sizes[0], math.prod(sizes[1 : axis + 1]), block, math.prod(sizes[axis + 1 :]))
        sizes[0] *= block
        sequence += [ops.Reshape(parts), ops.Transpose((0, 2, 1, 3))]
    _move(context, operator, [*sequence, ops.Reshape(tuple(sizes))])


def batch_to_space(context: Context, operator: Operator) -> None:
    (blocks, edges), sizes = (
        _blocks(context, operator, operator.outputs[0]),
        [*operator.inputs[0].shape],
    )
    sequence: list[ops.Op] = []
    for axis, block in reversed(list(enumerate(blocks, 1))):
        sizes[0] //= block
        parts = (sizes[0], block, math.prod(sizes[1 : axis + 1]), math.prod(sizes[axis + 1 :]))
        sizes[axis] *= block
        sequence += [ops.Reshape(parts), ops.Transpose((0, 2, 1, 3))]
    crop = layout.pad(tuple(sizes), [(-before, -after, 0) for before, after in edges])
    _move(context, operator, [*sequence, ops.Reshape(tuple(sizes)), *crop])


def _blocks(context: Context, operator: Operator, whole: Tensor) -> tuple[list[int], list[Any]]:
    """The block sizes, and what is padded or cropped at the ends of each axis."""
    if whole.shape[0] != 1:  # With more, the examples would no longer come first.
        raise UnsupportedOpError("its batch size is not 1")
    blocks, numbers = _numbers(context, operator, 1), _numbers(context, operator, 2)
    edges = [(0, 0), *zip(numbers[::2], numbers[1::2], strict=True)]
    return blocks, edges + [(0, 0)] * (len(whole.shape) - len(edges))


def _move(context: Context, operator: Operator, sequence: list[ops.Op]) -> None:
    (y,) = operator.outputs
    context.finish(y, context.emit_all(y, sequence, context.read(operator.inputs[0])))


def _numbers(context: Context, operator: Operator, position: int) -> list[int]:
    values = context.values(operator.inputs[position])
    if values.size > 2 * MAX_RANK or values.dtype.kind != "i":
        raise ValueError(f"{operator.code} has an impossible list of axes or positions")
    return values.ravel().tolist()
