"""Tables on real values, with gradients."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax.lut.table import STRIDES, Source, build, function, table_spec, take
from qjax.numerics.checks import as_real
from qjax.numerics.exact import straight_through
from qjax.numerics.fake import fake_quant
from qjax.numerics.qarray import QArray, dequantize, quantize


def activation(
    x: ArrayLike,
    fn: Source,
    in_scale: ArrayLike,
    in_zero_point: ArrayLike,
    out_scale: ArrayLike,
    out_zero_point: ArrayLike,
    dtype: DTypeLike = "int8",
) -> jax.Array:
    """Quantize `x`, look it up in `build(fn, ...)` and dequantize. The gradient is that of `fn`.

    If `fn` holds the entries' real values, as from `sample`, they can be trained: each gets the
    gradient of the outputs that read it, and `x` gets the slope between neighbouring entries.
    """
    x, spec = as_real(x), table_spec(dtype)
    table = build(fn, in_scale, in_zero_point, out_scale, out_zero_point, dtype)
    q = quantize(x, spec, scale=in_scale, zero_point=in_zero_point)
    output_grid = jnp.asarray(out_scale, jnp.float32), jnp.asarray(out_zero_point, jnp.int32)
    value = dequantize(QArray(table(q.codes), *output_grid, spec, x.dtype))
    fn = function(fn)
    smooth = fn(x) if callable(fn) else _interpolate(jnp.asarray(fn, jnp.float32), x, q)
    return straight_through(value, smooth.astype(x.dtype))


@jax.jit
def _interpolate(values: jax.Array, x: jax.Array, q: QArray) -> jax.Array:
    """The line through `values`, at the position of each code."""
    scale = lax.stop_gradient(q.scale)
    steps = fake_quant(x.astype(jnp.float32), q.spec, scale=scale, zero_point=q.zero_point) / scale
    position = (straight_through(q.codes.astype(jnp.float32), steps) - q.spec.qmin) / STRIDES[
        q.spec.format
    ]
    index = jnp.minimum(position.astype(jnp.int32), values.size - 2)
    return take(values, index) + take(jnp.diff(values), index) * (
        position - index.astype(jnp.float32)
    )
