"""The quantization conventions of TensorFlow, Arm NN and MLIR."""

from qjax.interop.armnn import dequantize_buffer
from qjax.interop.mlir_constants import quantize_constant
from qjax.interop.mlir_parser import parse_mlir_type
from qjax.interop.mlir_types import UniformType, mlir_type
from qjax.interop.tensorflow import quantize_v2

__all__ = [
    "UniformType",
    "dequantize_buffer",
    "mlir_type",
    "parse_mlir_type",
    "quantize_constant",
    "quantize_v2",
]
