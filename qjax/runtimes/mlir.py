"""XLA on the CPU, given the text of a StableHLO file."""

import pathlib

import jax
import numpy as np
from jax.extend.backend import get_compile_options

from qjax.runtimes.base import Run, Runtime


def open_mlir(path: pathlib.Path, platform_index: int = 0) -> Run:
    """`platform_index` picks among the file's branches, of which the CPU's is the first."""
    device = jax.local_devices(backend="cpu")[0]
    options = get_compile_options(1, 1, np.array([[device]]))
    executable = device.client.compile_and_load(path.read_bytes(), [device], options)

    def run(*codes: np.ndarray) -> list[np.ndarray]:
        arguments = jax.device_put([np.int32(platform_index), *codes], device)
        return [np.asarray(y) for y in executable.execute(arguments)]

    return run


RUNTIMES = (Runtime("XLA StableHLO", ".mlir", lambda: True, open_mlir, "pip install jaxlib"),)
