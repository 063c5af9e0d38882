"""Real values that stand for codes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from qjax.integer import learning
from qjax.integer.grid import Grid
from qjax.kernels.fusion import materialized
from qjax.numerics.exact import straight_through


class Signal(NamedTuple):
    """An activation in training. Dropout moves one off its grid, and then it has no codes."""

    real: jax.Array
    codes: jax.Array | None = None


def on_grid(y: jax.Array, codes: jax.Array, grid: Grid, stretch: jax.Array | None = None) -> Signal:
    """The value of `codes`, with the gradient of `y` wherever `y` did not saturate.

    `stretch` is the learned correction to the grid's range, which then has a gradient too.
    """
    low, high = (
        (edge - grid.zero_point.astype(y.dtype)) * grid.scale
        for edge in (grid.lowest - 0.5, grid.highest + 0.5)
    )
    codes = materialized(codes)
    rounded = grid.dequantize(codes)
    if stretch is None:
        surrogate = jnp.where((y >= low) & (y <= high), y, 0)
    else:
        surrogate = learning.activation_surrogate(y, rounded, low, high, grid.scale, stretch)
    return Signal(straight_through(rounded, surrogate), codes)


def or_nan(sound: jax.typing.ArrayLike, y: jax.Array) -> jax.Array:
    """Codes cannot hold NaN, so a result that is not `sound` gets it afterwards."""
    if not jnp.issubdtype(y.dtype, jnp.floating):
        return y
    return y * jnp.where(sound, 1, jnp.nan).astype(y.dtype)
