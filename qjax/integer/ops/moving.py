"""Ops that select and rearrange codes, and so keep their grid."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.integer.ops.base import Constants, Op, Params, Site
from qjax.kernels.gradients import at_largest_code
from qjax.kernels.sharding import reshaped
from qjax.kernels.windows import MAX_UNROLLED_TAPS, Window


@dataclasses.dataclass(frozen=True)
class Moving(Op):
    keeps_grid = True

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        return self.real({}, *codes)


@dataclasses.dataclass(frozen=True)
class Reshape(Moving):
    shape: tuple[int, ...]  # In a converted graph, -1 marks a size that follows the batch.

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return reshaped(xs[0], self.shape)


@dataclasses.dataclass(frozen=True)
class Transpose(Moving):
    permutation: tuple[int, ...]

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0].transpose(self.permutation)


@dataclasses.dataclass(frozen=True)
class Slice(Moving):
    slices: tuple[tuple[int | None, int | None, int], ...]  # (start, stop, step), as in Python.

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return xs[0][tuple(slice(*bounds) for bounds in self.slices)]


@dataclasses.dataclass(frozen=True)
class Concat(Moving):
    axis: int

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return lax.concatenate(xs, self.axis)


@dataclasses.dataclass(frozen=True)
class Pad(Moving):
    widths: tuple[tuple[int, int], ...]
    value: float = 0.0
    saturates: bool = False  # Whether the value need only lose to all others, as for a max pool.

    @property
    def has_range(self) -> bool:
        return self.value != 0 and not self.saturates

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return jnp.pad(xs[0], self.widths, constant_values=self.value)

    def derive(self, params: Params, site: Site) -> Constants:
        return {"value": site.output.quantize(self.value)}

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        return jnp.pad(codes[0], self.widths, constant_values=site.constants["value"])


@dataclasses.dataclass(frozen=True)
class MaxPool(Moving):
    """Over NHWC. Padding never wins."""

    window: Window

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        size, strides = (1, *self.window.size, 1), (1, *self.window.strides, 1)
        padding = ((0, 0), *self.window.padding, (0, 0))
        return lax.reduce_window(xs[0], -np.inf, lax.max, size, strides, padding)

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        lowest = np.iinfo(codes[0].dtype).min
        return self.window.reduce(self.window.pad(codes[0], lowest), lax.max, lowest)

    def simulate(
        self, params: Params, site: Site, reals: Sequence[jax.Array], codes: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        if self.window.taps > MAX_UNROLLED_TAPS:
            return super().simulate(params, site, reals, codes)
        return at_largest_code(reals[0], codes[0], self.window), self.integer(site, *codes)
