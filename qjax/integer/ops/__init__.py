"""The deployable ops. Each states its float meaning, its constants and its integer function."""

from qjax.integer.ops.base import Accumulating, Constants, Op, Params, Site
from qjax.integer.ops.elementwise import Add, Binary, Mul, Table
from qjax.integer.ops.linear import Conv, Dense, ScaledSum
from qjax.integer.ops.moving import Concat, MaxPool, Pad, Reshape, Slice, Transpose
from qjax.integer.ops.weighted import Weighted

# Stored files hold these names.
BY_NAME: dict[str, type[Op]] = {
    "add": Add,
    "concat": Concat,
    "conv": Conv,
    "dense": Dense,
    "max_pool": MaxPool,
    "mul": Mul,
    "pad": Pad,
    "reshape": Reshape,
    "scaled_sum": ScaledSum,
    "slice": Slice,
    "table": Table,
    "transpose": Transpose,
}
NAMES = {op: name for name, op in BY_NAME.items()}

__all__ = [
    "BY_NAME",
    "NAMES",
    "Accumulating",
    "Add",
    "Binary",
    "Concat",
    "Constants",
    "Conv",
    "Dense",
    "MaxPool",
    "Mul",
    "Op",
    "Pad",
    "Params",
    "Reshape",
    "ScaledSum",
    "Site",
    "Slice",
    "Table",
    "Transpose",
    "Weighted",
]
