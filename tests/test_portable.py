"""Every portable factor rounds alike in the real runtimes, at every accumulator next to a tie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import runtimes
from qjax.integer import ops, portable
from qjax.integer.graph import Graph, Node, Port, Quantization
from qjax.integer.grid import Grid
from qjax.kernels.windows import Window
from tests.models.support import assert_runtimes_agree, normal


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


@pytest.mark.parametrize("op", [ops.Dense(), ops.Conv(Window((1, 1)))])
@pytest.mark.parametrize("zero_point", [-128, 3, 127])
def test_all_portable_divisors_agree(op, zero_point):
    rng = np.random.default_rng(zero_point + 128)
    assert_runtimes_agree(*sweep(op, portable.FOR_WEIGHTS.all, zero_point, rng))


@pytest.mark.parametrize("divisor", [4, 7, 256, 4000])
def test_the_sweep_catches_a_divisor_that_is_not_portable(divisor):
    model, codes = sweep(
        ops.Conv(Window((1, 1))), np.array([divisor]), -128, np.random.default_rng(0)
    )
    results = qjax.verify(model, codes, using=runtimes.installed(".tflite"))
    assert results[0].differing > 0


def test_the_chosen_divisor_is_the_largest_that_fits():
    limits = np.abs(normal(2000)) * 3000 + 2
    chosen = np.asarray(portable.FOR_WEIGHTS.at_most(jnp.asarray(limits)))
    every = portable.FOR_WEIGHTS.all
    assert chosen.tolist() == [every[every <= limit].max() for limit in limits]
