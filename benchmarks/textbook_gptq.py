"""GPTQ as published (Frantar et al., 2022), as a baseline. Qwix's fails with zero points.

Blocks are rounded in turn, each on the outputs of the rounded ones before it. Inputs go in their
own order, and a group's range is the minimum and maximum of what its weights have become by then.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from examples.language_models import LanguageModel

GROUP, TOP_CODE, DAMPING = 128, 15, 0.01


class _Recorder(nnx.Module):
    def __init__(self, layer: nnx.Linear) -> None:
        self.layer, self.covariance = layer, nnx.Variable(jnp.zeros((layer.in_features,) * 2))

    def __call__(self, x: jax.Array) -> jax.Array:
        self.covariance[...] += x[0].T @ x[0]
        return self.layer(x)


@nnx.jit
def _through(block: nnx.Module, x: jax.Array) -> jax.Array:
    return block(x, None, 0)[0]


@jax.jit
def _rounded_group(weight: jax.Array, factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    low, high = jnp.minimum(weight.min(0), 0), jnp.maximum(weight.max(0), 0)
    scale = (high - low) / TOP_CODE
    lowest = jnp.rint(low / scale)

    def one_row(weight: jax.Array, row: jax.Array) -> tuple[jax.Array, tuple]:
        value = jnp.clip(jnp.rint(weight[row] / scale), lowest, lowest + TOP_CODE) * scale
        error = (weight[row] - value) / factor[row, row]
        return weight - jnp.outer(factor[row], error), (value, error)

    return lax.scan(one_row, weight, jnp.arange(len(weight)))[1]


def _rounded(weight: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    covariance = covariance + DAMPING * covariance.diagonal().mean() * np.eye(len(weight))
    factor = np.float32(np.linalg.cholesky(np.linalg.inv(covariance), upper=True))
    for start in range(0, len(weight), GROUP):
        own, later = slice(start, start + GROUP), slice(start + GROUP, None)
        weight[own], errors = _rounded_group(weight[own], factor[own, own])
        weight[later] -= factor[own, later].T @ np.asarray(errors)
    return weight


def textbook_gptq(model: LanguageModel, batches: np.ndarray) -> LanguageModel:
    """A copy whose blocks have float weights on int4 grids with zero points."""
    model = nnx.clone(model)
    hidden = [model.embedded(tokens, 0) for tokens in batches]
    for block in model.blocks:
        layers = {name: x for name, x in nnx.iter_children(block) if isinstance(x, nnx.Linear)}
        recording = nnx.clone(block)
        for name, layer in layers.items():
            setattr(recording, name, _Recorder(layer))
        for x in hidden:
            _through(recording, x).block_until_ready()
        for name, layer in layers.items():
            covariance = np.asarray(getattr(recording, name).covariance[...])
            layer.kernel[...] = jnp.asarray(_rounded(np.array(layer.kernel[...]), covariance))
        hidden = [_through(block, x).block_until_ready() for x in hidden]
    return model
