"""C99 source with its header: no heap, no floats and no library."""

from qjax.files.c.source import encode
from qjax.integer import ops

SUPPORT = dict.fromkeys(ops.NAMES, "") | {ops.AveragePool: "up to 2^23 elements in a window"}

__all__ = ["SUPPORT", "encode"]
