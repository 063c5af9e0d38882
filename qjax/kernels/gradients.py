"""The float convolution whose derivatives training uses, written so that they are fast."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from qjax.kernels.int8 import convolve, depthwise
from qjax.kernels.windows import MAX_UNROLLED_TAPS, Window

_ROWS_IN_CACHE = 2048


def float_conv(x: jax.Array, weights: jax.Array, window: Window) -> jax.Array:
    """NHWC by HWIO, with as many groups as the channels imply."""
    on_cpu = jax.default_backend() == "cpu"
    channels = weights.shape[2]
    if on_cpu and channels == x.shape[3]:
        return _dense_conv(x, weights, window)
    if on_cpu and channels == 1 and window.taps <= MAX_UNROLLED_TAPS:
        return depthwise(window.pad(x, 0), weights, window, x.dtype)
    return convolve(window.pad(x, 0), weights, window, x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _dense_conv(x: jax.Array, weights: jax.Array, window: Window) -> jax.Array:
    return convolve(window.pad(x, 0), weights, window, x.dtype)


@_dense_conv.defjvp
def _dense_conv_jvp(
    window: Window, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, weights), (dx, dweights) = primals, tangents
    y = _dense_conv(x, weights, window)
    # XLA's own gradient for the weights takes twice as long on the CPU as the transpose of this:
    # a matmul with the patches of a few images at a time.
    images = math.gcd(len(x), 2 ** int(math.log2(max(1, _ROWS_IN_CACHE // math.prod(y.shape[1:3])))))
    matrix = dweights.reshape(-1, weights.shape[3])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def through_weights(chunk: jax.Array) -> jax.Array:
        return jnp.matmul(window.patches(window.pad(chunk, 0)), matrix)

    from_weights = lax.map(through_weights, x.reshape(-1, images, *x.shape[1:])).reshape(y.shape)
    return y, convolve(window.pad(dx, 0), weights, window, x.dtype) + from_weights
