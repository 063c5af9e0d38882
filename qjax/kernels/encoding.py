"""Quantizing the operands of a training step, in as few operations as its needs allow."""

import functools
import math
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.numerics import QArray, Spec, ranges, scale_and_zero_point
from qjax.numerics.exact import TINY, divide, settled
from qjax.numerics.grid import snap
from qjax.numerics.groups import Groups
from qjax.numerics.scales import by_magnitude


def can_encode(spec: Spec) -> bool:
    """Whether each group's scale follows from its own largest magnitude, and from nothing else."""
    return by_magnitude(spec) and not spec.has_tensor_scale


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _encode(
    spec: Spec, is_gradient: bool, x: jax.Array, scale: jax.Array | None, seed: jax.Array | None
) -> QArray:
    groups = Groups(spec, x.shape)
    scale = settled(_scale_of(x, groups) if scale is None else scale)
    if is_gradient or spec.power_of_two:
        y = groups.split(x).astype(jnp.float32) * groups.spread(divide(1, scale))
    else:
        y = divide(groups.split(x), groups.spread(scale))
    if seed is None and spec.rounding == "even" and spec.element.name in ("e4m3", "e5m2"):
        steps = jnp.clip(y, spec.qmin, spec.qmax)  # The cast rounds, in one instruction.
    else:
        steps = snap(y, spec, None, None if seed is None else _noise(y, seed))
    codes = spec.element.encode(groups.merge(steps))
    return QArray(codes, scale, jnp.zeros((), jnp.int32), spec, x.dtype)


@_encode.defjvp
def _refuse(*_: object) -> NoReturn:
    raise TypeError(
        "A product whose gradients are quantized has no second derivative. For that, use a "
        "recipe without `gradients`."
    )


def encode(x: jax.Array, spec: Spec, scale: jax.Array | None = None) -> QArray:
    """The codes that `quantize` gives for a spec that it `can_encode`, with other scales for
    two kinds of group. One of zeros gets the least scale, since a scale weighs its row in the
    backward pass. One with a NaN or an infinity gets NaN, so that an overflow stays visible.

    XLA may delete the rounding unless the codes go into a matmul or through a barrier.
    """
    return _encode(spec, False, x, scale, None)


def encode_gradient(gradient: jax.Array, spec: Spec, seed: jax.Array | None) -> QArray:
    """`encode`, to within a rounding error of the quotient. With a uint32 `seed`, stochastic."""
    return _encode(spec, True, gradient, None, seed)


def _scale_of(x: jax.Array, groups: Groups) -> jax.Array:
    def find(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return ranges.abs_max(x, axes, where=jnp.ones_like(x, bool))[1]

    largest = jnp.maximum(groups.reduce(find, x), 0)
    scale, _ = scale_and_zero_point(-largest, largest, groups.spec)
    return jnp.where(jnp.isfinite(largest), jnp.where(largest > 0, scale, TINY), np.nan)


def _noise(y: jax.Array, seed: jax.Array) -> jax.Array:
    """Uniform in [0, 1): a hash of each element's place and value, so it changes from step to step
    with no random state. JAX's generator would take several times as long as all the rounding."""
    bits = lax.bitcast_convert_type(y, jnp.uint32) + seed
    for axis, size in enumerate(y.shape):
        stride = np.uint32(math.prod(y.shape[axis + 1 :]) * 0x9E3779B9 % 2**32)
        others = [other for other in range(y.ndim) if other != axis]
        bits += lax.expand_dims(jnp.arange(size, dtype=jnp.uint32) * stride, others)
    # The constants are those of MurmurHash3's finalizer.
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return (bits >> 8).astype(jnp.float32) * 2.0**-24
