"""int32 arithmetic, and the way from a sum back to int8 with SINGLE_ROUND alone."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qjax.files.tosa.block import PROPAGATE_NAN, SINGLE_ROUND, Block, Tensor
from qjax.files.tosa.factors import Factor
from qjax.fixed_point import multiplier_and_shift
from qjax.integer.grid import HIGHEST, LOWEST

_SATURATED = 257  # A result this many steps from the zero point is clamped, however it rounds.


def binary(block: Block, code: str, a: Tensor, b: Tensor | ArrayLike, *attributes: bool) -> Tensor:
    b = b if isinstance(b, Tensor) else constant_like(block, b, a)
    nan_mode = [PROPAGATE_NAN] if code in ("MAXIMUM", "MINIMUM") else []
    shape = np.broadcast_shapes(a.shape, b.shape)
    return block.operator(code, [a, b], shape, *attributes, *nan_mode)


def constant_like(block: Block, values: ArrayLike, like: Tensor) -> Tensor:
    """One value, or one for each channel, with the rank of `like`."""
    shape = (*[1] * (len(like.shape) - 1), -1) if like.shape else ()
    return block.constant(np.reshape(values, shape), np.int32)


def multiply(block: Block, a: Tensor, b: Tensor, shift: int = 0) -> Tensor:
    """`a * b / 2^shift`, with ties up."""
    inputs = [a, b, block.constant([shift], np.int8)]
    return block.operator("MUL", inputs, np.broadcast_shapes(a.shape, b.shape))


def clip(block: Block, x: Tensor, low: ArrayLike, high: ArrayLike) -> Tensor:
    """Of int32, which CLAMP does not take."""
    return binary(block, "MINIMUM", binary(block, "MAXIMUM", x, low), high)


def clamp(block: Block, codes: Tensor, bounds: np.ndarray) -> Tensor:
    if tuple(bounds) == (LOWEST, HIGHEST):
        return codes
    low, high = np.asarray(bounds, np.int8).view(np.uint8).reshape(2, 1)
    return block.operator("CLAMP", [codes], codes.shape, low, high, PROPAGATE_NAN)


def look_up(block: Block, codes: Tensor, entries: np.ndarray) -> Tensor:
    return block.operator("TABLE", [codes, block.constant(entries, np.int8)], codes.shape)


def widen(block: Block, codes: Tensor, zero_point: ArrayLike, times: int = 1) -> Tensor:
    """`(codes - zero_point) * times` in int32, for `times` up to 2^20."""
    return _rescale(block, codes, *multiplier_and_shift(times), np.int32, zero_point, 0)


def narrow(block: Block, x: Tensor, zero_point: int) -> Tensor:
    """`x + zero_point`, saturated to int8."""
    return _rescale(block, x, *multiplier_and_shift(1), np.int8, 0, zero_point)


def scale(
    block: Block, x: Tensor, factor: Factor, dtype: DTypeLike, zero_point: ArrayLike = 0
) -> Tensor:
    """The values of `x` must lie below `factor.limit`."""
    multiplier, shift = factor.multiplier, factor.shift
    if factor.rounds_twice:
        x = _rescale(block, x, multiplier, np.minimum(shift, 31), np.int32, 0, 0)
        # The second step is a shift whose ties go away from zero. A multiplier one above a power
        # of two tips them, and is too little to move any other value.
        multiplier, shift = 2**30 + (shift > 31), np.maximum(shift, 31) - 1
    return _rescale(block, x, multiplier, shift, dtype, 0, zero_point)


def requantize(
    block: Block, acc: Tensor, bound: ArrayLike, factor: Factor, zero_point: ArrayLike
) -> Tensor:
    """The codes of a sum whose size is at most `bound`."""
    if np.any(bound >= factor.limit):
        # RESCALE is undefined for such sums. They saturate anyway, so they are clipped first.
        enough = np.ceil(_SATURATED * 2.0**factor.shift / np.maximum(factor.multiplier, 1))
        enough = np.minimum(np.where(factor.multiplier > 0, enough, 0), bound)
        if np.any(enough >= factor.limit):
            raise block.unsupported("its sums can be larger than RESCALE takes at its scales")
        acc = clip(block, acc, -enough, enough)
    return scale(block, acc, factor, np.int8, zero_point)


def _rescale(
    block: Block,
    x: Tensor,
    multiplier: ArrayLike,
    shift: ArrayLike,
    dtype: DTypeLike,
    input_zero_point: ArrayLike,
    output_zero_point: ArrayLike,
) -> Tensor:
    multiplier, shift = np.broadcast_arrays(np.ravel(multiplier), np.ravel(shift))
    inputs = [
        x,
        block.constant(multiplier, np.int32),
        block.constant(shift, np.int8),
        block.constant(np.ravel(input_zero_point), x.element.dtype),
        block.constant(np.ravel(output_zero_point), dtype),
    ]
    is_32_bit, per_channel, is_unsigned = True, multiplier.size > 1, False
    attributes = is_32_bit, SINGLE_ROUND, per_channel, is_unsigned, is_unsigned
    return block.operator("RESCALE", inputs, x.shape, *attributes, dtype=dtype)
