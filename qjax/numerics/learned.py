"""Learned step sizes and offsets.

Esser et al., "Learned Step Size Quantization" (2020), and Bhalgat et al., "LSQ+: Improving
low-bit quantization through learnable offsets and better initialization" (2020).
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from qjax.numerics.checks import as_real, as_scale
from qjax.numerics.exact import straight_through
from qjax.numerics.fake import fake_quant
from qjax.numerics.groups import Groups
from qjax.numerics.spec import Spec


def learned_fake_quant(
    x: ArrayLike,
    spec: Spec,
    step: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    batched: bool = False,
    key: jax.Array | None = None,
) -> jax.Array:
    """`fake_quant(x - offset, scale=step) + offset`, with LSQ's scaling of the gradients.

    The gradients of `step` and `offset` are divided by `sqrt(n * spec.qmax)`, where n elements
    share a step, so that they learn about as fast as the weights do. Only the magnitude of `step`
    counts, so no update can make it negative.

    Args:
      step, offset: each a scalar or `spec.scale_shape(x.shape)`. The offset is a real number.
      batched: axis 0 of `x` is a batch, which n does not count. Set it for activations.
    """
    return _learned_fake_quant(as_real(x), spec, as_scale(step, "step"), offset, batched, key)


@functools.partial(jax.jit, static_argnames="batched")
def _learned_fake_quant(
    x: jax.Array,
    spec: Spec,
    step: jax.Array,
    offset: jax.Array | None,
    batched: bool,
    key: jax.Array | None,
) -> jax.Array:
    groups = Groups(spec, x.shape)

    def slowed(what: str, value: jax.Array) -> jax.Array:
        value = groups.conform(what, value).astype(jnp.float32)
        first = int(batched)
        sharing = math.prod(x.shape[first:]) / max(math.prod(value.shape[first:]), 1)
        return straight_through(value, value / math.sqrt(max(sharing, 1) * spec.qmax))

    step = slowed("step", step)
    if offset is None:
        return fake_quant(x, spec, scale=step, key=key)
    offset = groups.spread(slowed("offset", offset))
    moved = groups.merge(groups.split(x).astype(jnp.float32) - offset)
    rounded = groups.split(fake_quant(moved, spec, scale=step, key=key))
    return groups.merge(rounded + offset).astype(x.dtype)
