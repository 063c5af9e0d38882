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
ROWS = 11  # Of every lookup.


def grid(scale, zero_point=0, bits=8):
    return Grid(np.float32(scale), np.int32(zero_point), bits)


def port(name, shape, its_grid):
    rows = ROWS if its_grid.bits == 32 else None
    return Port(name, shape, "int32" if rows else "float32", bits=its_grid.bits, rows=rows)


def one_op(op, *shapes, grids=None, name="layer", **constants):
    """`grids` are those of the inputs, then that of the output."""
    grids = grids or [grid(0.5, 3)] * (len(shapes) + 1)
    names = tuple(f"x{i}" for i in range(len(shapes)))
    ports = tuple(map(port, names, shapes, grids))
    numbers = Quantization(dict(zip((*names, name), grids, strict=True)), {name: constants})
    nodes = (Node(name, op, names, grids[-1].bits),)
    shape = tensor_shapes(Graph(ports, nodes, ()), numbers)[name]
    graph = Graph(ports, nodes, (port(name, shape, grids[-1]),))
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


def portable_add(*shapes):
    grids = [grid(1020, 3), grid(77, -9), grid(255, 5)]
    constants = {
        "coefficients": np.int32([1020, -77]),
        "numerator": np.int32(1),
        "divisor": np.int32(255),
    }
    return one_op(
        ops.Add(True), *shapes, grids=grids, clamp=UNCLAMPED, **constants, **factor(1 / 255)
    )


def mul(*shapes):
    op, grids = ops.Mul(rounding="double"), [grid(0.5, 3), grid(0.125, -9), grid(4, 5)]
    return one_op(op, *shapes, grids=grids, clamp=UNCLAMPED, **factor(1 / 64))


def random_codes(model, seed=0):
    rng = np.random.default_rng(seed)

    def draw(port):
        if port.rows:
            return rng.integers(port.rows, size=port.shape, dtype=np.int32)
        if port.bits <= 8:
            return rng.integers(-128, 128, port.shape, np.int8)
        # Of every size, so that some meet ties, and with both ends of the range.
        sizes = 2.0 ** rng.integers(18, size=port.shape)
        return np.int16(np.clip(rng.uniform(-1, 1, port.shape) * sizes, -(2**15), 2**15 - 1))

    return [draw(port) for port in model.graph.inputs]
