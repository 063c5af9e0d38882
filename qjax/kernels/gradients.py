"""Float functions whose derivatives training uses, written so that those are fast and small."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from qjax.kernels.int8 import convolve, depthwise
from qjax.kernels.sharding import is_local
from qjax.kernels.windows import MAX_UNROLLED_TAPS, Window
from qjax.numerics import QArray, dequantize
from qjax.numerics.exact import straight_through

_PATCH_ELEMENTS = 2**19  # As many as stay in the cache.


def float_conv(
    x: jax.Array, weights: jax.Array, window: Window, stored: QArray | None
) -> jax.Array:
    """NHWC by HWIO, with as many groups as the channels imply.

    `stored` is `x` as codes, which the backward pass can keep in a quarter of the memory.
    """
    if jax.default_backend() == "cpu" and (
        weights.shape[2] == x.shape[3] or _is_depthwise(x, weights, window)
    ):
        if not is_local(jax.typeof(x)):  # A loop over the batch would undo its sharding.
            return _plain_conv(window, x, weights)
        return _cpu_conv(window, x, weights, stored)
    return convolve(window.pad(x, 0), weights, window, x.dtype)


def at_largest_code(x: jax.Array, codes: jax.Array, window: Window) -> jax.Array:
    """The element of `x` where each window of `codes` has its first maximum."""
    views = window.views(window.pad(codes.astype(jnp.int32), -(2**15) - 1))
    keys = [view * 256 + (127 - tap) for tap, view in enumerate(views)]
    winner = (127 - (functools.reduce(lax.max, keys) & 255)).astype(jnp.int8)
    candidates = enumerate(window.views(window.pad(x, 0)))
    chosen = functools.reduce(lax.add, [jnp.where(winner == tap, v, 0) for tap, v in candidates])
    return _unfused(chosen)


def _is_depthwise(x: jax.Array, weights: jax.Array, window: Window) -> bool:
    return weights.shape[2] == 1 < x.shape[3] and window.taps <= MAX_UNROLLED_TAPS


def _unfused(y: jax.Array) -> jax.Array:
    """Keeps XLA from computing the gradient of `y` anew for each tap that reads it."""
    return lax.optimization_barrier(y)


def _plain_conv(window: Window, x: jax.Array, weights: jax.Array) -> jax.Array:
    if _is_depthwise(x, weights, window):
        return _unfused(depthwise(window.pad(x, 0), weights, window, x.dtype))
    return convolve(window.pad(x, 0), weights, window, x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cpu_conv(window: Window, x: jax.Array, weights: jax.Array, stored: QArray | None) -> jax.Array:
    return _plain_conv(window, x, weights)


@_cpu_conv.defjvp
def _cpu_conv_jvp(window: Window, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """XLA's own gradient for the weights takes twice as long as the transpose of this one, which
    goes through a few images at a time."""
    (x, weights, stored), (dx, dweights, _) = primals, tangents
    y = _cpu_conv(window, x, weights, stored)
    by_taps = _is_depthwise(x, weights, window)
    gather = (lambda padded: padded) if by_taps else window.patches
    fitting = max(1, _PATCH_ELEMENTS // (math.prod(y.shape[1:3]) * window.taps * x.shape[3]))
    images = max(count for count in range(1, min(fitting, len(x)) + 1) if len(x) % count == 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def through_weights(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        real, codes = chunk
        seen = gather(window.pad(real, 0))
        if stored is not None:
            codes = gather(window.pad(codes, stored.zero_point))
            seen = straight_through(dequantize(dataclasses.replace(stored, codes=codes)), seen)
        if by_taps:
            return depthwise(seen, dweights, window, x.dtype)
        return jnp.matmul(seen, dweights.reshape(-1, weights.shape[3]))

    whole = (x, None if stored is None else stored.codes)
    chunks = jax.tree.map(lambda array: array.reshape(-1, images, *x.shape[1:]), whole)
    return y, _plain_conv(window, dx, weights) + lax.map(through_weights, chunks).reshape(y.shape)
