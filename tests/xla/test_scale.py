"""Models that take more than one process, or more than one device's memory."""

import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import qjax
from tests.xla import process
from tests.xla.support import STATIC, recipe

both_kinds = pytest.mark.parametrize("chosen", [recipe(STATIC), "int8"], ids=["xla", "integer"])


def test_two_processes_calibrate_and_train_as_one_device_does(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    files = [tmp_path / f"{index}.npz" for index in range(2)]
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", process.__name__, str(port), str(index), file],
            cwd=pathlib.Path(__file__).parents[2],
        )
        for index, file in enumerate(files)
    ]
    try:
        expected = process.train(jax.devices("cpu")[:1])
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for results in map(np.load, files):
        assert results["devices"] == 2
        for name, value in expected.items():
            np.testing.assert_allclose(results[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


def mlp(width, depth):
    rngs = nnx.Rngs(0)
    layers = [(nnx.Linear(width, width, rngs=rngs), nnx.relu) for _ in range(depth)]
    return nnx.Sequential(*sum(layers, ()))


@both_kinds
def test_wrapping_an_abstract_model_of_terabytes_makes_only_its_ranges(chosen):
    width, before = 2**19, jax.live_arrays()
    model = nnx.eval_shape(lambda: mlp(width, 2))
    wrapped = qjax.wrap(model, chosen, jax.ShapeDtypeStruct((8, width), jnp.float32))
    params = jax.tree.leaves(nnx.state(wrapped, nnx.Param))
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in params)
    assert sum(4 * x.size for x in params) > 2e12
    assert len(wrapped.qjax.ranges) >= 2
    assert sum(x.nbytes for x in jax.live_arrays()) - sum(x.nbytes for x in before) < 1000


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@both_kinds
def test_an_abstract_model_is_filled_by_a_sharded_init_or_from_a_checkpoint(chosen, tmp_path):
    mesh, x = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("all",)), process.BATCHES[0]

    def abstract():
        return qjax.wrap(nnx.eval_shape(lambda: mlp(16, 1)), chosen, x)

    def sharding(x):
        return jax.NamedSharding(mesh, jax.P(None, "all") if x.ndim == 2 else jax.P())

    model, restored = abstract(), abstract()
    shardings = jax.tree.map(sharding, nnx.state(model, nnx.Param))
    nnx.update(model, jax.jit(lambda: nnx.state(mlp(16, 1)), out_shardings=shardings)())
    qjax.calibrate(model, [x])
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(x)), nnx.state(restored)
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(model))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "state", target))
    for each in (model, restored):
        each.eval()
        assert each.layers[0].kernel[...].sharding.shard_shape((16, 16)) == (16, 4)
    np.testing.assert_array_equal(restored(x), model(x))
    assert 0 < np.abs(model(x) - mlp(16, 1)(x)).max() < 0.05
