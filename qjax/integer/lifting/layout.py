"""Sequences of moving ops: between the user's axis order and the ops' own, and for padding."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax.integer import ops
from qjax.integer.graph import Shape
from qjax.tracing.views import View

Axes = Sequence[int]


def nhwc(batch: Axes, spatial: Axes, channels: Axes) -> list[Axes]:
    return [batch, spatial[:-1], spatial[-1:], channels]


def pair(values: Sequence[Any], fill: Any) -> Any:
    """Plain integers for height and width. A single axis is the width."""
    return jax.tree.map(int, (fill, *values)[-2:])


def merged_shape(shape: Shape, groups: Sequence[Axes]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


def merge_axes(shape: Shape, groups: Sequence[Axes]) -> list[ops.Op]:
    """Makes one axis of each group of axes. An empty group gives an axis of length 1."""
    order = [axis for group in groups for axis in group]
    permuted = tuple(shape[axis] for axis in order)
    return transpose(order) + reshape(permuted, merged_shape(shape, groups))


def split_axes(shape: Shape, groups: Sequence[Axes]) -> list[ops.Op]:
    """Undoes `merge_axes(shape, groups)`."""
    order = [axis for group in groups for axis in group]
    permuted = tuple(shape[axis] for axis in order)
    return reshape(merged_shape(shape, groups), permuted) + transpose(np.argsort(order).tolist())


def by_channel(rank: int, channels: Axes) -> list[Axes]:
    """The groups that make NHWC, with these axes as the channels."""
    rest = [axis for axis in range(rank) if axis not in channels]
    return [rest[:1], rest[1:-1], rest[1:][-1:], channels]


def place(view: View, rank: int) -> list[ops.Op]:
    """Lays a value out as it lies in the larger array, with length 1 where it is broadcast."""
    shape = view.value.shape
    order = sorted(range(len(shape)), key=view.axes.__getitem__)
    return transpose(order) + reshape(tuple(shape[a] for a in order), view.shape_within(rank))


def reshape(old: Shape, new: Sequence[int]) -> list[ops.Op]:
    return [] if tuple(new) == old else [ops.Reshape(tuple(map(int, new)))]


def transpose(order: Axes) -> list[ops.Op]:
    return [] if list(order) == sorted(order) else [ops.Transpose(tuple(map(int, order)))]


def crop(shape: Shape, bounds: Sequence[tuple[int, int, int]]) -> list[ops.Op]:
    """Takes (start, stop, step) of each axis. Whole axes are left open, to fit any batch."""
    slices = tuple(
        (int(start) or None, None if stop == size else int(stop), int(step))
        for size, (start, stop, step) in zip(shape, bounds, strict=True)
    )
    return [ops.Slice(slices)] if any(part != (None, None, 1) for part in slices) else []


def piece(shape: Shape, axis: int, start: int, stop: int, result: Shape) -> list[ops.Op]:
    """One part of a split along `axis`. The shape `result` may lack that axis."""
    bounds = [(start, stop, 1) if i == axis else (0, size, 1) for i, size in enumerate(shape)]
    return crop(shape, bounds) + reshape(tuple(stop - start for start, stop, _ in bounds), result)


def pad(shape: Shape, config: Sequence[tuple[int, int, int]], value: float = 0.0) -> list[ops.Op]:
    """`lax.pad`, whose (low, high, interior) can also crop, or space the elements out."""
    sequence: list[ops.Op] = []
    sizes, edges = list(shape), []
    for axis, (low, high, interior) in enumerate(config):
        if interior:
            widths = [(0, 0)] * (len(sizes) + 1)
            widths[axis + 1] = (0, int(interior))
            sequence += [ops.Reshape((*sizes[: axis + 1], 1, *sizes[axis + 1 :]))]
            sizes[axis] *= int(interior) + 1
            sequence += [ops.Pad(tuple(widths), value), ops.Reshape(tuple(sizes))]
        edges.append((int(low), int(high - interior)))
    grown = tuple((max(low, 0), max(high, 0)) for low, high in edges)
    if any(map(any, grown)):
        sequence.append(ops.Pad(grown, value))
    padded = tuple(size + sum(widths) for size, widths in zip(sizes, grown, strict=True))
    kept = [
        (-min(lo, 0), size + min(hi, 0), 1) for size, (lo, hi) in zip(padded, edges, strict=True)
    ]
    return sequence + crop(padded, kept)
