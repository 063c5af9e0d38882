"""Running a .tflite file in the real runtimes."""

import importlib.util
import os
from collections.abc import Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_RESOLVERS = {"LiteRT reference": OpResolverType.BUILTIN_REF, "LiteRT XNNPACK": OpResolverType.AUTO}
# tflite-micro has wheels for Linux on x86-64 only.
RUNTIMES = [*_RESOLVERS, *(["tflite-micro"] if importlib.util.find_spec("tflite_micro") else [])]
_MICRO_ARENA_BYTES = 2**26


class Runner:
    """Takes int8 codes of the file's own input shapes, and returns a list of int8 outputs."""

    def __init__(self, path: str | os.PathLike[str], runtime: str, threads: int = 1) -> None:
        self._litert = Interpreter(
            os.fspath(path),
            experimental_op_resolver_type=_RESOLVERS.get(runtime, OpResolverType.BUILTIN_REF),
            num_threads=threads,
        )
        self._litert.allocate_tensors()
        self.inputs = self._litert.get_input_details()
        self.outputs = self._litert.get_output_details()
        self._micro = None
        if runtime not in _RESOLVERS:
            from tflite_micro.python.tflite_micro.runtime import Interpreter as Micro

            self._micro = Micro.from_file(os.fspath(path), arena_size=_MICRO_ARENA_BYTES)

    def __call__(self, *codes: np.ndarray) -> list[np.ndarray]:
        if self._micro is not None:
            for position, x in enumerate(codes):
                self._micro.set_input(np.array(x, order="C"), position)
            self._micro.invoke()
            return [self._micro.get_output(i).copy() for i in range(len(self.outputs))]
        for details, x in zip(self.inputs, codes, strict=True):
            self._litert.set_tensor(details["index"], np.asarray(x))
        self._litert.invoke()
        return [self._litert.get_tensor(details["index"]) for details in self.outputs]

    def on_reals(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Real values in and out, by the file's own scales and with no help from qjax."""
        codes = []
        for details, x in zip(self.inputs, inputs, strict=True):
            scale, zero_point = details["quantization"]
            steps = np.rint(np.asarray(x, np.float32) / np.float32(scale))
            codes.append(np.clip(steps + zero_point, -128, 127).astype(np.int8))
        grids = (details["quantization"] for details in self.outputs)
        return [
            (y.astype(np.float32) - zero_point) * np.float32(scale)
            for y, (scale, zero_point) in zip(self(*codes), grids, strict=True)
        ]
