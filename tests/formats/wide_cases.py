"""The ops of transformers, one to a model, and a graph that takes each to its corners."""

import functools

import numpy as np

from qjax.integer import ops
from qjax.integer.expansion import expand
from qjax.integer.graph import Node
from qjax.kernels.windows import Window
from tests.formats import op_cases as cases
from tests.formats.one_op import ROWS, UNCLAMPED, factor, grid, one_op

FULL = np.int16([-(2**15), 2**15 - 1])
INDICES = grid(1, bits=32)


def wide(exponent=0):
    return grid(2.0 ** (exponent - 12), bits=16)


def moved(op, *shapes, on=None, **constants):
    return one_op(op, *shapes, grids=[on or wide()] * (len(shapes) + 1), **constants)


def weighted(op, shape, weights, shift=None, clamp=FULL):
    """`weights` are codes or a shape. The first channel has ties."""
    rng = np.random.default_rng(0)
    if isinstance(weights, tuple):
        weights = rng.integers(-127, 128, weights, np.int8)
    channels, sums = weights.shape[-1], isinstance(op, ops.ScaledSum)
    terms = op.window.taps if sums else weights.size // channels
    shifts = shift or 20 + terms.bit_length() // 2 + rng.integers(2, size=channels)
    bias = rng.integers(-9999, 9999, channels, np.int32)
    c = {
        "weights": weights,
        "bias": bias,
        "offset": bias + (0 if sums else 128) * weights.reshape(-1, channels).sum(0, np.int32),
        "numerator": np.int32([2**14, *rng.integers(2**14, 2**15, channels - 1)]),
        "divisor": np.int32(2 ** np.broadcast_to(shifts, channels)),
        "clamp": clamp,
    }
    return moved(op, shape, **c, **op.describe(ops.Site((wide(),), wide(), c)))


def conv(shape, size, outputs=4, groups=1, **window):
    return weighted(ops.Conv16(Window(size, **window)), shape, (*size, shape[3] // groups, outputs))


def row_sums(shape):
    return weighted(ops.ScaledSum16(Window((1, shape[2]))), shape, shape[3:])


def add(a, b, input_shifts=(0, 2), shift=15, subtract=False, clamp=FULL):
    grids = [wide(-input_shifts[0]), wide(-input_shifts[1]), wide(shift - 14)]
    c = {"input_shifts": np.int32(input_shifts), "shift": np.int32(shift), "clamp": clamp}
    return one_op(ops.Add16(subtract), a, b, grids=grids, **c)


def product(kind, a, b, shift=15):
    grids = [wide(), wide(), wide(shift - 12)]
    return one_op(kind(), a, b, grids=grids, shift=np.int32(shift), clamp=FULL)


def matmul(a, b):
    grids = [grid(0.5, 3), grid(0.125, -9), grid(32, 5)]
    return one_op(
        ops.MatMul(rounding="double"), a, b, grids=grids, clamp=UNCLAMPED, **factor(2**-9)
    )


def rescale(source, target, shape=(2000,)):
    clamp, real = FULL if target.bits == 16 else UNCLAMPED, float(source.scale / target.scale)
    return one_op(ops.Rescale(), shape, grids=[source, target], clamp=clamp, **factor(real))


def table(shape=(2000,)):
    entries = np.random.default_rng(0).integers(-(2**14), 2**14, 513, np.int16)
    entries[:3], entries[-3:] = (-32767, 0, 32767), (-9, 0, 32767)
    entries[3] = 1
    return moved(ops.Table16(), shape, entries=entries)


def lookup(shape, *row):
    codes = np.random.default_rng(0).integers(-128, 128, (ROWS, *row), np.int8)
    return one_op(ops.Lookup(), shape, grids=[INDICES, grid(0.5, 3)], codes=codes)


def normalizing(op, shape, *masks):
    """A norm or a softmax, as the ops that ship."""
    model = one_op(op, shape, *masks, grids=[wide()] * (1 + len(masks)) + [wide(-3)])
    graph, numbers = expand(model.graph, model.numbers)
    for node in graph.nodes:
        numbers.constants[node.name] |= node.op.describe(numbers.site(node))
    nodes = [*graph.nodes, Node("result", ops.Reshape(shape), ("layer",))]
    inputs, grids = (
        {port.name: port.shape for port in graph.inputs},
        numbers.grids | {"result": wide(-3)},
    )
    return cases.assembled(inputs, nodes, ["result"], grids, numbers.constants)


def _chain():
    """Widths alternate in one arena, a constant has a lower rank, and zeros pad a max pool."""
    nodes = [
        Node("widened", ops.Rescale(), ("x",)),
        Node("stored", ops.Constant(), ()),
        Node("scaled", ops.Mul16(), ("widened", "stored")),
        Node("padded", ops.Pad(((0, 0), (1, 1), (1, 1), (0, 0))), ("scaled",)),
        Node("pooled", ops.MaxPool(Window((2, 2))), ("padded",)),
        Node("narrowed", ops.Rescale(), ("pooled",)),
    ]
    grids = {node.name: wide() for node in nodes} | {"x": grid(2**-5, 3), "narrowed": grid(2**-4)}
    constants = {
        "widened": factor(128) | {"clamp": FULL},
        "stored": {"codes": np.int16([-(2**15)])},
        "scaled": {"shift": np.int32(15), "clamp": FULL},
        "padded": {"value": np.int16(0)},
        "narrowed": factor(2**-8) | {"clamp": UNCLAMPED},
    }
    outputs = ["narrowed", "pooled", "stored"]
    return cases.assembled({"x": (1, 3, 3, 1)}, nodes, outputs, grids, constants)


@functools.cache
def corners():
    padding, clamp, images = ((2, 1), (0, 3)), np.int16([-300, 2000]), cases.IMAGES
    pooled, pair, matrices = (
        Window((3, 4), (2, 1), padding),
        ((60, 1), (1, 60)),
        ((2, 2, 5, 40), (2, 2, 40, 19)),
    )
    # Ops that differ only in their numbers share a shape, so that JAX traces them once.
    adds = [((0, 0), 1), ((0, 0), 15), ((3, 0), 14), ((0, 15), 2), ((18, 0), 14), ((0, 31), 29)]
    changes = [(grid(0.3, -9), wide(8)), (grid(0.3, 7), wide(14)), (wide(), wide(3))]
    changes += [(wide(), grid(0.01, -9)), (wide(), grid(2.0**-28, 5))]
    return cases.side_by_side(
        {
            "dense": weighted(ops.Dense16(), (2, 3, 37), (37, 7), clamp=clamp),
            "dense with ties": weighted(ops.Dense16(), (200, 1), np.int8([[1, -3]]), 15),
            "long dense": weighted(ops.Dense16(), (1, 9000), np.full((9000, 5), -127, np.int8), 29),
            "conv": conv(images, (2, 3), 6, strides=(2, 1), dilation=(2, 1), padding=padding),
            "grouped": conv((1, 4, 4, 6), (2, 2), 4, 2),
            "depthwise": conv((1, 4, 5, 19), (2, 2), 19, 19, padding=padding),
            "sum": weighted(ops.ScaledSum16(Window((2, 2), (2, 1), padding)), images, (5,)),
            "row sums": row_sums((1, 3, 9000, 1)),
            "negation": weighted(ops.ScaledSum16(Window((1, 1))), (1, 9, 9, 1), np.int8([-1]), 14),
            "max": moved(ops.MaxPool(pooled), images),
            "max of padding": moved(ops.MaxPool(Window((2, 2), (1, 2), padding)), images),
            "row maxima": moved(ops.MaxPool(Window((1, 9))), (2, 3, 9, 1)),
            **{f"add {each}": add(*pair, *each) for each in adds},
            "subtract": add((99, 1), (99, 1), (0, 0), subtract=True, clamp=clamp),
            **{f"mul {n}": product(ops.Mul16, *pair, n) for n in (1, 2, 15, 31, 33)},
            **{f"matmul {n}": product(ops.MatMul16, *matrices, n) for n in (6, 15, 17, 33)},
            "int8 matmul": matmul(*matrices),
            **{f"rescale {i}": rescale(*grids) for i, grids in enumerate(changes)},
            "table": table(),
            "lookup": lookup((2, 9), 3, 2),
            "mask": lookup((9,)),
            "transpose": moved(ops.Transpose((2, 0, 1)), (2, 3, 4)),
            "slice": moved(ops.Slice(((None, None, -1), (1, None, 2))), (4, 9)),
            "indices": moved(ops.Slice(((None, None, -1), (1, None, 2))), (4, 9), on=INDICES),
            "padded indices": moved(ops.Pad(((1, 2),)), (5,), on=INDICES, value=np.int32(7)),
            "concat": moved(ops.Concat(1), (2, 3), (2, 1)),
            "chain": _chain(),
        }
    )


def extremes(model):
    """Every int16 at its lowest, which makes the largest sums and products."""
    return [
        np.full(port.shape, -(2 ** (port.bits - 1)) * (not port.rows), f"int{port.bits}")
        for port in model.graph.inputs
    ]
