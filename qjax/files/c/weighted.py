"""The ops with weights."""

import math
from typing import Any

import numpy as np

from qjax.errors import UnsupportedOpError
from qjax.files.c.program import Program, Step
from qjax.files.factors import float64_factors, wide_shifts
from qjax.files.windows import reduced_axes
from qjax.integer import ops
from qjax.kernels.windows import Window


def write_weighted(op: ops.Weighted, program: Program, step: Step) -> None:
    (source, shape), weights = step.shapes, step.constants["weights"]

    def call(kernel: str, weights: np.ndarray, **fields: Any) -> None:
        w = _weights(op, program, step, weights)
        program.call(f"{kernel}{step.bits}", *step.pointers, **fields, w=w)

    rows, outputs = math.prod(shape[:-1]), shape[-1]
    if not isinstance(op, ops.Conv | ops.ScaledSum):
        call("dense", weights.T, rows=rows, inputs=len(weights), outputs=outputs)
    elif isinstance(op, ops.ScaledSum) and reduced_axes(op.window, source) is not None:
        call("row_sum", weights, rows=rows, taps=op.window.taps, channels=outputs)
    elif isinstance(op, ops.ScaledSum):
        call("scaled_sum", weights, window=window_fields(op.window, step))
    elif weights.shape[2] == 1 < source[3] == outputs:
        call("depthwise", weights, window=window_fields(op.window, step))
    else:
        window, groups = window_fields(op.window, step), source[3] // weights.shape[2]
        call("conv", weights.transpose(3, 0, 1, 2), window=window, groups=groups, outputs=outputs)


def window_fields(window: Window, step: Step) -> dict[str, Any]:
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
        key, kind, columns = "float64_factors", "Float64Factor", _in_words(step.site)
    elif isinstance(op, ops.Weighted16):
        key, kind, columns = "factors", "Factor", [c["numerator"], wide_shifts(c)]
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


def _in_words(site: ops.Site) -> list[np.ndarray]:
    """The float64 factors, exactly: the two words of the significand, and the shift less 32."""
    # Beyond these bounds, every sum gives 0 or every sum but 0 saturates.
    fraction, exponent = np.frexp(np.clip(float64_factors(site), 2.0**-34, 2.0**9))
    return [*np.divmod((fraction * 2**53).astype(np.int64), 2**32), 21 - exponent]
