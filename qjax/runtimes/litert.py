"""LiteRT and tflite-micro."""

import functools
import importlib.util
import pathlib
from typing import Any

import numpy as np

from qjax.runtimes.base import Run, Runtime


def open_litert(path: pathlib.Path, resolver: str, threads: int = 1) -> Run:
    interpreter = _interpreter(path, resolver, threads)
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(*codes: np.ndarray) -> list[np.ndarray]:
        for details, x in zip(inputs, codes, strict=True):
            interpreter.set_tensor(details["index"], np.asarray(x))
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in outputs]

    return run


def _interpreter(path: pathlib.Path, resolver: str, threads: int = 1) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kind = OpResolverType[resolver]
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kind, num_threads=threads)
    interpreter.allocate_tensors()
    return interpreter


def _open_micro(path: pathlib.Path) -> Run:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    # Its Python wrapper tells neither how many outputs there are nor what arena they need.
    described = _interpreter(path, "BUILTIN_REF")
    count = len(described.get_output_details())
    elements = sum(int(np.prod(tensor["shape"])) for tensor in described.get_tensor_details())
    interpreter = Interpreter.from_file(str(path), arena_size=min(2**20 + 4 * elements, 2**30))

    def run(*codes: np.ndarray) -> list[np.ndarray]:
        for position, x in enumerate(codes):
            interpreter.set_input(np.array(x, order="C"), position)
        interpreter.invoke()
        return [interpreter.get_output(position).copy() for position in range(count)]

    return run


def _runtime(name: str, open_file: Any, *packages: str) -> Runtime:
    def is_installed() -> bool:
        return all(importlib.util.find_spec(p.replace("-", "_")) for p in packages)

    return Runtime(name, ".tflite", is_installed, open_file, f"pip install {' '.join(packages)}")


RUNTIMES = (
    _runtime(
        "LiteRT reference", functools.partial(open_litert, resolver="BUILTIN_REF"), "ai-edge-litert"
    ),
    _runtime("LiteRT XNNPACK", functools.partial(open_litert, resolver="AUTO"), "ai-edge-litert"),
    _runtime("tflite-micro", _open_micro, "ai-edge-litert", "tflite-micro"),
)
