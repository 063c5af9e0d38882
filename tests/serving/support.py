"""A tiny language model, and a look at what a converted model holds."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import qjax

TOKENS = np.random.default_rng(0).integers(0, 50, (2, 5))
W4 = {"format": "int4", "block_size": 32, "symmetric": False}
EVERYTHING = qjax.Recipe(target="xla", rules=[{"ops": ["dense", "embedding"], "weights": W4}])


def seeded(build, seed=0):
    """The model with random parameters, without compiling its initializers."""
    random, model = np.random.default_rng(seed), nnx.eval_shape(build)
    state = nnx.state(model, nnx.Param)
    draw = lambda x: jnp.asarray((random.normal(size=x.shape) / 6).astype(x.dtype))  # noqa: E731
    nnx.update(model, jax.tree.map(draw, state))
    return model


class Language(nnx.Module):
    """Scanned layers, a cache, and an embedding that is also the head."""

    def __init__(self):
        self.embed = nnx.Embed(50, 64, rngs=nnx.Rngs(0))
        self.layers = nnx.vmap(lambda key: nnx.LinearGeneral(64, (2, 32), rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 2)
        )

    def init_cache(self, batch):
        self.total = nnx.Cache(jnp.zeros((batch, 1, self.embed.embedding.shape[1])))

    def __call__(self, tokens):
        return self._logits(jnp.cumsum(self.embed(tokens), 1))

    def decode(self, token):
        self.total[...] += self.embed(token)
        return self._logits(self.total[...])

    def _logits(self, x):
        @nnx.scan(in_axes=(nnx.Carry, nnx.StateAxes({nnx.Param: 0, ...: None})), out_axes=nnx.Carry)
        def through(x, layer):
            return x + jnp.tanh(layer(x)).reshape(x.shape)

        return self.embed.attend(through(x, self.layers))


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def assert_close(found, wanted, tolerance=2e-5):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
