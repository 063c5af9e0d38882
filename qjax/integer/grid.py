"""The int8 grid of an activation, and values that sit on one during training."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from qjax.numerics import QArray, Spec, dequantize, quantize
from qjax.numerics.exact import straight_through

ACTIVATIONS = Spec("int8", symmetric=False)
LOWEST, HIGHEST = -128, 127


class Grid(NamedTuple):
    """Code `q` stands for `(q - zero_point) * scale`."""

    scale: jax.Array
    zero_point: jax.Array

    def quantize(self, x: jax.typing.ArrayLike, ties: str = "even") -> jax.Array:
        spec = dataclasses.replace(ACTIVATIONS, rounding=ties)
        return quantize(x, spec, scale=self.scale, zero_point=self.zero_point).codes

    def dequantize(self, codes: jax.typing.ArrayLike) -> jax.Array:
        return dequantize(self.attach(codes))

    def attach(self, codes: jax.typing.ArrayLike) -> QArray:
        return QArray(jnp.asarray(codes), self.scale, self.zero_point, ACTIVATIONS)

    def centre(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.int32) - self.zero_point


class Signal(NamedTuple):
    """An activation in training. Dropout moves one off its grid, and then it has no codes."""

    real: jax.Array
    codes: jax.Array | None = None


def on_grid(y: jax.Array, codes: jax.Array, grid: Grid) -> Signal:
    """The value of `codes`, with the gradient of `y` wherever `y` did not saturate."""
    low, high = (
        (edge - grid.zero_point.astype(y.dtype)) * grid.scale
        for edge in (LOWEST - 0.5, HIGHEST + 0.5)
    )
    inside = jnp.where((y >= low) & (y <= high), y, 0)
    return Signal(straight_through(grid.dequantize(codes), inside), codes)
