"""Loops over two tensors at once, with as few axes as will do."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.files.c.program import Program


def strides(shape: Sequence[int]) -> list[int]:
    """In row-major order. An axis of length 1 has the stride 0, so that it broadcasts."""
    return [math.prod(shape[axis + 1 :]) * (size != 1) for axis, size in enumerate(shape)]


def walk(
    program: Program, sizes: Sequence[int], a: Sequence[int], b: Sequence[int]
) -> dict[str, Any]:
    """The fields of a `Walk` over `sizes`, in two tensors whose strides are `a` and `b`."""
    axes: list[tuple[int, int, int]] = []
    for size, step_a, step_b in zip(sizes, a, b, strict=True):
        if axes and axes[-1][1:] == (size * step_a, size * step_b):
            axes[-1] = (axes[-1][0] * size, step_a, step_b)
        elif size != 1:
            axes.append((size, step_a, step_b))
    *outer, last = axes or [(1, 0, 0)]
    fields = {"rows": math.prod(axis[0] for axis in outer), "rank": len(outer), "last": last}
    return fields | ({"outer": program.array("Axis", "axes", np.array(outer))} if outer else {})
