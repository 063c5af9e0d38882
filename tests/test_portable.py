"""Every portable factor rounds alike in the real runtimes, at every accumulator next to a tie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from examples.runtimes import RUNTIMES, Runner
from qjax.integer import ops, portable
from qjax.integer.graph import Graph, Node, Port, Quantization
from qjax.integer.grid import Grid
from qjax.kernels.windows import Window
from tests.models.support import normal


def sweep(op, divisors, zero_point, rng):
    """A layer whose row t has, in each channel, a sum of `t * n`, plus a tie or one of its
    neighbours. It takes the codes [t, ..., t, offset]."""
    columns = 40
    weights = np.minimum(divisors - 127 * np.arange(columns)[:, None], 127).clip(0)
    weights = np.vstack([weights, np.ones_like(divisors)]).astype(np.int8)
    assert (weights[:-1].sum(0) == divisors).all()
    bias = (divisors // 2 - zero_point * divisors).astype(np.int32)
    scales = np.exp(rng.normal(-3, 2, 2)).astype(np.float32)
    grids = {"x": Grid(scales[0], np.int32(0)), "y": Grid(scales[1], np.int32(zero_point))}
    constants = {
        "weights": weights[None, None] if isinstance(op, ops.Conv) else weights,
        "bias": bias,
        "offset": bias,
        "numerator": np.ones_like(bias),
        "divisor": divisors.astype(np.int32),
        "clamp": np.int8([-128, 127]),
    }
    constants |= op.describe(ops.Site((grids["x"],), grids["y"], constants))
    steps, offsets = np.mgrid[-128:128, -1:2]
    codes = np.stack([steps] * columns + [offsets], -1).astype(np.int8)[None]
    ports = Port("x", codes.shape, "float32"), Port("y", (1, 256, 3, len(bias)), "float32")
    graph = Graph(ports[:1], (Node("y", op, ("x",)),), ports[1:])
    trees = (jax.tree.structure(tree) for tree in ((0,), 0))
    return qjax.IntegerModel(Quantization(grids, {"y": constants}), graph, *trees), codes


def differing(op, divisors, zero_point, folder):
    model, codes = sweep(op, divisors, zero_point, np.random.default_rng(zero_point + 128))
    qjax.export(model, folder / "sweep.tflite")
    outputs = [Runner(folder / "sweep.tflite", runtime)(codes)[0] for runtime in RUNTIMES]
    return np.any(np.stack(outputs) != np.asarray(model.run(codes)), (0, 1, 2, 3))


@pytest.mark.parametrize("op", [ops.Dense(), ops.Conv(Window((1, 1)))])
@pytest.mark.parametrize("zero_point", [-128, 3, 127])
def test_all_portable_divisors_agree(op, zero_point, tmp_path):
    assert not differing(op, portable.FOR_WEIGHTS.all, zero_point, tmp_path).any()


def test_the_sweep_catches_divisors_that_are_not_portable(tmp_path):
    assert differing(ops.Conv(Window((1, 1))), np.array([4, 7, 256, 4000]), -128, tmp_path).all()


def test_the_chosen_divisor_is_the_largest_that_fits():
    limits = np.abs(normal(2000)) * 3000 + 2
    chosen = np.asarray(portable.FOR_WEIGHTS.at_most(jnp.asarray(limits)))
    every = portable.FOR_WEIGHTS.all
    assert chosen.tolist() == [every[every <= limit].max() for limit in limits]
