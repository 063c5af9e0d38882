"""LiteRT's .tflite format."""

import importlib.util

if importlib.util.find_spec("ai_edge_litert") is None:
    raise ModuleNotFoundError(
        ".tflite files need LiteRT's schema. Run `pip install ai-edge-litert`, or "
        "install qjax with its `litert` extra.",
        name="ai_edge_litert",
    )

from qjax.files.tflite.constants import read_constants
from qjax.files.tflite.importing import decode
from qjax.files.tflite.parsing import input_types
from qjax.files.tflite.writing import SUPPORT, encode, inexact

__all__ = ["SUPPORT", "decode", "encode", "inexact", "input_types", "read_constants"]
