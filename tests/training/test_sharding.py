"""8-bit training on four devices gives what it gives on one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import qjax
from qjax.kernels.int8 import for_tensor_cores
from tests.training.support import MATMUL, error, normal, there_and_back, training

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
P, KINDS = jax.P, (AxisType.Auto, AxisType.Explicit)
INT8 = training("int8", "int8")


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))


def step(recipe, out_sharding, w, x):
    def mlp(w, x):
        hidden = jax.nn.relu(jnp.einsum("bsd,df->bsf", x, w["up"], out_sharding=out_sharding[0]))
        return jnp.einsum("bsf,fd->bsd", hidden, w["down"], out_sharding=out_sharding[1])

    def loss(w, x):
        y, state = qjax.transform(mlp, recipe).train(w, x)
        return jnp.square(y).sum(), state.ranges

    return jax.grad(loss, (0, 1), has_aux=True)(w, x)


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [("fp8-delayed", AxisType.Auto), *(("int8-training", kind) for kind in KINDS)],
)
def test_data_fsdp_and_tensor_parallelism(recipe, kind):
    arguments = {"up": normal(16, 32), "down": normal(32, 16)}, normal(4, 6, 16)
    want = jax.jit(functools.partial(step, recipe, (None, None)))(*arguments)
    specs = {"up": P("data", "model"), "down": P("model", "data")}, P("data")
    results = (P("data", None, "model"), P("data")) if kind == AxisType.Explicit else (None, None)
    with jax.set_mesh(mesh_of(kind)):
        sharded = jax.jit(functools.partial(step, recipe, results))
        arguments = jax.device_put(arguments, specs)
        got = sharded(*arguments)
        for_cuda = sharded.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert max(map(error, *map(jax.tree.leaves, (got, want)))) < 1e-5
    assert all(x.is_fully_replicated for x in got[1].values())
    assert re.search(r"dot_general .*x(i8|f8E5M2)>", for_cuda)


def test_the_layout_that_a_gpu_needs_gathers_nothing():
    for kind in KINDS:
        with jax.set_mesh(mesh_of(kind)):
            x = jax.device_put((normal(32, 64) * 30).astype(jnp.int8), P("data", "model"))
            compiled = jax.jit(lambda x: for_tensor_cores(x.T)).lower(x).compile()
            np.testing.assert_array_equal(compiled(x), np.asarray(x).T)
        assert "all-" not in compiled.as_text()


def test_in_a_shard_map():
    def dot(x, w):
        return qjax.dot_general(x, w, MATMUL, recipe=INT8)

    x, w = normal(8, 16), normal(16, 4)
    mapped = jax.shard_map(
        dot, mesh=mesh_of(AxisType.Auto), in_specs=(P("data"), P()), out_specs=P("data")
    )
    got, want = (there_and_back(f, x, w) for f in (mapped, dot))
    assert max(map(error, got[:2], want[:2])) < 1e-6
    assert error(got[2], want[2]) < 0.01  # Each device scales its own part of that sum.
