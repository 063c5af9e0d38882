"""Formats, ranges and rounding: pure functions on arrays."""

from qjax.numerics import ranges
from qjax.numerics.fake import fake_quant
from qjax.numerics.learned import learned_fake_quant
from qjax.numerics.packing import PackedQArray, pack, pack_codes, unpack_codes
from qjax.numerics.qarray import QArray, dequantize, quantize
from qjax.numerics.scales import find_range, scale_and_zero_point
from qjax.numerics.spec import Spec

__all__ = [
    "PackedQArray",
    "QArray",
    "Spec",
    "dequantize",
    "fake_quant",
    "find_range",
    "learned_fake_quant",
    "pack",
    "pack_codes",
    "quantize",
    "ranges",
    "scale_and_zero_point",
    "unpack_codes",
]
