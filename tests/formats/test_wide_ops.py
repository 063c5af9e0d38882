"""The int16 ops against the runtimes, on full-range codes and on the scales that are hardest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.integer import ops
from qjax.integer.graph import Graph, Node, Port, Quantization, output_shape
from qjax.integer.grid import Grid
from qjax.integer.model import IntegerModel
from qjax.kernels.windows import Window
from tests.models.support import assert_runtimes_agree, normal


def wide(exponent):
    return Grid(np.float32(2.0**exponent), np.int32(0), 16)


def narrow(scale, zero_point):
    return Grid(np.float32(scale), np.int32(zero_point))


def codes(shape, grid, seed):
    """Rows of every size, the first of them at the ends of the range."""
    rng = np.random.default_rng(seed)
    x = rng.integers(grid.lowest, grid.highest + 1, shape)
    x >>= rng.integers(0, grid.bits, (*shape[:-1], 1))
    x[0] = rng.choice([grid.lowest, grid.highest], (*shape[1:-1], 1))
    return x.astype(grid.dtype)


def weights(*shape):
    """Channels from the least factor to the largest, one of them with weights of one sign."""
    values = normal(*shape) * np.geomspace(1e-5, 300, shape[-1], dtype=np.float32)
    values[..., 3] = np.abs(values[..., 3]).max()
    return {"weights": values, "bias": 9000 * normal(shape[-1], seed=1)}


ROWS, MATRICES = [(200, 40), (200, 1)], [(4, 2, 9, 300), (4, 2, 300, 9)]
STEEP = {"function": jax.tree_util.Partial(lambda x: 4e6 / x + 9000 * jnp.sin(x / 300))}
# For each op: the shapes of its inputs, its params, and the grids to try, with the output's last.
CASES = {
    ops.Add16(subtract=True): (
        ROWS,
        {},
        [map(wide, e) for e in ((0, 0, 1), (0, -14, 0), (-3, 0, -13), (0, -40, 4), (0, 0, 30))],
    ),
    ops.Mul16(bounds=(0, None)): (ROWS, {}, [map(wide, (0, 0, e)) for e in (1, 4, 15, 31, 40)]),
    ops.MatMul16(): (MATRICES, {}, [map(wide, (0, 0, e)) for e in (1, 9, 16, 22, 32, 33)]),
    ops.Dense16(): ([(100, 3000)], weights(3000, 16), [map(wide, (0, 0))]),
    ops.ScaledSum16(Window((2, 90))): ([(9, 4, 99, 16)], weights(16), [map(wide, (0, 3))]),
    ops.Table16(): (ROWS[:1], STEEP, [map(wide, (0, 0))]),
    ops.Rescale(): (ROWS[:1], {}, [(narrow(100.5, -7), wide(0)), (wide(0), wide(3))]),
    ops.Rescale(narrows=True): (ROWS[:1], {}, [(wide(0), narrow(s, 9)) for s in (187.3, 4, 0.3)]),
}


@pytest.mark.parametrize("op", CASES, ids=ops.name_of)
def test_all_runtimes_give_the_ops_bits(op, tmp_path):
    shapes, params, settings = CASES[op]
    inputs, nodes, outputs, grids, constants = [], [], [], {}, {}
    for index, (*sources, grid) in enumerate(settings):
        ports = [
            Port(f"x{index}.{side}", shape, "float32", bits=source.bits)
            for side, (shape, source) in enumerate(zip(shapes, sources, strict=True))
        ]
        name, site = f"y{index}", ops.Site(tuple(sources), grid)
        site = ops.Site(site.inputs, grid, jax.device_get(jax.jit(op.derive)(params, site)))
        inputs += ports
        nodes.append(Node(name, op, tuple(port.name for port in ports), grid.bits))
        outputs.append(Port(name, output_shape(op, site, shapes), "float32", bits=grid.bits))
        grids |= dict(zip(nodes[-1].inputs, sources, strict=True)) | {name: grid}
        constants[name] = site.constants | op.describe(site)
    trees = jax.tree.structure((0,) * len(inputs)), jax.tree.structure([0] * len(outputs))
    graph = Graph(tuple(inputs), tuple(nodes), tuple(outputs))
    model = IntegerModel(Quantization(grids, constants), graph, *trees)
    xs = [codes(port.shape, grids[port.name], seed) for seed, port in enumerate(inputs)]
    assert max(len(np.unique(y)) for y in model.run(*xs)) > 100
    # TOSA cannot clip a 48-bit sum, so it refuses the extreme factors of these two.
    too_steep = type(op) in (ops.MatMul16, ops.Dense16)
    assert_runtimes_agree(model, *xs, but=".tosa" if too_steep else None)
    if too_steep:
        with pytest.raises(qjax.UnsupportedOpError, match="65,536 times"):
            qjax.export(model, tmp_path / "steep.tosa")
