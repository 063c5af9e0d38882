"""Formats, ranges and rounding: pure functions on arrays."""

from qjax.numerics import ranges
from qjax.numerics.fake import fake_quant
from qjax.numerics.qarray import QArray, dequantize, quantize
from qjax.numerics.scales import find_range, scale_and_zero_point
from qjax.numerics.spec import Spec

__all__ = [
    "QArray",
    "Spec",
    "dequantize",
    "fake_quant",
    "find_range",
    "quantize",
    "ranges",
    "scale_and_zero_point",
]
