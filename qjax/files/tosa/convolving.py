"""The ops with weights, all as convolutions."""

import math

import numpy as np

from qjax.files.factors import wide_shifts
from qjax.files.tosa import moves, wide
from qjax.files.tosa.arithmetic import clamp, requantize
from qjax.files.tosa.block import Block, Tensor
from qjax.files.tosa.elements import element_of
from qjax.files.tosa.factors import factor_of, sum_bound
from qjax.integer import ops
from qjax.integer.graph import Shape
from qjax.kernels.windows import Window


def dense(
    op: ops.Weighted, block: Block, site: ops.Site, x: Tensor, weights: np.ndarray, shape: Shape
) -> Tensor:
    """The values of `x`, taken as rows of K, by weights [K, N]."""
    rows = math.prod(shape[:-1])
    x = moves.reshape(block, x, (1, 1, rows, len(weights)))
    y = convolve(op, block, site, x, weights[None, None], Window((1, 1)), (1, 1, rows, shape[-1]))
    return moves.reshape(block, y, shape)


def convolve(
    op: ops.Weighted,
    block: Block,
    site: ops.Site,
    x: Tensor,
    weights: np.ndarray,
    window: Window,
    shape: Shape,
) -> Tensor:
    c, is_wide = site.constants, isinstance(op, ops.Weighted16)
    sums, bound = element_of(np.int64 if is_wide else np.int32, "A sum"), sum_bound(op, c)
    x, padding, strides = moves.fit_window(block, x, window)
    attributes = padding, strides, list(window.dilation), False, sums.code
    factor = None if is_wide else factor_of(op, site)

    def write(code: str, x: Tensor, kernel: np.ndarray, channels: slice) -> Tensor:
        bias = c["bias"][channels]
        inputs = [x, block.constant(kernel, np.int8), block.constant(bias, sums.dtype)]
        inputs += [block.constant([site.inputs[0].zero_point], x.element.dtype)]
        inputs += [block.constant([0], np.int8)]
        acc = block.operator(code, inputs, (*shape[:3], len(bias)), *attributes, dtype=sums.dtype)
        if factor is None:
            shift = wide_shifts(c)[channels]
            codes = wide.from_int48(block, acc, bound[channels], c["numerator"][channels], shift)
        else:
            codes = requantize(block, acc, bound[channels], factor.part(channels), site.output)
        return clamp(block, codes, c["clamp"])

    depth, groups = weights.shape[2], x.shape[3] // weights.shape[2]
    if depth == 1 and groups > 1:
        return write("DEPTHWISE_CONV2D", x, weights.reshape(*window.size, groups, -1), slice(None))
    width, parts = shape[3] // groups, []
    for group in range(groups):
        part = moves.crop(block, x, (*x.shape[:3], depth), (0, 0, 0, group * depth))
        channels = slice(group * width, (group + 1) * width)
        parts.append(write("CONV2D", part, weights[..., channels].transpose(3, 0, 1, 2), channels))
    return moves.concat(block, parts, 3)
