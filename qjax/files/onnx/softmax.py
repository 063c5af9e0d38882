"""LiteRT's fixed-point softmax, in int64."""

import numpy as np

from qjax.files.onnx.builder import Builder, Operand, Tensor
from qjax.files.onnx.rounding import floor_divide, to_codes
from qjax.integer.grid import LOWEST


def write_softmax(add: Builder, x: Tensor, table: np.ndarray) -> str:
    def high_product(a: Operand, b: Operand) -> str:
        return floor_divide(add, add("Add", add("Mul", a, b), np.int64(2**30)), np.int64(2**31))

    codes, last = add.cast(x.name, np.int32), np.array([-1], np.int64)
    distances, table = add("Sub", add("ReduceMax", codes, last), codes), table.astype(np.int64)
    total = add("ReduceSum", add.look_up((table + 2**11) >> 12, distances), last)

    # The largest power of two up to the total. The row's largest code alone adds 2^19.
    powers = 2 ** np.arange(20, 20 + x.shape[-1].bit_length(), dtype=np.int64)
    reached = add.cast(add("GreaterOrEqual", total, powers), np.int64)
    power = add("Add", add("ReduceSum", add("Mul", reached, powers // 2), last), np.int64(2**19))
    half = add("Div", add("Mul", total, np.int64(2**19)), add("Div", power, np.int64(2**11)))

    slope, intercept = np.int64(round(-32 / 17 * 2**29)), np.int64(round(48 / 17 * 2**29))
    inverse = add("Add", high_product(half, slope), intercept)
    for _ in range(3):
        error = add("Sub", np.int64(2**29), high_product(half, inverse))
        inverse = add("Add", inverse, add("Mul", high_product(inverse, error), np.int64(4)))
    fits = add("Less", inverse, np.int64(2**30))
    inverse = add("Where", fits, add("Add", inverse, inverse), np.int64(2**31 - 1))

    shares = high_product(inverse, add.look_up(table, distances))
    half_step, step = (add("Mul", power, np.int64(times)) for times in (8, 16))
    steps = add("Div", add("Add", shares, half_step), step)
    return to_codes(add, add.cast(steps, np.float32), LOWEST)
