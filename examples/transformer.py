"""A plain transformer that predicts bytes. It knows positions as in ALiBi (Press et al., 2022)."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

VOCABULARY, HEAD_WIDTH = 256, 64
# Of the arithmetic. Parameters are float32.
DTYPE = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        dense = functools.partial(nnx.Linear, use_bias=False, dtype=DTYPE, rngs=rngs)
        self.norms = nnx.List([nnx.RMSNorm(width, dtype=DTYPE, rngs=rngs) for _ in range(2)])
        self.qkv, self.out = dense(width, 3 * width), dense(width, width)
        self.up, self.down = dense(width, 4 * width), dense(4 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.qkv(self.norms[0](x)).reshape(*x.shape[:2], -1, HEAD_WIDTH)
        slopes = 0.5 ** jnp.linspace(0, 6, heads.shape[2] // 3, endpoint=False)
        bias = slopes[None, :, None, None] * jnp.arange(x.shape[1])  # Softmax drops the query's.
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), bias, is_causal=True)
        x += self.out(attended.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, layers: int, width: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, width, dtype=DTYPE, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, dtype=DTYPE, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.norm(x))
