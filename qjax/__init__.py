"""Differentiable quantization for JAX: what you train is what you ship, bit for bit."""

from qjax import fixed_point, fp8, interop, linen, lut, nnx
from qjax.errors import FileFormatError, NotCalibratedError, RecipeError, UnsupportedOpError
from qjax.files import read_constants
from qjax.integer.model import IntegerModel
from qjax.nnx.batch_norm import reestimate_batch_norm
from qjax.nnx.mixing import mix_precision
from qjax.nnx.report import report
from qjax.nnx.verbs import calibrate, convert, wrap
from qjax.numerics import QArray, Spec, dequantize, fake_quant, learned_fake_quant, pack, quantize
from qjax.numerics.distillation import distillation_loss
from qjax.recipe import Recipe
from qjax.saving import export, load
from qjax.verification import verify
from qjax.wrapping.arguments import Arguments
from qjax.wrapping.functions import transform
from qjax.xla.functions import conv_general_dilated, dot_general

__all__ = [
    "Arguments",
    "FileFormatError",
    "IntegerModel",
    "NotCalibratedError",
    "QArray",
    "Recipe",
    "RecipeError",
    "Spec",
    "UnsupportedOpError",
    "calibrate",
    "conv_general_dilated",
    "convert",
    "dequantize",
    "distillation_loss",
    "dot_general",
    "export",
    "fake_quant",
    "fixed_point",
    "fp8",
    "interop",
    "learned_fake_quant",
    "linen",
    "load",
    "lut",
    "mix_precision",
    "nnx",
    "pack",
    "quantize",
    "read_constants",
    "reestimate_batch_norm",
    "report",
    "transform",
    "verify",
    "wrap",
]
