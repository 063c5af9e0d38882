"""Arithmetic on int16 codes."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qjax.files.tosa import arithmetic
from qjax.files.tosa.arithmetic import rescale, shift_away
from qjax.files.tosa.block import Block, Tensor
from qjax.files.tosa.factors import MAX_CENTRED, MAX_WIDE, Factor
from qjax.integer import ops
from qjax.integer.ops.wide import ADD16_HEADROOM

ONE, ONE_SHIFT = 2**14, 14  # The factor 1, with a multiplier of 16 bits.


def elementwise(op: ops.Op, block: Block, site: ops.Site, *xs: Tensor) -> Tensor:
    c = site.constants
    if isinstance(op, ops.Table16):
        return rescale(block, arithmetic.look_up(block, xs[0], c["entries"]), 2**30, 37, np.int16)
    if isinstance(op, ops.Rescale):
        return arithmetic.clamp(block, _change_grid(block, site, xs[0]), c["clamp"])
    if isinstance(op, ops.Add16):
        shifts = c["input_shifts"] - ADD16_HEADROOM
        a, b = (shift_away(block, *pair, np.int32) for pair in zip(xs, shifts, strict=True))
        acc = arithmetic.binary(block, "SUB" if op.subtract else "ADD", a, b)
    else:
        acc = arithmetic.multiply(block, xs[0], xs[1])
    return arithmetic.clamp(block, _shift_twice(block, acc, min(int(c["shift"]), 32)), c["clamp"])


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


def _change_grid(block: Block, site: ops.Site, x: Tensor) -> Tensor:
    (source,), target = site.inputs, site.output
    factor = Factor.of(site.constants["multiplier"], site.constants["shift"], double=True)
    bound = MAX_WIDE if source.bits == 16 else MAX_CENTRED
    if bound < factor.limit:
        zero_points = source.zero_point, target.zero_point
        return arithmetic.scale(block, x, factor, target.dtype, zero_points)
    centred = arithmetic.widen(block, x, source.zero_point)
    return arithmetic.requantize(block, centred, bound, factor, target)


def _halve(block: Block, x: Tensor, dtype: DTypeLike) -> Tensor:
    """With ties up. A short multiplier puts no limit on `x`."""
    return rescale(block, x, ONE, ONE_SHIFT + 1, dtype, multiplier_type=np.int16)


def _shift_twice(block: Block, x: Tensor, bits: int) -> Tensor:
    """To int16, from sizes up to 2^30: one bit goes with ties up, the rest with ties away."""
    if bits == 1:
        return _halve(block, x, np.int16)
    if block.has_double_round:
        return rescale(block, x, 2**30, 30 + bits, np.int16, twice=True)
    return shift_away(block, _halve(block, x, np.int32), bits - 1, np.int16)
