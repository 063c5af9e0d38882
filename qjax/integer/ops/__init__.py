"""The deployable ops. Each states its float meaning, its constants and its integer function."""

from qjax.integer.ops.base import Accumulating, Constants, Op, Params, Site
from qjax.integer.ops.elementwise import Add, Binary, Mul, Table
from qjax.integer.ops.linear import Conv, Dense, ScaledSum
from qjax.integer.ops.moving import Concat, MaxPool, Pad, Reshape, Slice, Transpose
from qjax.integer.ops.reference import AveragePool, Constant, Mean, Softmax
from qjax.integer.ops.weighted import Weighted

# Stored files hold these names.
BY_NAME: dict[str, type[Op]] = {
    "add": Add,
    "average_pool": AveragePool,
    "concat": Concat,
    "constant": Constant,
    "conv": Conv,
    "dense": Dense,
    "max_pool": MaxPool,
    "mean": Mean,
    "mul": Mul,
    "pad": Pad,
    "reshape": Reshape,
    "scaled_sum": ScaledSum,
    "slice": Slice,
    "softmax": Softmax,
    "table": Table,
    "transpose": Transpose,
}
NAMES = {op: name for name, op in BY_NAME.items()}

__all__ = [
    "BY_NAME",
    "NAMES",
    "Accumulating",
    "Add",
    "AveragePool",
    "Binary",
    "Concat",
    "Constant",
    "Constants",
    "Conv",
    "Dense",
    "MaxPool",
    "Mean",
    "Mul",
    "Op",
    "Pad",
    "Params",
    "Reshape",
    "ScaledSum",
    "Site",
    "Slice",
    "Softmax",
    "Table",
    "Transpose",
    "Weighted",
]
