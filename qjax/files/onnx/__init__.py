"""The .onnx format, in standard operators of opset 21."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "Writing .onnx files needs the onnx package. Run `pip install onnx`, or install qjax "
        "with its `onnx` extra.",
        name="onnx",
    )

from qjax.files.onnx.operators import SUPPORT
from qjax.files.onnx.writing import encode

__all__ = ["SUPPORT", "encode"]
