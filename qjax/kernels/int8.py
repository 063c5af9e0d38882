"""Exact int32 sums of products of int8 codes."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from qjax.kernels.sharding import gathered, is_local, reshaped
from qjax.kernels.windows import MAX_UNROLLED_TAPS, Window, grouped

# Sums of up to this many products stay below 2^24, where float32 is exact.
_FLOAT32_TERMS = 2**24 // (128 * 127)
_THIN = 8  # Fewer input channels than this leave int8 kernels mostly idle.
_ALIGNMENT = 16


def matmul(x: jax.Array, weights: jax.Array) -> jax.Array:
    """[..., K] by [K, N]."""
    return lax.platform_dependent(x, weights, cuda=_matmul_cuda, default=_matmul)


def conv(padded: jax.Array, weights: jax.Array, window: Window) -> jax.Array:
    """NHWC by HWIO, with as many groups as the channels imply. The input is already padded."""
    channels = weights.shape[2]
    if channels == 1 and window.taps <= MAX_UNROLLED_TAPS:
        return depthwise(padded, weights, window, jnp.int32)

    if channels == padded.shape[3] < _THIN and window.size[1] > 1:
        return conv(*_widen_channels(padded, weights, window))

    direct = functools.partial(convolve, window=window, dtype=jnp.int32)
    by_patches = functools.partial(_conv_by_patches, window=window)

    def by_cudnn(x: jax.Array, w: jax.Array) -> jax.Array:
        return convolve(x, w, window, jnp.float32).astype(jnp.int32)

    # cuDNN's int8 convolution has a float32 result, and takes ungrouped channels in fours.
    suits_cudnn = (
        window.taps * channels <= _FLOAT32_TERMS
        and channels == padded.shape[3]
        and channels % 4 == weights.shape[3] % 4 == 0
    )
    cuda = by_cudnn if suits_cudnn else by_patches
    return lax.platform_dependent(
        padded, weights, cpu=direct, tpu=direct, cuda=cuda, default=by_patches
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


def _widen_channels(
    padded: jax.Array, weights: jax.Array, window: Window
) -> tuple[jax.Array, jax.Array, Window]:
    """The same convolution with the window's width moved into the channels, which fill vectors."""
    rows = jnp.concatenate(window.along(padded, 1), -1)
    weights = weights.reshape(window.size[0], 1, -1, weights.shape[3])
    column = Window((window.size[0], 1), (window.strides[0], 1), dilation=(window.dilation[0], 1))
    return _aligned(rows, 3), _aligned(weights, 2), column


def _aligned(x: jax.Array, *axes: int) -> jax.Array:
    widths = [(0, -size % _ALIGNMENT if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths)


def _conv_by_patches(padded: jax.Array, weights: jax.Array, window: Window) -> jax.Array:
    *_, channels, outputs = weights.shape
    groups = padded.shape[3] // channels
    if groups == 1:
        return matmul(window.patches(padded), weights.reshape(-1, outputs))
    sums = jax.vmap(matmul)(window.rows(padded, groups), grouped(weights, groups))
    places = jax.eval_shape(window.patches, padded).shape[:3]
    return reshaped(sums.transpose(1, 0, 2), (*places, outputs))


def _matmul(x: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.matmul(x, weights, preferred_element_type=jnp.int32)


def _matmul_cuda(x: jax.Array, weights: jax.Array) -> jax.Array:
    return _matmul(for_tensor_cores(x), for_tensor_cores(weights.T).T)


def for_tensor_cores(codes: jax.Array, summed_axes: int = 1) -> jax.Array:
    """8-bit codes whose summed axes are last, as a GPU's matmul needs them in memory.

    XLA's int8 matmul gives wrong sums on an H100 when their length on a device is no multiple of
    four, so zeros are added to the last axis.
    """
    aval = jax.typeof(codes)
    multiple = _ALIGNMENT if is_local(aval) else 4 * aval.sharding.mesh.size
    if math.prod(codes.shape[codes.ndim - summed_axes :]) % multiple:
        widths = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % multiple)]
        codes = jnp.pad(gathered(codes, codes.ndim - 1), widths)
    return pinned(codes)


def pinned(x: jax.Array) -> jax.Array:
    """`x` stored in row-major order, so that XLA cannot fold a transpose into a slower matmul."""
    sharding = jax.typeof(x).sharding

    def flattened(x: jax.Array) -> jax.Array:
        return lax.optimization_barrier(x.ravel()).reshape(x.shape)

    if is_local(jax.typeof(x)):
        return flattened(x)
    if sharding.mesh.are_all_axes_explicit:
        spec = sharding.spec
        return jax.shard_map(flattened, mesh=sharding.mesh, in_specs=spec, out_specs=spec)(x)
    # Where only XLA knows the sharding, flattening would gather it, as would a layout constraint.
    return lax.optimization_barrier(x)
