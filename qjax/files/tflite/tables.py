"""A table as built-in operators."""

from qjax.files.tflite.flatbuffer import Writer
from qjax.files.tflite.tensors import Activation
from qjax.integer import ops
from qjax.integer.grid import LOWEST


def write_table(writer: Writer, c: ops.Constants, x: Activation, y: Activation) -> None:
    wide, index = (y.declare(writer, suffix, "int32").index for suffix in (":wide", ":index"))
    writer.operator("CAST", 1, [x.index], wide)
    writer.operator("ADD", 1, [wide, writer.constant(f"{y.name}:offset", -LOWEST)], index, "Add")
    entries = writer.constant(f"{y.name}:entries", c["entries"], y.scales)
    writer.operator("GATHER", 2, [entries, index], y.index, "Gather")
