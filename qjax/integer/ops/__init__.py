"""The deployable ops. Each states its float meaning, its constants and its integer function."""

import dataclasses

from qjax.integer.ops.base import Accumulating, Constants, Op, Params, Site
from qjax.integer.ops.composite import Composite
from qjax.integer.ops.elementwise import Add, Binary, MatMul, Mul, Table
from qjax.integer.ops.linear import Conv, Dense, ScaledSum
from qjax.integer.ops.moving import Concat, MaxPool, Pad, Reshape, Slice, Transpose
from qjax.integer.ops.normalizing import MaskedSoftmax, Normalize
from qjax.integer.ops.reference import AveragePool, Mean, Softmax
from qjax.integer.ops.stored import Constant, Lookup
from qjax.integer.ops.weighted import Weighted
from qjax.integer.ops.wide import Add16, MatMul16, Mul16, Rescale, Table16
from qjax.integer.ops.wide_linear import Conv16, Dense16, ScaledSum16, Weighted16

# Stored files hold these names.
BY_NAME: dict[str, type[Op]] = {
    "add": Add,
    "add16": Add16,
    "average_pool": AveragePool,
    "concat": Concat,
    "constant": Constant,
    "conv": Conv,
    "conv16": Conv16,
    "dense": Dense,
    "dense16": Dense16,
    "lookup": Lookup,
    "matmul": MatMul,
    "matmul16": MatMul16,
    "max_pool": MaxPool,
    "mean": Mean,
    "mul": Mul,
    "mul16": Mul16,
    "pad": Pad,
    "rescale": Rescale,
    "reshape": Reshape,
    "scaled_sum": ScaledSum,
    "scaled_sum16": ScaledSum16,
    "slice": Slice,
    "softmax": Softmax,
    "table": Table,
    "table16": Table16,
    "transpose": Transpose,
}
NAMES = {op: name for name, op in BY_NAME.items()}
_COMPOSITES: dict[type[Op], str] = {MaskedSoftmax: "softmax", Normalize: "norm"}


def name_of(op: Op) -> str:
    return (NAMES | _COMPOSITES)[type(op)]


def widened(op: Op) -> Op:
    """The op for int16 codes. One that only moves them is the same for all widths."""
    wide = BY_NAME.get(f"{name_of(op)}16")
    return wide(**{f.name: getattr(op, f.name) for f in dataclasses.fields(op)}) if wide else op


__all__ = [
    "BY_NAME",
    "NAMES",
    "Accumulating",
    "Add",
    "Add16",
    "AveragePool",
    "Binary",
    "Composite",
    "Concat",
    "Constant",
    "Constants",
    "Conv",
    "Conv16",
    "Dense",
    "Dense16",
    "Lookup",
    "MaskedSoftmax",
    "MatMul",
    "MatMul16",
    "MaxPool",
    "Mean",
    "Mul",
    "Mul16",
    "Normalize",
    "Op",
    "Pad",
    "Params",
    "Rescale",
    "Reshape",
    "ScaledSum",
    "ScaledSum16",
    "Site",
    "Slice",
    "Softmax",
    "Table",
    "Table16",
    "Transpose",
    "Weighted",
    "Weighted16",
    "name_of",
    "widened",
]
