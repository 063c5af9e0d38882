"""The roundings of the ops on int16 codes."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qjax.files.tosa.arithmetic import rescale, shift_away
from qjax.files.tosa.block import Block, Tensor

ONE, ONE_SHIFT = 2**14, 14  # The factor 1, with a multiplier of 16 bits.


def from_int48(
    block: Block, acc: Tensor, bound: ArrayLike, multiplier: ArrayLike, shift: ArrayLike
) -> Tensor:
    """Of a sum whose size is at most `bound`, with ties up. Nothing can clip int48 first."""
    if np.any(np.ldexp(np.multiply(bound, multiplier, dtype=float), np.negative(shift)) >= 2**31):
        raise block.unsupported(
            "its results can be 65,536 times as large as its output's range, where RESCALE is "
            "undefined"
        )
    return rescale(block, acc, multiplier, shift, np.int16, multiplier_type=np.int16)


def shift_up(block: Block, x: Tensor, bits: int, dtype: DTypeLike) -> Tensor:
    """`x / 2^bits` with ties up. A short multiplier puts no limit on `x`."""
    return rescale(block, x, ONE, ONE_SHIFT + bits, dtype, multiplier_type=np.int16)


def shift_twice(block: Block, x: Tensor, bits: int) -> Tensor:
    """To int16, from sizes up to 2^30: one bit goes with ties up, the rest with ties away."""
    if bits == 1:
        return shift_up(block, x, 1, np.int16)
    if block.has_double_round:
        return rescale(block, x, 2**30, 30 + bits, np.int16, twice=True)
    return shift_away(block, shift_up(block, x, 1, np.int32), bits - 1, np.int16)
