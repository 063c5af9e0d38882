"""Ops that an Ethos-U55 lacks, as ops that it has and that give the same codes."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from qjax.files.ethos_u.limits import MAX_STRIDE, is_built_in
from qjax.files.ethos_u.ramps import Ramp, as_ramps
from qjax.integer import ops
from qjax.integer.graph import Node, Quantization, Shape, tensor_shapes
from qjax.integer.grid import HIGHEST, LOWEST, Grid
from qjax.integer.model import IntegerModel
from qjax.kernels.windows import Window

Step = tuple[ops.Op, Grid, ops.Constants]  # An op, the grid of its output, and its constants.
_POINT = Window((1, 1))
_COUNTS = Grid(np.float32(1), np.int32(LOWEST))  # type: ignore[arg-type]


def for_u55(model: IntegerModel, suffix: str) -> IntegerModel:
    """The batch size of `model` must be fixed."""
    numbers, shapes = jax.device_get(model.numbers), tensor_shapes(model.graph, model.numbers)
    grids, constants, nodes = dict(numbers.grids), dict(numbers.constants), []
    for node in model.graph.nodes:
        site, steps = numbers.site(node), []
        if isinstance(node.op, ops.ScaledSum) and max(node.op.window.strides) > MAX_STRIDE:
            steps = _with_short_strides(node.op, site)
        elif type(node.op) is ops.Table and suffix == ".tflite" and not is_built_in(site):
            ramps = as_ramps(site.constants["entries"])
            steps = _sum_of_ramps(ramps, site, shapes[node.name]) if ramps else []
        nodes += [] if steps else [node]
        inputs = node.inputs
        for position, (op, grid, its_constants) in enumerate(steps, 1):
            name = node.name
            while position < len(steps) and name in grids:
                name += f":step{position}"
            nodes.append(Node(name, op, inputs, grid.bits))
            grids[name], constants[name], inputs = grid, its_constants, (name,)
    graph = dataclasses.replace(model.graph, nodes=tuple(nodes))
    return dataclasses.replace(model, graph=graph, numbers=Quantization(grids, constants))


def _with_short_strides(op: ops.ScaledSum, site: ops.Site) -> list[Step]:
    """More windows than are needed, and a slice that keeps the right ones."""
    strides = op.window.strides
    short = [max(s for s in range(1, MAX_STRIDE + 1) if stride % s == 0) for stride in strides]
    window = dataclasses.replace(op.window, strides=(short[0], short[1]))
    steps = (1, strides[0] // short[0], strides[1] // short[1], 1)
    return [
        (dataclasses.replace(op, window=window), site.output, site.constants),
        (ops.Slice(tuple((None, None, step) for step in steps)), site.output, {}),
    ]


def _sum_of_ramps(ramps: Sequence[Ramp], site: ops.Site, shape: Shape) -> list[Step]:
    """Each code becomes a channel for each ramp. Saturation cuts off both ends of the ramps."""
    rise, run, start, height, sign = np.array(ramps).T
    (source,), ones, headroom = site.inputs, np.ones_like(run), HIGHEST - LOWEST - height
    # The ops round to nearest where a ramp rounds down, and they count from the zero point.
    bias = start + rise * (int(source.zero_point) - LOWEST) - run // 2
    first = int(site.constants["entries"][0]) - int(site.output.zero_point) - sign @ headroom
    rows = math.prod(shape[:-2])
    return [
        (ops.Reshape((1, rows, math.prod(shape) // rows, 1)), source, {}),
        _weighted(ops.Conv(_POINT), source, _COUNTS, rise.reshape(1, 1, 1, -1), bias, run),
        _weighted(ops.ScaledSum(_POINT), _COUNTS, _COUNTS, ones, headroom, ones),
        _weighted(
            ops.Conv(_POINT), _COUNTS, site.output, sign.reshape(1, 1, -1, 1), first[None], ones[:1]
        ),
        (ops.Reshape(shape), site.output, {}),
    ]


def _weighted(
    op: ops.Weighted, x: Grid, y: Grid, weights: np.ndarray, bias: np.ndarray, divisor: np.ndarray
) -> Step:
    offset = bias - int(x.zero_point) * weights.reshape(-1, len(bias)).sum(0)
    sums = {"bias": bias, "offset": offset, "numerator": np.ones_like(divisor), "divisor": divisor}
    constants = {key: values.astype(np.int32) for key, values in sums.items()}
    constants |= {"weights": weights.astype(np.int8), "clamp": np.array([LOWEST, HIGHEST], np.int8)}
    return op, y, constants | op.describe(ops.Site((x,), y, constants))
