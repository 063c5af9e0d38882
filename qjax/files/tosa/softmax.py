"""`ops.Softmax`, step for step, in operators that both Ethos-U NPUs have."""

import numpy as np

from qjax.files.tosa import moves
from qjax.files.tosa.arithmetic import binary, clip, constant_like, look_up, multiply, narrow, widen
from qjax.files.tosa.block import Block, Tensor
from qjax.integer.grid import LOWEST

MAX_LENGTH = 4095  # Each term of the sum can reach 2^19.


def softmax(block: Block, codes: Tensor, table: np.ndarray) -> Tensor:
    if codes.shape[-1] > MAX_LENGTH:
        raise block.unsupported(f"a sum of over {MAX_LENGTH} exponentials can overflow int32")
    largest = widen(block, moves.reduce(block, "REDUCE_MAX", codes, [-1]), 0)
    distance = narrow(block, binary(block, "SUB", largest, widen(block, codes, 0)), LOWEST)
    exponentials = _look_up_int32(block, distance, table)
    terms = binary(block, "ARITHMETIC_RIGHT_SHIFT", exponentials, 12, True)
    total = moves.reduce(block, "REDUCE_SUM", terms, [-1])
    zeros = block.operator("CLZ", [total], total.shape)
    half = binary(block, "LOGICAL_LEFT_SHIFT", total, binary(block, "SUB", zeros, 1))
    # TOSA shifts by at most 31. A longer shift leaves 0, so then the reciprocal is made 0.
    shift = binary(block, "SUB", constant_like(block, 35, zeros), zeros)
    is_short = clip(block, binary(block, "SUB", zeros, 3), 0, 1)
    inverse = multiply(block, _reciprocal(block, half), is_short)
    product, shift = multiply(block, exponentials, inverse, 31), binary(block, "MINIMUM", shift, 31)
    return narrow(block, binary(block, "ARITHMETIC_RIGHT_SHIFT", product, shift, True), LOWEST)


def _look_up_int32(block: Block, codes: Tensor, table: np.ndarray) -> Tensor:
    """TABLE gives one byte at a time."""

    def byte(position: int) -> Tensor:
        entries = (table >> 8 * position & 255) + LOWEST
        return widen(block, look_up(block, codes, entries), LOWEST)

    total = byte(3)
    for position in (2, 1, 0):
        total = binary(block, "ADD", binary(block, "LOGICAL_LEFT_SHIFT", total, 8), byte(position))
    return total


def _reciprocal(block: Block, half: Tensor) -> Tensor:
    slope, one, four = (constant_like(block, c, half) for c in (round(-32 / 17 * 2**29), 2**29, 4))
    inverse = binary(block, "ADD", multiply(block, half, slope, 31), round(48 / 17 * 2**29))
    for _ in range(3):
        error = binary(block, "SUB", one, multiply(block, half, inverse, 31))
        step = multiply(block, multiply(block, inverse, error, 31), four)
        inverse = binary(block, "ADD", inverse, step)
    # Twice the inverse, saturated.
    halves = (binary(block, "MINIMUM", inverse, top) for top in (2**30, 2**30 - 1))
    return binary(block, "ADD", *halves)  # type: ignore[arg-type]
