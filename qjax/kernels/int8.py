"""Exact int32 sums of products of int8 codes."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from qjax.kernels.windows import MAX_UNROLLED_TAPS, Window

# Sums of up to this many products stay below 2^24, where float32 is exact.
_FLOAT32_TERMS = 2**24 // (128 * 127)


def matmul(x: jax.Array, weights: jax.Array) -> jax.Array:
    """[..., K] by [K, N]."""
    return lax.platform_dependent(x, weights, cuda=_matmul_cuda, default=_matmul)


def conv(padded: jax.Array, weights: jax.Array, window: Window) -> jax.Array:
    """NHWC by HWIO, with as many groups as the channels imply. The input is already padded."""
    channels = weights.shape[2]
    if channels == 1 and window.taps <= MAX_UNROLLED_TAPS:
        return depthwise(padded, weights, window, jnp.int32)

    fits_float32 = window.taps * channels <= _FLOAT32_TERMS
    direct = functools.partial(convolve, window=window, dtype=jnp.int32)
    by_patches = functools.partial(_conv_by_patches, window=window)

    def through_float32(operands: jax.typing.DTypeLike, x: jax.Array, w: jax.Array) -> jax.Array:
        x, w = x.astype(operands), w.astype(operands)
        return convolve(x, w, window, jnp.float32).astype(jnp.int32)

    # The CPU's int8 convolution is slower than float32 on a few channels.
    cpu = functools.partial(through_float32, jnp.float32)
    # cuDNN's has a float32 result, and takes only ungrouped channels in multiples of four.
    cuda = functools.partial(through_float32, jnp.int8)
    suits_cudnn = channels == padded.shape[3] and channels % 4 == weights.shape[3] % 4 == 0
    return lax.platform_dependent(
        padded,
        weights,
        cpu=cpu if fits_float32 and channels < 8 else direct,
        cuda=cuda if fits_float32 and suits_cudnn else by_patches,
        tpu=direct,
        default=by_patches,
    )


def depthwise(
    padded: jax.Array, weights: jax.Array, window: Window, dtype: jax.typing.DTypeLike
) -> jax.Array:
    """One fused multiply-add for each tap: on the CPU, 40 times as fast as XLA's convolution."""
    channels = padded.shape[3]
    taps = weights.reshape(window.taps, 1, 1, 1, channels, -1).astype(dtype)
    products = [
        view.astype(dtype)[..., None] * tap
        for view, tap in zip(window.views(padded), taps, strict=True)
    ]
    total = functools.reduce(lax.add, products)
    return total.reshape(*total.shape[:3], weights.shape[3])


def convolve(
    padded: jax.Array, weights: jax.Array, window: Window, dtype: jax.typing.DTypeLike
) -> jax.Array:
    return lax.conv_general_dilated(
        padded,
        weights,
        window.strides,
        "VALID",
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=padded.shape[3] // weights.shape[2],
        preferred_element_type=dtype,
    )


def _conv_by_patches(padded: jax.Array, weights: jax.Array, window: Window) -> jax.Array:
    patches, (*_, channels, outputs) = window.patches(padded), weights.shape
    groups = padded.shape[3] // channels
    if groups == 1:
        return matmul(patches, weights.reshape(-1, outputs))
    return jnp.einsum(
        "nhwtgc,tcgo->nhwgo",
        patches.reshape(*patches.shape[:3], window.taps, groups, channels),
        weights.reshape(window.taps, channels, groups, -1),
        preferred_element_type=jnp.int32,
    ).reshape(*patches.shape[:3], outputs)


def _matmul(x: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.matmul(x, weights, preferred_element_type=jnp.int32)


def _matmul_cuda(x: jax.Array, weights: jax.Array) -> jax.Array:
    # Tensor cores want the summed axis last in both operands. Behind a barrier on the flattened
    # codes, XLA cannot fold the transpose into a slower matmul.
    transposed = lax.optimization_barrier(weights.T.ravel()).reshape(weights.shape[::-1])
    return _matmul(lax.optimization_barrier(x), transposed.T)
