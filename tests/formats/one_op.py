"""Models of one op with random constants. They need no tracing, and can hold any attributes."""

import jax
import numpy as np

from qjax.fixed_point import multiplier_and_shift
from qjax.integer import ops
from qjax.integer.graph import Graph, Node, Port, Quantization, tensor_shapes
from qjax.integer.grid import Grid
from qjax.integer.model import IntegerModel
from qjax.kernels.windows import Window

UNCLAMPED = np.int8([-128, 127])


def grid(scale, zero_point):
    return Grid(np.float32(scale), np.int32(zero_point))


def one_op(op, *shapes, grids=None, name="layer", **constants):
    """`grids` are those of the inputs, then that of the output."""
    ports = tuple(Port(f"x{i}", shape, "float32") for i, shape in enumerate(shapes))
    names = tuple(port.name for port in ports)
    grids = grids or [grid(0.5, 3)] * (len(shapes) + 1)
    numbers = Quantization(dict(zip((*names, name), grids, strict=True)), {name: constants})
    nodes = (Node(name, op, names),)
    shape = tensor_shapes(Graph(ports, nodes, ()), numbers)[name]
    graph = Graph(ports, nodes, (Port(name, shape, "float32"),))
    return IntegerModel(numbers, graph, jax.tree.structure(names), jax.tree.structure(0))


def factor(real):
    return dict(zip(("multiplier", "shift"), multiplier_and_shift(real), strict=True))


def weighted(op, shape, weights, factors=None, bias=None, clamp=UNCLAMPED):
    """`weights` are codes or a shape. By default the factors keep most outputs unsaturated."""
    rng = np.random.default_rng(0)
    if isinstance(weights, tuple):
        weights = rng.integers(-127, 128, weights, np.int8)
    channels = weights.shape[-1]
    taps = op.window.taps if isinstance(op, ops.ScaledSum) else 1
    if factors is None:
        factors = rng.uniform(0.5, 1, channels) / (100 * np.sqrt(taps * weights.size / channels))
    scale = np.float32(np.broadcast_to(factors, channels))
    bias = np.int32(rng.integers(-99, 100, channels) if bias is None else bias)
    offset = bias - 3 * taps * weights.reshape(-1, channels).sum(0, dtype=np.int32)
    constants = {"weights": weights, "bias": bias, "offset": offset, "weight_scale": scale}
    grids = [grid(0.5, 3), grid(0.5, -7)]
    return one_op(op, shape, grids=grids, clamp=clamp, **constants, **factor(scale))


def conv(shape, size, outputs=4, groups=1, **window):
    op = ops.Conv(Window(size, **window), rounding="double")
    return weighted(op, shape, (*size, shape[3] // groups, outputs))


def table(entries, shape=(2, 128), grids=None):
    return one_op(ops.Table(), shape, grids=grids, entries=np.int8(entries))


def softmax(shape, scale=0.1):
    exponentials = np.minimum(2**31 * np.exp(-scale * np.arange(256)), 2**31 - 1).astype(np.int32)
    grids = [grid(scale, 3), grid(1 / 256, -128)]
    return one_op(ops.Softmax(), shape, grids=grids, exponentials=exponentials)


def mean(shape, axes):
    real = 4 / np.prod([shape[axis] for axis in axes])
    op, grids = ops.Mean(axes, rounding="double"), [grid(0.5, 3), grid(0.125, -7)]
    return one_op(op, shape, grids=grids, clamp=UNCLAMPED, **factor(real))


def add(*shapes, subtract=False):
    grids, inputs = [grid(0.5, 3), grid(0.125, -9), grid(1, 5)], factor([0.5, 0.125])
    constants = {f"input_{key}s": value for key, value in inputs.items()} | factor(2.0**-20)
    op = ops.Add(subtract, rounding="double")
    return one_op(op, *shapes, grids=grids, clamp=UNCLAMPED, **constants)


def mul(*shapes):
    op, grids = ops.Mul(rounding="double"), [grid(0.5, 3), grid(0.125, -9), grid(4, 5)]
    return one_op(op, *shapes, grids=grids, clamp=UNCLAMPED, **factor(1 / 64))


def random_codes(model, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(-128, 128, port.shape, np.int8) for port in model.graph.inputs]
