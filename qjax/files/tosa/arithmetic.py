"""int32 arithmetic, and the way from a sum back to codes."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qjax.files.tosa.block import DOUBLE_ROUND, PROPAGATE_NAN, SINGLE_ROUND, Block, Tensor
from qjax.files.tosa.factors import Factor
from qjax.fixed_point import multiplier_and_shift
from qjax.integer.grid import Grid

ZeroPoints = tuple[ArrayLike, ArrayLike]  # Of an input and of an output.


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
    """`a * b / 2^shift` in int32, with ties up."""
    inputs = [a, b, block.constant([shift], np.int8)]
    return block.operator("MUL", inputs, np.broadcast_shapes(a.shape, b.shape), dtype=np.int32)


def clip(block: Block, x: Tensor, low: ArrayLike, high: ArrayLike) -> Tensor:
    """Of int32, which CLAMP does not take."""
    return binary(block, "MINIMUM", binary(block, "MAXIMUM", x, low), high)


def clamp(block: Block, codes: Tensor, bounds: np.ndarray) -> Tensor:
    limits = np.iinfo(codes.element.dtype)
    if tuple(bounds) == (limits.min, limits.max):
        return codes
    low, high = codes.element.to_bytes(bounds).reshape(2, -1)
    return block.operator("CLAMP", [codes], codes.shape, low, high, PROPAGATE_NAN)


def look_up(block: Block, codes: Tensor, entries: np.ndarray) -> Tensor:
    """int16 codes give int32, with 7 bits of fraction."""
    dtype = codes.element.dtype
    inputs = [codes, block.constant(entries, dtype)]
    return block.operator("TABLE", inputs, codes.shape, dtype=np.int8 if dtype == np.int8 else "i4")


def widen(block: Block, codes: Tensor, zero_point: ArrayLike, times: int = 1) -> Tensor:
    """`(codes - zero_point) * times` in int32, for `times` up to 2^20."""
    return rescale(block, codes, *multiplier_and_shift(times), np.int32, (zero_point, 0))


def narrow(block: Block, x: Tensor, zero_point: int) -> Tensor:
    """`x + zero_point`, saturated to int8."""
    return rescale(block, x, *multiplier_and_shift(1), np.int8, (0, zero_point))


def shift_away(
    block: Block, x: Tensor, bits: ArrayLike, dtype: DTypeLike, zero_point: ArrayLike = 0
) -> Tensor:
    """`x / 2^bits` with ties away from zero, for sizes below both 2^30 and 2^(29 + bits)."""
    # A multiplier one above a power of two tips the ties, and is too little to move other values.
    return rescale(block, x, 2**30 + np.greater(bits, 0), np.add(30, bits), dtype, (0, zero_point))


def scale(
    block: Block, x: Tensor, factor: Factor, dtype: DTypeLike, zero_points: ZeroPoints = (0, 0)
) -> Tensor:
    """The values of `x`, less their zero point, must lie below `factor.limit`."""
    multiplier, shift = factor.multiplier, factor.shift
    if block.has_double_round or not factor.rounds_twice:
        return rescale(block, x, multiplier, shift, dtype, zero_points, twice=factor.rounds_twice)
    x = rescale(block, x, multiplier, np.minimum(shift, 31), np.int32, (zero_points[0], 0))
    return shift_away(block, x, np.maximum(shift - 31, 0), dtype, zero_points[1])


def requantize(block: Block, acc: Tensor, bound: ArrayLike, factor: Factor, output: Grid) -> Tensor:
    """The codes of an int32 sum whose size is at most `bound`."""
    if np.any(bound >= factor.limit):
        # RESCALE is undefined for such sums. They saturate anyway, so they are clipped first.
        saturated = 2 ** np.iinfo(output.dtype).bits + 1
        enough = np.ceil(saturated * 2.0**factor.shift / np.maximum(factor.multiplier, 1))
        enough = np.minimum(np.where(factor.multiplier > 0, enough, 0), bound)
        if np.any(enough >= factor.limit):
            raise block.unsupported("its sums can be larger than RESCALE takes at its scales")
        acc = clip(block, acc, -enough, enough)
    return scale(block, acc, factor, output.dtype, (0, output.zero_point))


def rescale(
    block: Block,
    x: Tensor,
    multiplier: ArrayLike,
    shift: ArrayLike,
    dtype: DTypeLike,
    zero_points: ZeroPoints = (0, 0),
    *,
    multiplier_type: DTypeLike = np.int32,
    twice: bool = False,
) -> Tensor:
    multiplier, shift = np.broadcast_arrays(np.ravel(multiplier), np.ravel(shift))
    inputs = [
        x,
        block.constant(multiplier, multiplier_type),
        block.constant(shift, np.int8),
        block.constant(np.ravel(zero_points[0]), x.element.dtype),
        block.constant(np.ravel(zero_points[1]), dtype),
    ]
    is_32_bit, per_channel, is_unsigned = multiplier_type is np.int32, multiplier.size > 1, False
    rounding = DOUBLE_ROUND if twice else SINGLE_ROUND
    attributes = is_32_bit, rounding, per_channel, is_unsigned, is_unsigned
    return block.operator("RESCALE", inputs, x.shape, *attributes, dtype=dtype)
