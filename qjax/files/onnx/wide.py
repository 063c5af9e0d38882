"""Arithmetic on int16 codes, in float64. No step rounds a result that does not saturate."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from qjax.files.onnx import rounding
from qjax.files.onnx.builder import Builder, Tensor
from qjax.integer import ops
from qjax.integer.ops.wide import ADD16_HEADROOM

_TIP = 1 + 2.0**-30  # Takes a tie of an int16 away from zero, and moves nothing else onto one.


def squeezed(add: Builder, xs: Sequence[Tensor], write: Callable[[Sequence[Tensor]], str]) -> str:
    """ONNX Runtime broadcasts a scalar 20 times more slowly if the last axis has length 1."""
    if any(x.shape[-1:] != (1,) for x in xs) or max(len(x.shape) for x in xs) < 3:
        return write(xs)
    last = np.array([-1], np.int64)
    xs = [Tensor(add("Squeeze", x.name, last), x.shape[:-1], x.grid) for x in xs]
    return add("Unsqueeze", write(xs), last)


def write(op: ops.Op, add: Builder, site: ops.Site, xs: Sequence[Tensor]) -> str:
    """An op without weights, before its clamp."""
    c, names = site.constants, [x.name for x in xs]
    if isinstance(op, ops.Table16):
        return _interpolate(add, names[0], c["entries"].astype(np.float64))
    shift = int(c["shift"])
    if isinstance(op, ops.Rescale):
        x = names[0] if xs[0].grid.bits == 16 else add.cast(rounding.centre(add, xs[0]), np.float64)
        steps = _round_twice(add, x, int(c["multiplier"]), shift)
        if site.output.bits == 16:
            return steps
        return rounding.to_codes(add, add.cast(steps, np.float32), site.output.zero_point)
    if isinstance(op, ops.MatMul16):
        return scaled(add, add("MatMul", *names), 2.0**-shift * (shift <= 32))
    if isinstance(op, ops.Add16):
        shifts = c["input_shifts"] - ADD16_HEADROOM
        terms = (_shift_away(add, *pair) for pair in zip(names, shifts, strict=True))
        total = add("Sub" if op.subtract else "Add", *terms)
    else:
        total = add("Mul", *names)
    return _round_twice(add, total, 2**30, 30 + min(shift, 32))


def scaled(add: Builder, x: str, factor: ArrayLike, offset: ArrayLike = 0) -> str:
    """`x * factor + offset`, rounded with ties up."""
    product = add("Mul", x, np.asarray(factor, np.float64))
    return add("Floor", add("Add", product, np.asarray(offset, np.float64) + 0.5))


def by_bytes(add: Builder, x: str, linear: Callable[[str, np.ndarray], str]) -> str:
    """`linear` takes uint8 and their zero point, and gives int32."""
    raised = add.cast(add("Add", x, np.float64(2**15)), np.int32)
    high = linear(add.cast(add("Div", raised, np.int32(256)), np.uint8), np.array(128, np.uint8))
    low = linear(add.cast(raised, np.uint8), np.array(0, np.uint8))
    high = add("Mul", add.cast(high, np.float64), np.float64(256))
    return add("Add", high, add.cast(low, np.float64))


def _shift_away(add: Builder, x: str, bits: int) -> str:
    factor = np.float64(2.0**-bits)
    return scaled(add, x, factor * _TIP) if bits > 0 else add("Mul", x, factor)


def _round_twice(add: Builder, x: str, multiplier: int, shift: int) -> str:
    """`fixed_point.requantize`: its first rounding moves the product 2^30 away from zero."""
    if shift <= 31:
        return scaled(add, x, multiplier / 2**shift)
    product = x if multiplier == 2**30 else add("Mul", x, np.float64(multiplier / 2**30))
    return scaled(add, add("Add", product, add("Sign", product)), 2.0 ** (30 - shift))


def _interpolate(add: Builder, x: str, entries: np.ndarray) -> str:
    """Each of the 512 pieces is a line over the codes themselves."""
    slopes = np.diff(entries) / 128
    intercepts = entries[:-1] - slopes * np.arange(-(2**15), 2**15, 128) + 0.5
    piece = add.cast(add("Add", add("Mul", x, np.float64(1 / 128)), np.float64(256)), np.int32)
    rise = add("Mul", x, add.look_up(slopes, piece))
    return add("Floor", add("Add", rise, add.look_up(intercepts, piece)))
