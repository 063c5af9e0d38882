# The public names. Type checkers read this file, and so does __init__.py.

from . import files, fixed_point, fp8, interop, linen, lut, nnx, numerics
from .errors import FileFormatError, NotCalibratedError, RecipeError, UnsupportedOpError
from .files import read_constants
from .integer.model import IntegerModel
from .nnx.batch_norm import reestimate_batch_norm
from .nnx.mixing import mix_precision
from .nnx.report import report
from .nnx.verbs import calibrate, convert, wrap
from .numerics import QArray, Spec, dequantize, fake_quant, learned_fake_quant, pack, quantize
from .numerics.distillation import distillation_loss, feature_loss
from .recipe import Recipe
from .saving import export, load
from .verification import verify
from .wrapping.arguments import Arguments
from .wrapping.functions import transform
from .xla.functions import conv_general_dilated, dot_general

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
    "feature_loss",
    "files",
    "fixed_point",
    "fp8",
    "interop",
    "learned_fake_quant",
    "linen",
    "load",
    "lut",
    "mix_precision",
    "nnx",
    "numerics",
    "pack",
    "quantize",
    "read_constants",
    "reestimate_batch_norm",
    "report",
    "transform",
    "verify",
    "wrap",
]
__version__: str
