"""The grid of an activation, and values that sit on one during training."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from qjax.integer import learning
from qjax.numerics import QArray, Spec, dequantize, quantize
from qjax.numerics.exact import straight_through

# What holds the codes of every width up to 8 bits.
ACTIVATIONS = Spec("int8", symmetric=False)
LOWEST, HIGHEST = -128, 127


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """Code `q` stands for `(q - zero_point) * scale`. It unpacks as `scale, zero_point`.

    Codes are the signed integers of `bits` bits. Up to 8 bits they are stored as int8. With 16, the
    zero point is 0 and the scale a power of two. With 32 they are indices, on the grid (1, 0).
    """

    scale: jax.Array
    zero_point: jax.Array
    bits: int = dataclasses.field(default=8, metadata={"static": True})

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.scale, self.zero_point))

    @property
    def spec(self) -> Spec:
        return activation_spec(self.bits)

    @property
    def dtype(self) -> str:
        return code_type(self.bits)

    @property
    def lowest(self) -> int:
        return int(self.spec.qmin)

    @property
    def highest(self) -> int:
        return int(self.spec.qmax)

    def quantize(self, x: jax.typing.ArrayLike, ties: str = "even") -> jax.Array:
        if self.bits == 32:
            return jnp.asarray(x).astype(jnp.int32)
        spec = dataclasses.replace(self.spec, rounding=ties)
        codes = quantize(x, spec, scale=self.scale, zero_point=self.zero_point).codes
        return codes.astype(self.dtype)

    def dequantize(self, codes: jax.typing.ArrayLike) -> jax.Array:
        return dequantize(self.attach(codes))

    def attach(self, codes: jax.typing.ArrayLike) -> QArray:
        return QArray(
            jnp.asarray(codes), self.scale, self.zero_point, activation_spec(max(self.bits, 8))
        )

    def centre(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.int32) - self.zero_point


def code_type(bits: int) -> str:
    return f"int{max(bits, 8)}"


def activation_spec(bits: int) -> Spec:
    return Spec(f"int{bits}", symmetric=False)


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
    rounded = grid.dequantize(codes)
    if stretch is None:
        surrogate = jnp.where((y >= low) & (y <= high), y, 0)
    else:
        surrogate = learning.activation_surrogate(y, rounded, low, high, grid.scale, stretch)
    return Signal(straight_through(rounded, surrogate), codes)


def or_nan(sound: jax.typing.ArrayLike, y: jax.Array) -> jax.Array:
    return (
        y * jnp.where(sound, 1, jnp.nan).astype(y.dtype)
        if jnp.issubdtype(y.dtype, jnp.floating)
        else y
    )
