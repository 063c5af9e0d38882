"""ONNX Runtime on the CPU, under its default session options."""

import importlib.util
import pathlib

import numpy as np

from qjax.runtimes.base import Run, Runtime


def open_onnx(path: pathlib.Path) -> Run:
    import onnxruntime  # type: ignore[import-untyped]

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]

    def run(*codes: np.ndarray) -> list[np.ndarray]:
        return session.run(None, dict(zip(names, map(np.asarray, codes), strict=True)))

    return run


def _is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


RUNTIMES = (
    Runtime("ONNX Runtime", ".onnx", _is_installed, open_onnx, "pip install onnx onnxruntime"),
)
