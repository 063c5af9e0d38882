"""Fake quantization: the values of a round trip through codes, with useful gradients."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from qjax.numerics.exact import divide, divide_by_power_of_two, settled
from qjax.numerics.formats import MX_FORMATS
from qjax.numerics.grid import ends, snap
from qjax.numerics.groups import Groups
from qjax.numerics.one_pass import prefer_kernel
from qjax.numerics.qarray import check_arguments, given_parameters, rescale, rounding_noise
from qjax.numerics.scales import own_range, scale_and_zero_point
from qjax.numerics.spec import Spec

# A scale made from the largest value can put that value a rounding error past the top code.
_SLACK = 1 + 2.0**-21


def fake_quant(
    x: ArrayLike,
    spec: Spec,
    *,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """`dequantize(quantize(x, ...))` with straight-through gradients. It takes the same arguments.

    The derivative in `x` is 1 up to and including the end codes, and 0 beyond them. A min-max
    range found from `x` itself passes the whole gradient. A given `scale` and a floating-point
    `zero_point` get the derivatives of Esser et al., "Learned Step Size Quantization" (2020).
    """
    return _fake_quant(*check_arguments(x, spec, scale, zero_point), key)


@jax.jit
def _fake_quant(
    x: jax.Array,
    spec: Spec,
    scale: jax.Array | None,
    zero_point: jax.Array | None,
    key: jax.Array | None,
) -> jax.Array:
    groups = Groups(spec, x.shape)
    clips = scale is not None or spec.clips
    if scale is None:
        scale, zero_point = scale_and_zero_point(*own_range(x, spec), spec)
        scale = settled(scale)
        offset = None if spec.symmetric else settled(zero_point.astype(jnp.float32))
    else:
        scale, offset = given_parameters(groups, scale, zero_point)
    offset = None if offset is None else groups.spread(offset)
    noise = rounding_noise(key, groups)
    out = groups.merge(
        _round_trip(spec, clips, groups.split(x), groups.spread(scale), offset, noise)
    )
    return out if clips or key is not None else prefer_kernel(x, out, spec)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _round_trip(
    spec: Spec,
    clips: bool,
    x: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None,
    noise: jax.Array | None,
) -> jax.Array:
    y = (divide_by_power_of_two if spec.format in MX_FORMATS and not clips else divide)(x, scale)
    return rescale(snap(y, spec, zero_point, noise), scale, x.dtype)


def _round_trip_jvp(
    spec: Spec, clips: bool, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    out = _round_trip(spec, clips, *primals)
    x, scale, zero_point, noise = lax.stop_gradient(primals)
    dx, dscale, dzero_point, _ = (None if type(t) is SymbolicZero else t for t in tangents)
    if not clips:
        return out, jnp.zeros_like(out) if dx is None else dx
    y = divide(x, scale)
    low, high = ends(spec, zero_point)
    inside = (y >= low * _SLACK) & (y <= high * _SLACK)
    tangent = jnp.zeros_like(y) if dx is None else jnp.where(inside, dx, 0).astype(jnp.float32)
    if dscale is not None:
        slope = snap(y, spec, zero_point, noise) - jnp.where(inside, y, 0)
        tangent += jnp.where(jnp.isnan(y), 0, slope) * dscale
    if dzero_point is not None:
        tangent -= jnp.where(inside | jnp.isnan(y), 0, scale) * dzero_point
    return out, tangent.astype(out.dtype)


_round_trip.defjvp(_round_trip_jvp, symbolic_zeros=True)
