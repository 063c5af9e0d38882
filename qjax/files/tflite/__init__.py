"""LiteRT's .tflite format."""

import importlib.util

if importlib.util.find_spec("ai_edge_litert") is None:
    raise ModuleNotFoundError(
        "Writing .tflite files needs LiteRT's schema. Run `pip install ai-edge-litert`, or "
        "install qjax with its `litert` extra.",
        name="ai_edge_litert",
    )

from qjax.files.tflite.writing import encode

__all__ = ["encode"]
