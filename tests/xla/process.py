"""Calibration and training over all devices: of this process, or of several that run this file.

python -m tests.xla.process PORT INDEX RESULTS
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import qjax
from tests.xla.support import STATIC, recipe

BATCHES = np.random.default_rng(0).normal(size=(3, 8, 16)).astype(np.float32)


@nnx.jit
def train_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x)).mean())(model))


def train(devices):
    mesh = jax.sharding.Mesh(np.array(devices), ("all",))

    def placed(x, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    batches, results = [placed(x, "all") for x in BATCHES], {}
    # Ranges by feature are the ones that could be left sharded, out of one process's reach.
    by_feature = STATIC | {"activations": STATIC["activations"] | {"granularity": "channel"}}
    for name, chosen in (("xla", recipe(by_feature)), ("integer", "int8")):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(16, 16, rngs=rngs), nnx.relu, nnx.Linear(16, 4, rngs=rngs)
        )
        nnx.update(
            model,
            jax.tree.map(lambda x: placed(x, *[None] * (x.ndim - 1), "all"), nnx.state(model)),
        )
        model = qjax.wrap(model, chosen, batches[0])
        qjax.calibrate(model, batches[:2])
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        train_step(model, optimizer, batches[2])
        model.eval()
        model.qjax.calibrated = False  # As after a restore: the call reads the ranges to check.
        found = {"output": model(batches[0]), "state": nnx.state(model)}
        if name == "integer":
            found["converted"] = qjax.convert(model)(BATCHES[0])
        for path, x in jax.tree.leaves_with_path(found):
            results[name + jax.tree_util.keystr(path)] = x
    return results


if __name__ == "__main__":
    from jax.experimental import multihost_utils

    address = f"127.0.0.1:{sys.argv[1]}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)  # It compiles more than it computes.
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address,
        2,
        int(sys.argv[2]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    results = {
        name: x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
        for name, x in train(jax.devices()).items()
    }
    np.savez(sys.argv[3], devices=jax.device_count(), **results)
