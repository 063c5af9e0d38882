"""Checkpoints of earlier releases still fill a wrapped model whole, and give its outputs."""

import pathlib

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import qjax

STORED = pathlib.Path(__file__).parent / "models" / "stored"
STATIC = {"weights": {"format": "int8"}, "activations": {"format": "int8", "static": True}}
RECIPES = {"integer": "int8", "xla": qjax.Recipe(target="xla", rules=[STATIC]), "gptq": "w4a4-gptq"}
X = np.sin(np.arange(2 * 8 * 8 * 3, dtype=np.float32)).reshape(2, 8, 8, 3)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.gate, self.head = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        x += x * nnx.sigmoid(self.gate(x.mean((1, 2))))[:, None, None]
        x = nnx.avg_pool(nnx.gelu(x), (2, 2), (2, 2))
        return self.head(jnp.concatenate([x[:, 0, 0], x.mean((1, 2))], -1))


def variables_of(model):
    return {".".join(map(str, path)): x for path, x in nnx.to_flat_state(nnx.state(model))}


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_checkpoint_gives_its_outputs(name):
    stored = safetensors.numpy.load_file(STORED / f"v1_checkpoint_{name}.safetensors")
    outputs, model = stored.pop("outputs"), qjax.wrap(Model(nnx.Rngs(1)), RECIPES[name], X)
    variables = variables_of(model)
    assert {k: x.shape for k, x in variables.items()} == {k: x.shape for k, x in stored.items()}
    for path, variable in variables.items():
        variable.set_value(jnp.asarray(stored[path]))
    model.eval()
    # Under a recipe for XLA, the float ops between the products may move a code.
    np.testing.assert_allclose(model(X), outputs, rtol=0, atol=0.01 * (name == "xla"))
