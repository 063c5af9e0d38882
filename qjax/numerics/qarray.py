"""`QArray`, and the functions into and out of it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax.numerics.checks import as_real, as_scale, as_zero_point
from qjax.numerics.exact import TINY, ceil_power_of_two, divide, settled, straight_through
from qjax.numerics.formats import MX_FORMATS
from qjax.numerics.grid import snap
from qjax.numerics.groups import Groups
from qjax.numerics.scales import own_range, scale_and_zero_point, tensor_scale_of
from qjax.numerics.spec import Spec


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QArray:
    """A quantized array, meaning `(codes - zero_point) * scale`. It is a pytree.

    Attributes:
      codes: one per element, in `spec.element.dtype`. NF4 codes index its 16 levels.
      scale: float32, of shape `spec.scale_shape(codes.shape)`.
      zero_point: int32, shaped like `scale`; the scalar 0 whenever `spec.symmetric`.
      spec: the format and the grouping. Static.
      dtype: what `dequantize` returns. Static.
      tensor_scale: for nvfp4, the float32 factor that makes each `scale` an E4M3 number.
    """

    codes: jax.Array
    scale: jax.Array
    zero_point: jax.Array
    spec: Spec = dataclasses.field(metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(default=np.dtype(np.float32), metadata={"static": True})
    tensor_scale: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim


def quantize(
    x: ArrayLike,
    spec: Spec,
    *,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    key: jax.Array | None = None,
) -> QArray:
    """Round `x / scale` onto the grid of `spec`, add the zero point, and saturate.

    Args:
      x: any rank and floating dtype. The arithmetic is float32.
      spec: the format and the grouping.
      scale: a scalar or `spec.scale_shape(x.shape)`, with or without its axes of length 1. By
        default it follows from the finite values of `x`.
      zero_point: goes with `scale`, and is 0 by default.
      key: a PRNG key, for stochastic rounding.
    """
    return _quantize(*check_arguments(x, spec, scale, zero_point), key)


def dequantize(q: QArray, dtype: DTypeLike | None = None) -> jax.Array:
    """The real values of `q`, in `dtype`: by default that of the array it was made from."""
    if not isinstance(q, QArray):
        raise TypeError(f"dequantize takes a QArray; got {type(q).__name__}.")
    return _dequantize(q, q.dtype if dtype is None else dtype)


def check_arguments(
    x: ArrayLike, spec: Spec, scale: ArrayLike | None, zero_point: ArrayLike | None
) -> tuple[jax.Array, Spec, ArrayLike | None, ArrayLike | None]:
    """The checks that need values, which a jitted function no longer has."""
    if not isinstance(spec, Spec):
        raise TypeError(f"spec must be a Spec, such as Spec('int8'); got {spec!r}.")
    if zero_point is not None:
        if scale is None:
            raise ValueError("zero_point was given without scale: pass both or neither.")
        zero_point = as_zero_point(zero_point, spec.element)
        if (
            spec.symmetric
            and isinstance(zero_point, np.ndarray | np.generic)
            and not zero_point.any()
        ):
            zero_point = None
    if zero_point is not None and spec.symmetric:
        if not spec.element.is_integer:
            raise ValueError(f"{spec.format} has no zero point; only integer formats do.")
        spec = dataclasses.replace(spec, symmetric=False)
    return as_real(x), spec, None if scale is None else as_scale(scale), zero_point


def given_parameters(
    groups: Groups, scale: ArrayLike, zero_point: ArrayLike | None
) -> tuple[jax.Array, jax.Array | None]:
    """A caller's scale and zero point in float32, made valid. Gradients pass through."""
    scale = groups.conform("scale", scale).astype(jnp.float32)
    # An optimizer may carry a learned scale through zero, and nothing can raise on a tracer.
    scale = jnp.abs(scale)
    valid = jnp.maximum(lax.stop_gradient(scale), TINY)
    if groups.spec.power_of_two or groups.spec.format in MX_FORMATS:
        valid = jnp.where(valid < 2.0**127, ceil_power_of_two(valid), jnp.minimum(valid, 2.0**127))
    scale = straight_through(valid, scale)
    if zero_point is None:
        return scale, None
    zero_point = groups.conform("zero_point", zero_point).astype(jnp.float32)
    whole = jnp.clip(jnp.rint(zero_point), float(groups.spec.element.min), float(groups.spec.qmax))
    return scale, straight_through(whole, zero_point)


def rounding_noise(key: jax.Array | None, groups: Groups) -> jax.Array | None:
    return None if key is None else groups.split(jax.random.uniform(key, groups.shape, jnp.float32))


def rescale(steps: jax.Array, scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`steps * scale` in `dtype`. A grid can end just past the dtype's range, so it saturates."""
    largest = float(min(jnp.finfo(dtype).max, jnp.finfo(jnp.float32).max, key=float))
    return jnp.clip(steps * scale, -largest, largest).astype(dtype)


@jax.jit
def _quantize(
    x: jax.Array,
    spec: Spec,
    scale: ArrayLike | None,
    zero_point: ArrayLike | None,
    key: jax.Array | None,
) -> QArray:
    groups, tensor_scale = Groups(spec, x.shape), None
    if scale is None:
        low, high = own_range(x, spec)
        scale, zero_point = scale_and_zero_point(low, high, spec)
        tensor_scale = tensor_scale_of(low, high, spec) if spec.has_tensor_scale else None
    scale, zero_point = given_parameters(groups, scale, None if spec.symmetric else zero_point)
    scale = straight_through(settled(scale), scale)
    offset = None if zero_point is None else groups.spread(zero_point)
    y = lax.stop_gradient(divide(groups.split(x), groups.spread(scale)))
    steps = snap(y, spec, offset, rounding_noise(key, groups))
    codes = spec.element.encode(groups.merge(steps if offset is None else steps + offset))
    zero_point = jnp.zeros((), jnp.int32) if zero_point is None else zero_point.astype(jnp.int32)
    if scale.shape != groups.scale_shape:
        scale = jnp.broadcast_to(scale, groups.scale_shape)
    if not spec.symmetric and zero_point.shape != groups.scale_shape:
        zero_point = jnp.broadcast_to(zero_point, groups.scale_shape)
    return QArray(codes, scale, zero_point, spec, x.dtype, tensor_scale)


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(q: QArray, dtype: DTypeLike) -> jax.Array:
    groups = Groups(q.spec, q.shape)
    steps = groups.split(q.spec.element.decode(q.codes))
    if not q.spec.symmetric:
        steps -= groups.spread(groups.conform("zero_point", q.zero_point)).astype(jnp.float32)
    return groups.merge(rescale(steps, groups.spread(groups.conform("scale", q.scale)), dtype))
