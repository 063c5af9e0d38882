"""Each op of the graph as calls of kernels."""

import functools
import math
from typing import Any

from qjax.errors import UnsupportedOpError
from qjax.files.c.moves import write_move
from qjax.files.c.program import Program, Step
from qjax.files.c.walks import strides, walk
from qjax.files.c.weighted import window_fields, write_weighted
from qjax.files.windows import reduced_axes
from qjax.integer import ops
from qjax.integer.ops.elementwise import ADD_HEADROOM
from qjax.integer.ops.wide import ADD16_HEADROOM


@functools.singledispatch
def write_op(op: ops.Op, program: Program, step: Step) -> None:
    write_move(op, program, step)


@write_op.register
def _weighted(op: ops.Weighted, program: Program, step: Step) -> None:
    write_weighted(op, program, step)


@write_op.register
def _max_pool(op: ops.MaxPool, program: Program, step: Step) -> None:
    source, shape = step.shapes
    if source[3] == 1 and reduced_axes(op.window, source) is not None:
        fields = {"rows": math.prod(shape), "taps": op.window.taps}
        program.call(f"row_max{step.bits}", *step.pointers, **fields)
    else:
        program.call(f"max_pool{step.bits}", *step.pointers, window=window_fields(op.window, step))


@write_op.register
def _average_pool(op: ops.AveragePool, program: Program, step: Step) -> None:
    counts = op.counts(*step.shapes[0][1:3])
    if counts.min() < 1 or counts.max() > 2**23:
        raise UnsupportedOpError(f"{step.name!r} must average between 1 and 2**23 elements.")
    window, codes = window_fields(op.window, step), (0, *step.constants["clamp"])
    program.call("average_pool", *step.pointers, window=window, output=codes)


@write_op.register
def _mul(op: ops.Mul | ops.Mul16, program: Program, step: Step) -> None:
    factor = step.factor if isinstance(op, ops.Mul) else _power_of_two(step)
    program.call(f"mul{step.bits}", *step.pointers, binary=_binary(program, step, factor))


@write_op.register
def _add(op: ops.Add, program: Program, step: Step) -> None:
    c = step.constants
    if op.rounding == "portable":
        # Its divisor is odd, so sums have no ties but come close to one: it must round only once.
        binary = _binary(
            program, step, (round(2**31 * int(c["numerator"]) / int(c["divisor"])), 31)
        )
        a, b = c["coefficients"]
        program.call("add8", *step.pointers, binary=binary, a_gain=a, b_gain=b)
    else:
        a, b = zip(c["input_multipliers"], c["input_shifts"], strict=True)
        fields = {"gain": 2**ADD_HEADROOM, "b_sign": -1 if op.subtract else 1}
        binary = _binary(program, step, step.factor)
        program.call(
            "rescaled_add8", *step.pointers, binary=binary, **fields, a_factor=a, b_factor=b
        )


@write_op.register
def _add16(op: ops.Add16, program: Program, step: Step) -> None:
    shifts, sign = step.constants["input_shifts"].tolist(), -1 if op.subtract else 1
    call = functools.partial(program.call, binary=_binary(program, step, _power_of_two(step)))
    if max(shifts) <= ADD16_HEADROOM:  # No bit is lost.
        a, b = (2 ** (ADD16_HEADROOM - shift) for shift in shifts)
        call("add16", *step.pointers, a_gain=a, b_gain=b * sign)
    else:
        a, b = ((2**30, 30 + shift) for shift in shifts)
        gain = 2**ADD16_HEADROOM
        call("rescaled_add16", *step.pointers, gain=gain, b_sign=sign, a_factor=a, b_factor=b)


@write_op.register
def _matmul(op: ops.MatMul | ops.MatMul16, program: Program, step: Step) -> None:
    (*batch, rows, terms), columns = step.shapes[0], step.shapes[1][3]
    shift = step.constants["shift"]
    program.call(
        f"matmul{step.bits}",
        *step.pointers,
        count=math.prod(batch),
        rows=rows,
        terms=terms,
        columns=columns,
        a_zero_point=step.site.inputs[0].zero_point,
        b_zero_point=step.site.inputs[1].zero_point,
        factor=step.factor if step.bits == 8 else (shift <= 32, shift),
        output=step.codes,
    )


@write_op.register
def _rescale(op: ops.Rescale, program: Program, step: Step) -> None:
    (source,) = step.site.inputs
    conversion = math.prod(step.shapes[0]), source.zero_point, step.factor, step.codes
    kernel = f"wide_to{step.bits}" if source.bits == 16 else "widen"
    program.call(kernel, *step.pointers, conversion=conversion)


@write_op.register
def _lookup(op: ops.Lookup, program: Program, step: Step) -> None:
    codes = step.constants["codes"]
    sizes = {"count": math.prod(step.shapes[0]), "rows": len(codes), "width": codes[0].size}
    program.call("lookup", *step.pointers, **sizes, codes=program.array("int8_t", "codes", codes))


@write_op.register
def _mean(op: ops.Mean, program: Program, step: Step) -> None:
    source, kept = step.shapes
    summed = [whole // part for whole, part in zip(source, kept, strict=True)]
    program.call(
        "mean",
        *step.pointers,
        kept=walk(program, kept, strides(source), strides(source)),
        summed=walk(program, summed, strides(source), strides(source)),
        input_zero_point=step.site.inputs[0].zero_point,
        factor=step.factor,
        output=step.codes,
    )


@write_op.register
def _table(op: ops.Table, program: Program, step: Step) -> None:
    entries = program.array(f"int{step.bits}_t", "entries", step.constants["entries"])
    program.call(
        f"table{step.bits}", *step.pointers, count=math.prod(step.shapes[0]), entries=entries
    )


@write_op.register
def _softmax(op: ops.Softmax, program: Program, step: Step) -> None:
    *rows, classes = step.shapes[0]
    table = program.array("int32_t", "exponentials", step.constants["exponentials"])
    program.call(
        "softmax", *step.pointers, rows=math.prod(rows), classes=classes, exponentials=table
    )


def _binary(program: Program, step: Step, factor: tuple[int, int]) -> dict[str, Any]:
    shape = step.shapes[2]
    a, b = (strides((*[1] * (len(shape) - len(x)), *x)) for x in step.shapes[:2])
    return {
        "walk": walk(program, shape, a, b),
        "a_zero_point": step.site.inputs[0].zero_point,
        "b_zero_point": step.site.inputs[1].zero_point,
        "factor": factor,
        "output": step.codes,
    }


def _power_of_two(step: Step) -> tuple[int, int]:
    return 2**30, 30 + min(int(step.constants["shift"]), 32)
