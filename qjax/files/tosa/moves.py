"""Selecting and rearranging values. A move that would change nothing is left out."""

import math
from collections.abc import Sequence

import numpy as np

from qjax.files.tosa.block import MAX_CONCAT_INPUTS, MAX_WINDOW, PROPAGATE_NAN, Block, Tensor
from qjax.integer.graph import Shape
from qjax.kernels.windows import Window


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if a == axis % len(shape) else old for a, old in enumerate(shape))


def reshape(block: Block, x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else block.operator("RESHAPE", [x, shape], shape)


def along_channels(block: Block, x: Tensor, result: Shape) -> Tensor:
    """An operand at the rank of its `result`.

    NPUs work on many channels at once. So if the result has one, that axis becomes the first.
    """
    shape = (*[1] * (len(result) - len(x.shape)), *x.shape)
    return reshape(block, x, (1, *shape[:-1]) if result[-1:] == (1,) else shape)


def pad(block: Block, x: Tensor, widths: Sequence[tuple[int, int]], value: int) -> Tensor:
    if not np.any(widths):
        return x
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    fill = block.constant([value], x.element.dtype)
    return block.operator("PAD", [x, np.ravel(widths).tolist(), fill], shape)


def crop(block: Block, x: Tensor, shape: Shape, starts: Sequence[int] | None = None) -> Tensor:
    starts = starts or [0] * len(shape)
    return x if x.shape == shape else block.operator("SLICE", [x, starts, shape], shape)


def concat(block: Block, xs: Sequence[Tensor], axis: int) -> Tensor:
    if len(xs) == 1:
        return xs[0]
    if len(xs) > MAX_CONCAT_INPUTS:
        starts = range(0, len(xs), MAX_CONCAT_INPUTS)
        parts = [concat(block, xs[start : start + MAX_CONCAT_INPUTS], axis) for start in starts]
        return concat(block, parts, axis)
    shape = resized(xs[0].shape, axis, sum(x.shape[axis] for x in xs))
    return block.operator("CONCAT", xs, shape, axis % len(shape))


def reduce(block: Block, code: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Over `axes`, which keep length 1."""
    for axis in axes:
        if x.shape[axis] > 1:
            nan_mode = [PROPAGATE_NAN] if code == "REDUCE_MAX" else []
            x = block.operator(code, [x], resized(x.shape, axis, 1), axis % len(x.shape), *nan_mode)
    return x


def select(block: Block, x: Tensor, indices: Sequence[range]) -> Tensor:
    """A slice with any steps, which TOSA's SLICE lacks."""
    spans = tuple(abs(r[-1] - r[0]) + 1 for r in indices)
    x = crop(block, x, spans, [min(r[0], r[-1]) for r in indices])
    for axis, r in enumerate(indices):
        if len(r) > 1 and abs(r.step) > 1:
            x = _every(block, x, axis, abs(r.step))
        if len(r) > 1 and r.step < 0:
            x = block.operator("REVERSE", [x], x.shape, axis)
    return x


def _every(block: Block, x: Tensor, axis: int, step: int) -> Tensor:
    """Cuts the axis into rows of `step`, and keeps the first entry of each."""
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    count = -(-length // step)
    rows = reshape(block, x, (outer, length, inner))
    rows = pad(block, rows, [(0, 0), (0, -length % step), (0, 0)], 0)
    rows = reshape(block, rows, (outer, count, step * inner))
    return reshape(block, crop(block, rows, (outer, count, inner)), resized(x.shape, axis, count))


def fit_window(block: Block, x: Tensor, window: Window) -> tuple[Tensor, list[int], list[int]]:
    """The input, the padding and the strides of an operator with a window.

    TOSA's last window must end where the padded input does, so what no window reaches is cut off.
    """
    sizes, padding, strides = [], [], []
    for axis, (before, after) in enumerate(window.padding):
        size, stride = x.shape[axis + 1], window.strides[axis]
        travel = before + size + after - window.extent(axis)
        after -= travel % stride
        if size + after < 1:  # Every window lies in the padding, and one value must be left.
            raise block.unsupported("its windows see nothing but padding")
        sizes.append(size + min(after, 0))
        padding += [before, max(after, 0)]
        strides.append(stride if travel >= stride else 1)
    spans = [size * dilation for size, dilation in zip(window.size, window.dilation, strict=True)]
    if max(*spans, *padding, *strides) > MAX_WINDOW:
        raise block.unsupported(f"its window, stride or padding is longer than {MAX_WINDOW}")
    return crop(block, x, (x.shape[0], *sizes, x.shape[3])), padding, strides
