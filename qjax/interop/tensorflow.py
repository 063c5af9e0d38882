"""TensorFlow's QuantizeV2, step for step in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qjax.numerics import Spec
from qjax.numerics.checks import as_real, check_choice
from qjax.numerics.exact import HUGE, divide, round_away
from qjax.numerics.grid import ends

_DTYPES = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint16": "int16",
    "quint16": "uint16",
    "qint32": "int32",
}
_ROUNDERS = {"HALF_AWAY_FROM_ZERO": round_away, "HALF_TO_EVEN": jnp.rint}
# The code that the largest magnitude lands on, in the symmetric kernels' qint8.
_SIGNED_TOP = {"mkl": 127.0, "onednn": 127.5}


def quantize_v2(
    input: ArrayLike,
    min_range: ArrayLike,
    max_range: ArrayLike,
    T: str,
    mode: str = "MIN_COMBINED",
    round_mode: str = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int | None = -1,
    ensure_minimum_range: float = 0.01,
    *,
    kernel: str = "standard",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`tf.raw_ops.QuantizeV2`, with its names and defaults. Returns (output, min, max).

    As there, `axis=-1` means one range for the tensor, not the last axis. TensorFlow's errors are
    raised as ValueError. A traced range cannot raise: if it is reversed, the range returned is NaN.

    Args:
      kernel: "standard"; "onednn" for what TensorFlow runs with TF_ENABLE_ONEDNN_OPTS=1; or "mkl"
        for that kernel's form of 2019. These two take over 8-bit per-tensor SCALED with
        HALF_TO_EVEN, and quint8 MIN_FIRST, when the range is not narrow.
    """
    check_choice("T", T, _DTYPES)
    check_choice("mode", mode, ("MIN_COMBINED", "MIN_FIRST", "SCALED"))
    check_choice("round_mode", round_mode, _ROUNDERS)
    check_choice("kernel", kernel, ("standard", *_SIGNED_TOP))
    if round_mode == "HALF_TO_EVEN" and mode != "SCALED":
        raise ValueError(f"round_mode HALF_TO_EVEN needs mode SCALED; got {mode}.")
    x, axis = as_real(input), None if axis == -1 else axis
    if axis is not None and not 0 <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for shape {x.shape}; -1 means per tensor.")
    if axis is not None and mode == "MIN_FIRST":
        raise ValueError("MIN_FIRST takes no axis: use SCALED or MIN_COMBINED.")
    low, high = _check_range(min_range, max_range, None if axis is None else x.shape[axis])
    symmetric = mode == "SCALED" and round_mode == "HALF_TO_EVEN" and T in ("qint8", "quint8")
    if narrow_range or axis is not None or not (symmetric or (mode, T) == ("MIN_FIRST", "quint8")):
        kernel = "standard"
    spec = Spec(_DTYPES[T], axis, symmetric=False, narrow=bool(narrow_range) and mode == "SCALED")
    return _quantize(x, low, high, ensure_minimum_range, spec, mode, round_mode, kernel)


def _check_range(min_range: ArrayLike, max_range: ArrayLike, count: int | None) -> tuple:
    low, high = (
        end if isinstance(end, jax.core.Tracer) else np.asarray(end, np.float32)
        for end in (min_range, max_range)
    )
    for name, end in (("min_range", low), ("max_range", high)):
        if end.size != 1 if count is None else end.shape != (count,):
            wanted = "one value" if count is None else f"shape ({count},), the length of the axis"
            raise ValueError(f"{name} must have {wanted}; got shape {end.shape}.")
    if isinstance(low, np.ndarray) and isinstance(high, np.ndarray) and np.any(high < low):
        raise ValueError(f"max_range must not be below min_range; got {low} and {high}.")
    return low, high


@functools.partial(jax.jit, static_argnames=("mode", "round_mode", "kernel"))
def _quantize(
    x: jax.Array,
    min_range: jax.Array,
    max_range: jax.Array,
    minimum: float,
    spec: Spec,
    mode: str,
    round_mode: str,
    kernel: str,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    shape = spec.scale_shape(x.shape)
    x, low, high = (part.astype(jnp.float32) for part in (x, min_range, max_range))
    low, high, reversed_range = low.reshape(shape), high.reshape(shape), (high < low).reshape(shape)
    # Each `maximum` after a product keeps the CPU from fusing it with the sum that follows.
    gap = jnp.maximum(jnp.maximum(1, jnp.maximum(abs(low), abs(high))) * jnp.float32(minimum), 0)
    low = jnp.minimum(low, 0)
    high = jnp.maximum(jnp.maximum(high, low + gap), 0)
    if mode != "SCALED":
        codes = _affine(x, low, high, spec, mode, kernel)
    elif kernel == "standard":
        factor, low, high = _scaled_range(low, high, spec)
        codes = _ROUNDERS[round_mode](jnp.clip(x, low, high) * factor)
    else:
        high = jnp.maximum(-low, high)
        low, top = (-high, _SIGNED_TOP[kernel]) if spec.qmin else (jnp.zeros_like(low), 255.0)
        codes = jnp.rint(x * divide(top, high))
    low, high = (jnp.where(reversed_range, jnp.nan, end) for end in (low, high))
    shape = () if spec.axis is None else (low.size,)
    codes = jnp.clip(
        jnp.where(jnp.isnan(codes), 0, codes), float(spec.element.min), ends(spec, None)[1]
    )
    return spec.element.encode(codes), low.reshape(shape), high.reshape(shape)


def _scaled_range(low: jax.Array, high: jax.Array, spec: Spec) -> tuple[jax.Array, ...]:
    """The largest factor that keeps both ends within the codes, and the range that it covers."""
    lowest, highest = float(spec.qmin), float(spec.qmax)
    from_low = jnp.where(lowest * low > 0, divide(lowest, low), HUGE)
    factor = jnp.minimum(from_low, jnp.where(high > 0, divide(highest, high), HUGE))
    return factor, divide(lowest, factor), divide(highest, factor)


def _affine(
    x: jax.Array, low: jax.Array, high: jax.Array, spec: Spec, mode: str, kernel: str
) -> jax.Array:
    factor = _steps_per_unit(high - low, spec)
    if kernel != "standard":
        return (jnp.rint if x.ndim else jnp.trunc)((x - low) * factor)
    if mode == "MIN_FIRST":
        return round_away(x * factor) - (round_away(low * factor) - float(spec.qmin))
    steps = jnp.maximum((jnp.clip(x, low, high) - low) * factor, 0)
    return round_away(steps + float(spec.qmin)) if spec.qmin else jnp.trunc(steps + 0.5)


def _steps_per_unit(width: jax.Array, spec: Spec) -> jax.Array:
    """`(qmax - qmin) / width`, rounded once."""
    if spec.element.bits < 32:
        return divide(float(spec.qmax - spec.qmin), width)
    # float32 cannot hold 2^32 - 1, so this is long division by the 24-bit mantissa.
    fraction, exponent = jnp.frexp(width)
    divisor = (fraction * 2**24).astype(jnp.uint32)
    quotient, remainder = jnp.divmod(jnp.uint32(2**32 - 1), divisor)
    for _ in range(3):
        digits, remainder = jnp.divmod(remainder << 7, divisor)
        quotient = (quotient << 7) | digits
    inexact = (remainder > 0).astype(jnp.uint32)
    return jnp.ldexp((quotient | inexact).astype(jnp.float32), 3 - exponent)
