"""The ops that rearrange codes, as strided copies."""

import functools
import math
from collections.abc import Sequence

from qjax.errors import UnsupportedOpError
from qjax.files.c.program import Program, Step
from qjax.files.c.walks import strides, walk
from qjax.integer import ops


@functools.singledispatch
def write_move(op: ops.Op, program: Program, step: Step) -> None:
    raise UnsupportedOpError(f"{step.name!r} is a {type(op).__name__}, which has no C kernel.")


@write_move.register
def _transpose(op: ops.Transpose, program: Program, step: Step) -> None:
    source, shape = map(strides, step.shapes)
    steps = walk(program, step.shapes[1], [source[axis] for axis in op.permutation], shape)
    program.call(f"copy{step.bits}", *step.pointers, walk=steps)


@write_move.register
def _slice(op: ops.Slice, program: Program, step: Step) -> None:
    (source, shape), start, steps = step.shapes, 0, strides(step.shapes[0])
    for axis, bounds in enumerate(op.slices):
        first, _, stride = slice(*bounds).indices(source[axis])
        start, steps[axis] = start + first * steps[axis], stride * steps[axis]
    route = walk(program, shape, steps, strides(shape))
    program.call(f"copy{step.bits}", *step.pointers, start=start, walk=route)


@write_move.register
def _concat(op: ops.Concat, program: Program, step: Step) -> None:
    corner = [0] * len(step.shapes[-1])
    for position, shape in enumerate(step.shapes[:-1]):
        paste(program, step, position, corner)
        corner[op.axis] += shape[op.axis]


@write_move.register
def _pad(op: ops.Pad, program: Program, step: Step) -> None:
    count = math.prod(step.shapes[1])
    program.call(f"fill{step.bits}", step.pointers[1], count=count, value=step.constants["value"])
    paste(program, step, 0, [before for before, _ in op.widths])


def paste(program: Program, step: Step, position: int, corner: Sequence[int]) -> None:
    """Copies an input into the output, with its first element at the index `corner`."""
    shape, steps = step.shapes[position], strides(step.shapes[-1])
    if math.prod(shape):
        target = sum(index * stride for index, stride in zip(corner, steps, strict=True))
        tensors = step.pointers[position], step.pointers[-1]
        route = walk(program, shape, strides(shape), steps)
        program.call(f"copy{step.bits}", *tensors, target=target, walk=route)
