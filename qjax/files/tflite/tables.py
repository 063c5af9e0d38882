"""A table as built-in operators."""

from collections.abc import Callable

import numpy as np

from qjax.files.tflite.flatbuffer import Writer
from qjax.files.tflite.tensors import Activation
from qjax.integer import ops
from qjax.integer.grid import EVERY_CODE, LOWEST, Grid
from qjax.lut import litert

# The activations that every runtime has and computes alike, with the one output grid each takes.
# tflite-micro lacks GELU and EXP in int8, and its HARD_SWISH differs from LiteRT's.
_BUILT_INS: dict[str, tuple[Callable[..., np.ndarray], float, int]] = {
    "LOGISTIC": (lambda x: (1 + np.tanh(x / 2)) / 2, 1 / 256, LOWEST),
    "TANH": (np.tanh, 1 / 128, 0),
}
_TIE_MARGIN = 2.0**-13  # In output steps: several roundings of a float32 near 256.


def built_in(entries: np.ndarray, x: Grid, y: Grid) -> str | None:
    """The operator that has these entries in every runtime, if there is one."""
    reals = (EVERY_CODE - int(x.zero_point)) * float(x.scale)
    for code, (function, scale, zero_point) in _BUILT_INS.items():
        if (
            (y.scale, y.zero_point) == (scale, zero_point)
            and x.scale < 1  # On a coarser grid, tflite-micro saturates too early.
            and np.array_equal(entries, litert.entries(code.lower(), "int8", *x, *y))
            and np.all(np.abs(function(reals) / scale % 1 - 0.5) > _TIE_MARGIN)
        ):
            return code
    return None


def write_table(writer: Writer, c: ops.Constants, x: Activation, y: Activation) -> None:
    if code := built_in(c["entries"], x.grid, y.grid):
        writer.operator(code, 2, [x.index], y.index)
        return
    wide, index = (y.declare(writer, suffix, "int32").index for suffix in (":wide", ":index"))
    writer.operator("CAST", 1, [x.index], wide)
    writer.operator("ADD", 1, [wide, writer.constant(f"{y.name}:offset", -LOWEST)], index, "Add")
    entries = writer.constant(f"{y.name}:entries", c["entries"], y.scales)
    writer.operator("GATHER", 2, [entries, index], y.index, "Gather")
