"""Differentiable quantization for JAX."""

from qjax import fixed_point, fp8, lut
from qjax.numerics import QArray, Spec, dequantize, fake_quant, quantize

__all__ = ["QArray", "Spec", "dequantize", "fake_quant", "fixed_point", "fp8", "lut", "quantize"]
