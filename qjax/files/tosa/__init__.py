"""TOSA 1.0 flatbuffers, in the integer profile. Only int16 codes need an extension."""

from qjax.files.tosa.constants import read_constants, write_constants
from qjax.files.tosa.operators import SUPPORT
from qjax.files.tosa.writing import encode, inexact

__all__ = ["SUPPORT", "encode", "inexact", "read_constants", "write_constants"]
