"""The 8-bit floats E4M3 and E5M2. `Spec("e4m3")` and `Spec("e5m2")` add scaling."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax.numerics.checks import as_real, as_scale, check_choice
from qjax.numerics.exact import MANTISSA_BITS, map_gradient, straight_through, to_bits
from qjax.numerics.fake import fake_quant
from qjax.numerics.formats import FORMATS, format_name
from qjax.numerics.spec import Spec

__all__ = ["cast", "round_gradient"]


def cast(x: ArrayLike, format: str | DTypeLike, *, saturate: bool = True) -> jax.Array:
    """`x` in the dtype of "e4m3" or "e5m2", with ties to even. NaN stays NaN.

    What overflows, infinity included, becomes the largest finite value. Without `saturate` it
    becomes NaN in E4M3 and infinity in E5M2, as with `astype`. Unlike `astype`, the rounding
    stays when `jit` on a GPU finds the result cast back.
    """
    name = format_name(format)
    check_choice("FP8 format", name, ("e4m3", "e5m2"))
    return _cast(as_real(x), name, saturate)


def round_gradient(
    x: ArrayLike,
    spec: Spec | str = "e5m2",
    *,
    scale: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """`x` itself. On the way back, its gradient goes through `fake_quant` with these arguments.

    Rounding is not linear, so this has no forward-mode derivative.
    """
    x, spec = as_real(x), spec if isinstance(spec, Spec) else Spec(spec)
    scale = None if scale is None else as_scale(scale)
    spec.block_shape(x.shape)  # A bad axis is reported here, not in the backward pass.
    return map_gradient(_rounded, x, spec, scale, key)


@functools.partial(jax.jit, static_argnames=("name", "saturate"))
def _cast(x: jax.Array, name: str, saturate: bool) -> jax.Array:
    element, x = FORMATS[name], x.astype(jnp.float32)
    limit = element.max if saturate else 2 * element.max
    # Not `clip`, which halves the gradient of a value that is on the limit.
    x = jnp.where(jnp.abs(x) > limit, jnp.copysign(limit, lax.stop_gradient(x)), x)
    rounded = element.round(x, jnp.rint)
    if not saturate:
        overflow = rounded * (jnp.inf if name == "e5m2" else jnp.nan)
        rounded = jnp.where(jnp.abs(rounded) > element.max, overflow, rounded)
    codes = lax.platform_dependent(
        lax.stop_gradient(rounded),
        cpu=functools.partial(_assembled, dtype=element.dtype),
        default=element.encode,
    )
    return straight_through(codes, element.encode(x))


def _assembled(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`astype`, for values that `dtype` holds exactly. The CPU's own takes three times as long."""
    info, size = jnp.finfo(dtype), jnp.abs(values)
    normal = (to_bits(size) >> MANTISSA_BITS - info.nmant) - (126 + info.minexp << info.nmant)
    subnormal = (size / float(info.smallest_subnormal)).astype(jnp.int32)
    # Only E5M2 has an infinity.
    special = jnp.where(jnp.isnan(size), 0x7F, 0x7C)
    fields = jnp.where(size < float(info.smallest_normal), subnormal, normal)
    fields = jnp.where(jnp.isfinite(size), fields, special) | to_bits(values) >> 24 & 0x80
    return lax.bitcast_convert_type(fields.astype(jnp.uint8), dtype)


def _rounded(
    gradient: jax.Array, spec: Spec, scale: ArrayLike | None, key: jax.Array | None
) -> jax.Array:
    # An overflow must stay visible to whoever skips such steps, so it is not saturated away.
    rounded = fake_quant(gradient, spec, scale=scale, key=key)
    return jnp.where(jnp.isfinite(gradient), rounded, gradient)
