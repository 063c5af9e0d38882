"""Each op of the graph as calls of kernels."""

import functools
import math
from typing import Any

import numpy as np

from qjax.errors import UnsupportedOpError
from qjax.files.c.moves import write_move
from qjax.files.c.program import Program, Step
from qjax.files.c.walks import strides, walk
from qjax.integer import ops
from qjax.integer.ops.elementwise import ADD_HEADROOM
from qjax.kernels.windows import Window


@functools.singledispatch
def write_op(op: ops.Op, program: Program, step: Step) -> None:
    write_move(op, program, step)


@write_op.register
def _dense(op: ops.Dense, program: Program, step: Step) -> None:
    weights = step.constants["weights"].T
    rows, (outputs, inputs) = math.prod(step.shapes[0][:-1]), weights.shape
    fields = _weights(op, program, step, weights)
    program.call("dense", *step.pointers, rows=rows, inputs=inputs, outputs=outputs, w=fields)


@write_op.register
def _conv(op: ops.Conv, program: Program, step: Step) -> None:
    weights, window = step.constants["weights"], _window(op.window, step)
    groups, outputs = step.shapes[0][3] // weights.shape[2], weights.shape[3]
    if weights.shape[2] == 1 and groups == outputs:
        fields = _weights(op, program, step, weights)
        program.call("depthwise", *step.pointers, window=window, w=fields)
    else:
        fields = _weights(op, program, step, weights.transpose(3, 0, 1, 2))
        program.call(
            "conv", *step.pointers, window=window, groups=groups, outputs=outputs, w=fields
        )


@write_op.register
def _scaled_sum(op: ops.ScaledSum, program: Program, step: Step) -> None:
    fields = _weights(op, program, step, step.constants["weights"])
    program.call("scaled_sum", *step.pointers, window=_window(op.window, step), w=fields)


@write_op.register
def _max_pool(op: ops.MaxPool, program: Program, step: Step) -> None:
    program.call("max_pool", *step.pointers, window=_window(op.window, step))


@write_op.register
def _average_pool(op: ops.AveragePool, program: Program, step: Step) -> None:
    counts = op.counts(*step.shapes[0][1:3])
    if counts.min() < 1 or counts.max() > 2**23:
        raise UnsupportedOpError(f"{step.name!r} must average between 1 and 2**23 elements.")
    window, codes = _window(op.window, step), (0, *step.constants["clamp"])
    program.call("average_pool", *step.pointers, window=window, output=codes)


@write_op.register
def _binary(op: ops.Binary, program: Program, step: Step) -> None:
    (a, b, shape), c = step.shapes, step.constants
    binary = {
        "walk": walk(program, shape, strides(a), strides(b)),
        "a_zero_point": step.site.inputs[0].zero_point,
        "b_zero_point": step.site.inputs[1].zero_point,
        "factor": step.factor,
        "output": step.codes,
    }
    call = functools.partial(program.call, binary=binary)
    if not isinstance(op, ops.Add):
        call("mul", *step.pointers)
    elif op.rounding == "portable":
        # Its divisor is odd, so sums have no ties but come close to one: it must round only once.
        binary["factor"] = (round(2**31 * int(c["numerator"]) / int(c["divisor"])), 31)
        call("add", *step.pointers, a_gain=c["coefficients"][0], b_gain=c["coefficients"][1])
    else:
        a, b = zip(c["input_multipliers"], c["input_shifts"], strict=True)
        gains = {"gain": 2**ADD_HEADROOM, "b_sign": -1 if op.subtract else 1}
        call("rescaled_add", *step.pointers, **gains, a_factor=a, b_factor=b)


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
    entries = program.array("int8_t", "entries", step.constants["entries"])
    program.call("table", *step.pointers, count=math.prod(step.shapes[0]), entries=entries)


@write_op.register
def _softmax(op: ops.Softmax, program: Program, step: Step) -> None:
    *rows, classes = step.shapes[0]
    table = program.array("int32_t", "exponentials", step.constants["exponentials"])
    program.call(
        "softmax", *step.pointers, rows=math.prod(rows), classes=classes, exponentials=table
    )


def _window(window: Window, step: Step) -> dict[str, Any]:
    source, shape = step.shapes
    down, across = (
        (source[k + 1], shape[k + 1], window.size[k], window.strides[k], before, window.dilation[k])
        for k, (before, _) in enumerate(window.padding)
    )
    reach = max(source[1:3]) + sum(map(sum, (*window.padding, window.strides, window.dilation)))
    if max(reach, window.taps) >= 2**31:
        raise UnsupportedOpError(f"The window of {step.name!r} reaches beyond 32-bit indices.")
    return {"images": source[0], "channels": source[3], "down": down, "across": across}


def _weights(op: ops.Weighted, program: Program, step: Step, weights: np.ndarray) -> dict[str, Any]:
    c, channels = step.constants, step.shapes[1][-1]
    if op.rounding == "float64":
        key, kind, columns = "wide_factors", "WideFactor", _wide_factors(step.site)
    else:
        key, kind, columns = "factors", "Factor", [c["multiplier"], c["shift"]]
    factors = np.stack([np.broadcast_to(column, channels) for column in columns], 1)
    return {
        "weights": program.array("int8_t", "weights", weights),
        "bias": program.array("int32_t", "bias", np.broadcast_to(c["bias"], channels)),
        key: program.array(kind, key, factors),
        "input_zero_point": step.site.inputs[0].zero_point,
        "output": step.codes,
    }


def _wide_factors(site: ops.Site) -> list[np.ndarray]:
    """The float64 factors, exactly: the two words of the significand, and the shift less 32."""
    factors = np.float64(site.inputs[0].scale) * site.constants["weight_scale"].astype(np.float64)
    # Beyond these bounds, every sum gives 0 or every sum but 0 saturates.
    fraction, exponent = np.frexp(
        np.clip(factors / np.float64(site.output.scale), 2.0**-34, 2.0**9)
    )
    return [*np.divmod((fraction * 2**53).astype(np.int64), 2**32), 21 - exponent]
