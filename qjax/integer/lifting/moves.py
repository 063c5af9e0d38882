"""Rules for the equations that only rearrange an activation."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from qjax.integer import ops
from qjax.integer.graph import Shape
from qjax.integer.lifting import layout, operands
from qjax.integer.lifting.builder import Builder, unsupported
from qjax.numerics.exact import HUGE
from qjax.tracing.constants import fixed_value
from qjax.tracing.program import Equation, Value

_MAX_RANK = 5  # The most that all runtimes take.


def reshape(builder: Builder, equation: Equation) -> None:
    shape = equation.inputs[0].shape
    order = (equation.name == "reshape" and equation.params["dimensions"]) or range(len(shape))
    permuted = tuple(shape[axis] for axis in order)
    sequence = layout.transpose(order) + layout.reshape(permuted, equation.outputs[0].shape)
    _move(builder, equation, sequence)


def transpose(builder: Builder, equation: Equation) -> None:
    shape, order = equation.inputs[0].shape, equation.params["permutation"]
    sequence = layout.transpose(order)
    if len(shape) > _MAX_RANK:  # As in a pixel shuffle. Axes that stay side by side move as one.
        breaks = np.flatnonzero(np.diff(order) != 1) + 1
        runs = [run.tolist() for run in np.split(np.array(order), breaks)]
        sequence = [
            *layout.reshape(shape, layout.merged_shape(shape, sorted(runs))),
            *layout.transpose([*map(sorted(runs).index, runs)]),
            *layout.reshape(layout.merged_shape(shape, runs), equation.outputs[0].shape),
        ]
    _move(builder, equation, sequence)


def reverse(builder: Builder, equation: Equation) -> None:
    axes, rank = equation.params["dimensions"], len(equation.inputs[0].shape)
    slices = tuple((None, None, -1 if axis in axes else 1) for axis in range(rank))
    _move(builder, equation, [ops.Slice(slices)])


def static_slice(builder: Builder, equation: Equation) -> None:
    shape, params = equation.inputs[0].shape, equation.params
    steps = params["strides"] or [1] * len(shape)
    bounds = zip(params["start_indices"], params["limit_indices"], steps, strict=True)
    _move(builder, equation, layout.crop(shape, list(bounds)))


def dynamic_slice(builder: Builder, equation: Equation) -> None:
    x, *indices = equation.inputs
    bounds = []
    for size, length, index in zip(x.shape, equation.outputs[0].shape, indices, strict=True):
        start = int(np.clip(_fixed(equation, index, "its position"), 0, size - length))
        bounds.append((start, start + length, 1))
    _move(builder, equation, layout.crop(x.shape, bounds))


def split(builder: Builder, equation: Equation) -> None:
    shape, axis = equation.inputs[0].shape, equation.params["axis"]
    sizes = equation.params.get("sizes", [1] * shape[axis])
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    for output, (start, stop) in zip(equation.outputs, edges, strict=True):
        if builder.readers[output]:
            sequence = layout.piece(shape, axis, start, stop, output.shape)
            _move(builder, equation, sequence, output)


def pad(builder: Builder, equation: Equation) -> None:
    x, fill = equation.inputs
    value = float(_fixed(equation, fill, "its padding value").astype(float).clip(-HUGE, HUGE))
    readers = builder.readers[equation.outputs[0]]
    saturates = value < 0 and all(r and r.name == "reduce_window_max" for r in readers)
    sequence = [
        dataclasses.replace(op, saturates=saturates) if isinstance(op, ops.Pad) else op
        for op in layout.pad(x.shape, equation.params["padding_config"], value)
    ]
    _move(builder, equation, sequence)


def gather(builder: Builder, equation: Equation) -> None:
    """Fixed positions along one axis, as in a nearest-neighbour resize."""
    (x, indices), (y,) = equation.inputs, equation.outputs
    positions = _fixed(equation, indices, "its index").ravel()
    axis, *others = equation.params["dimension_numbers"].start_index_map
    whole = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if (
        others
        or tuple(equation.params["slice_sizes"]) != whole
        or y.shape != (*x.shape[:axis], len(positions), *x.shape[axis + 1 :])
        or axis in equation.params["dimension_numbers"].offset_dims
        or not 0 <= positions.min() <= positions.max() < x.shape[axis]
    ):
        raise unsupported(equation, "it is not a list of positions along one axis")
    (tensor,), copies = builder.begin(x), len(positions) // x.shape[axis]
    if np.array_equal(positions, np.arange(x.shape[axis]).repeat(copies)):
        tensor = builder.emit(
            ops.Reshape((math.prod(x.shape[: axis + 1]), math.prod(x.shape[axis + 1 :]))), tensor
        )
        tensor = builder.emit(ops.Reshape(y.shape), builder.emit(ops.Concat(1), *[tensor] * copies))
    else:
        pieces = {
            at: builder.emit_all(layout.piece(x.shape, axis, at, at + 1, whole), tensor)
            for at in np.unique(positions).tolist()
        }
        tensor = builder.emit(ops.Concat(axis), *(pieces[at] for at in positions.tolist()))
    builder.end(y, tensor)


def concatenate(builder: Builder, equation: Equation) -> None:
    """Also `stack`, whose pieces lack the axis."""
    axis = int(equation.params["dimension" if equation.name == "concatenate" else "axis"])
    pieces = [value for value in equation.inputs if all(value.shape)]
    computed = [value for value in pieces if value.is_activation]
    if not computed:
        raise unsupported(equation, "all of its pieces that depend on the input are empty")
    builder.begin(*computed)
    tensors = [builder.tensors.get(x) or operands.beside(builder, x, computed[0]) for x in pieces]
    if equation.name == "stack":
        shape = (*pieces[0].shape[:axis], 1, *pieces[0].shape[axis:])
        tensors = [builder.emit(ops.Reshape(shape), tensor) for tensor in tensors]
    joined = builder.emit(ops.Concat(axis), *tensors) if len(tensors) > 1 else tensors[0]
    builder.end(equation.outputs[0], joined)


def repeat(builder: Builder, equation: Equation) -> None:
    """`broadcast_in_dim` and `tile`, as copies side by side."""
    (x,), (y,) = equation.inputs, equation.outputs
    axes = equation.params.get("broadcast_dimensions", range(len(x.shape)))
    sizes = dict(zip(axes, x.shape, strict=True))
    shape: Shape = tuple(sizes.get(axis, 1) for axis in range(len(y.shape)))
    tensor = builder.emit_all(layout.reshape(x.shape, shape), *builder.begin(x))
    builder.end(y, tiled(builder, tensor, shape, y.shape))


def tiled(builder: Builder, tensor: str, shape: Shape, wanted: Shape) -> str:
    for axis in reversed(range(len(shape))):
        if (copies := wanted[axis] // shape[axis]) > 1:
            tensor = builder.emit(ops.Concat(axis), *[tensor] * copies)
    return tensor


def _move(
    builder: Builder, equation: Equation, sequence: Sequence[ops.Op], output: Value | None = None
) -> None:
    tensor = builder.emit_all(sequence, *builder.begin(equation.inputs[0]))
    builder.end(output or equation.outputs[0], tensor)


def _fixed(equation: Equation, value: Value, what: str) -> np.ndarray:
    if (array := fixed_value(value)) is None:
        raise unsupported(equation, f"{what} is not a fixed number")
    return array
