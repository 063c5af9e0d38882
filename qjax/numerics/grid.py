"""The one rounding routine. Quantizing, fake-quantizing and range search all go through it."""

import jax
import jax.numpy as jnp
import numpy as np

from qjax.numerics.exact import round_away
from qjax.numerics.formats import Format, Minifloat, Rounder
from qjax.numerics.spec import Spec


def snap(
    y: jax.Array,
    spec: Spec,
    zero_point: jax.Array | None,
    noise: jax.Array | None = None,
    element: Format | None = None,
) -> jax.Array:
    """The grid value for `y = x / scale`, less the zero point, in float32.

    Values past the ends saturate. NaN stays NaN in the FP8 formats, and is 0 in those that have
    no code for it. With `noise`, uniform in [0, 1), rounding is stochastic. `element` may be
    another implementation of `spec.element`.
    """
    # The ends are grid values, so clipping first gives what clipping last would.
    low, high = ends(spec, zero_point)
    y = jnp.clip(y, low, high)
    # After the clip: straight after a division, this halves the CPU's speed on blocks in JAX 0.11.
    if not (isinstance(spec.element, Minifloat) and spec.element.bits == 8):
        may_lack_zero = spec.narrow and zero_point is not None
        y = jnp.where(jnp.isnan(y), jnp.maximum(low, 0) if may_lack_zero else 0, y)
    return (element or spec.element).round(y, _rounder(spec, noise))


def ends(spec: Spec, zero_point: jax.Array | None) -> tuple[jax.Array | float, jax.Array | float]:
    """The lowest and highest results of `snap`."""
    low, high = _toward_zero(spec.qmin), _toward_zero(spec.qmax)
    return (low, high) if zero_point is None else (low - zero_point, high - zero_point)


def _toward_zero(end: float) -> float:
    """float32 cannot hold the ends of int32, and rounding them outward would overflow."""
    nearest = np.float32(end)
    return float(nearest if abs(float(nearest)) <= abs(end) else np.nextafter(nearest, 0))


def _rounder(spec: Spec, noise: jax.Array | None) -> Rounder:
    if noise is None:
        return jnp.rint if spec.rounding == "even" else round_away
    # Not floor(y + noise): that sum rounds, and can move a value that is on the grid already.
    return lambda y: jnp.where(noise < y - jnp.floor(y), jnp.ceil(y), jnp.floor(y))
