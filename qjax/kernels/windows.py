"""Windows over NHWC images, as slices that XLA fuses into one loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.kernels.sharding import reshaped

Pair = tuple[int, int]
# Past this many taps, compiling a slice for each costs more than it saves.
MAX_UNROLLED_TAPS = 49


@dataclasses.dataclass(frozen=True)
class Window:
    """How a window moves over height and width."""

    size: Pair
    strides: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)

    def __post_init__(self) -> None:
        if min(*self.size, *self.strides, *self.dilation) < 1 or min(map(min, self.padding)) < 0:
            raise ValueError(f"{self} is not a valid window.")

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def extent(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def pad(self, x: jax.Array, value: jax.typing.ArrayLike) -> jax.Array:
        if self.padding == ((0, 0), (0, 0)):
            return x
        config = [(0, 0, 0), *((low, high, 0) for low, high in self.padding), (0, 0, 0)]
        return lax.pad(x, jnp.asarray(value).astype(x.dtype), config)

    def along(self, padded: jax.Array, axis: int) -> list[jax.Array]:
        """What each tap along height (0) or width (1) sees."""
        span = padded.shape[axis + 1] - self.extent(axis) + 1
        starts = range(0, self.extent(axis), self.dilation[axis])
        return [lax.slice_in_dim(padded, s, s + span, self.strides[axis], axis + 1) for s in starts]

    def views(self, padded: jax.Array) -> list[jax.Array]:
        """What each tap sees, in row-major order."""
        return [view for row in self.along(padded, 0) for view in self.along(row, 1)]

    def patches(self, padded: jax.Array) -> jax.Array:
        """[N, H, W, taps * C]: each window's contents, in the order of HWIO weights."""
        return jnp.concatenate(self.along(jnp.concatenate(self.along(padded, 1), -1), 0), -1)

    def rows(self, padded: jax.Array, groups: int) -> jax.Array:
        """[group, N * H * W, taps * C / groups]: what each output of a convolution reads."""
        patches = reshaped(self.patches(padded), (-1, self.taps, groups, padded.shape[3] // groups))
        return patches.transpose(2, 0, 1, 3).reshape(groups, len(patches), -1)

    def reduce(
        self, padded: jax.Array, combine: Callable[..., jax.Array], initial: Any
    ) -> jax.Array:
        initial = np.asarray(initial, padded.dtype)
        if padded.shape[1:3] == self.size:
            return lax.reduce(padded, initial, combine, (1, 2))[:, None, None]
        if self.size == (1, padded.shape[2]) and self.strides[0] == 1:
            return lax.reduce(padded, initial, combine, (2,))[:, :, None]
        if self.taps <= MAX_UNROLLED_TAPS:
            return functools.reduce(combine, self.views(padded))
        size, strides = (1, *self.size, 1), (1, *self.strides, 1)
        return lax.reduce_window(
            padded, initial, combine, size, strides, "VALID", None, (1, *self.dilation, 1)
        )


def grouped(weights: Any, groups: int) -> Any:
    """As [group, input, output], by which `Window.rows` are multiplied. In NumPy or JAX."""
    return weights.reshape(-1, groups, weights.shape[-1] // groups).swapaxes(0, 1)


def ungrouped(weights: Any, shape: tuple[int, ...]) -> Any:
    return weights.swapaxes(0, 1).reshape(shape)
