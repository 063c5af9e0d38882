"""An interpolated int16 table as built-in operators.

LiteRT has no such operator, and tflite-micro gathers only int8 and shifts nothing. Both add,
multiply and divide int32, and that is exact.
"""

import numpy as np

from qjax.files.tflite.flatbuffer import Scales, Writer
from qjax.files.tflite.tensors import Activation

_STRIDE = 128


def write_wide_table(writer: Writer, entries: np.ndarray, x: Activation, y: Activation) -> None:
    def apply(code: str, *inputs: int, dtype: str = "int32") -> int:
        scales = Scales(1) if dtype == "int8" else None
        result = writer.tensor("", y.shape, scales, dtype, y.signature)
        options = None if code == "CAST" else code.title()
        return writer.operator(code, 1 + (code in ("GATHER", "DIV")), inputs, result, options)

    def gather(values: np.ndarray, index: int) -> int:
        """`values[index] - 128`, by its two bytes."""
        high, low = (
            apply(
                "CAST", apply("GATHER", writer.constant("", byte, Scales(1)), index, dtype="int8")
            )
            for byte in (np.int8(values >> 8), np.int8((values & 255) - 128))
        )
        return apply("ADD", apply("MUL", high, number(256)), low)

    wide, number = entries.astype(np.int32), writer.number
    position = apply("ADD", apply("CAST", x.index), number(2**15))
    index = apply("DIV", position, number(_STRIDE))
    past = apply("SUB", position, apply("MUL", index, number(_STRIDE)))
    slope = apply("ADD", gather(np.diff(wide), index), number(128))
    # The rise is made positive, where a division rounds down.
    rise = apply("ADD", apply("MUL", slope, past), number(_STRIDE * 2**15 + _STRIDE // 2))
    total = apply("ADD", apply("DIV", rise, number(_STRIDE)), gather(wide[:-1], index))
    writer.operator("CAST", 1, [apply("ADD", total, number(128 - 2**15))], y.index)
