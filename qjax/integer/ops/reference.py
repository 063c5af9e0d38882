"""Ops that only imported files hold. Each is what LiteRT's reference kernel computes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import fixed_point
from qjax.integer.grid import HIGHEST, LOWEST
from qjax.integer.ops.base import Accumulating, Op, Site
from qjax.kernels.windows import Window


@dataclasses.dataclass(frozen=True)
class Mean(Accumulating):
    """The sum over `axes`, which keep length 1. Its `multiplier` and `shift` also divide."""

    axes: tuple[int, ...]

    def accumulate(self, site: Site, *codes: jax.Array) -> jax.Array:
        return site.inputs[0].centre(codes[0]).sum(self.axes, keepdims=True)


@dataclasses.dataclass(frozen=True)
class AveragePool(Op):
    """Over NHWC: the mean of the codes as stored, ties away from zero, then the constant `clamp`.

    Padding is not counted.
    """

    keeps_grid = True
    window: Window

    def counts(self, height: int, width: int) -> np.ndarray:
        """[1, H, W, 1]: how many elements of an input of this size each window holds."""
        lengths = []
        for axis, size in enumerate((height, width)):
            (before, after), extent = self.window.padding[axis], self.window.size[axis]
            starts = np.arange(-before, size + after - extent + 1, self.window.strides[axis])
            lengths.append(np.minimum(starts + extent, size) - np.maximum(starts, 0))
        return np.outer(*lengths).astype(np.int32)[None, :, :, None]

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        sums = self.window.reduce(self.window.pad(codes[0].astype(jnp.int32), 0), lax.add, 0)
        counts = self.counts(*codes[0].shape[1:3])
        means = jnp.sign(sums) * ((jnp.abs(sums) + counts // 2) // counts)
        return jnp.clip(means.astype(jnp.int8), *site.constants["clamp"])


@dataclasses.dataclass(frozen=True)
class Softmax(Op):
    """Over the last axis, in 32-bit fixed point, onto the grid (1/256, -128).

    The constant `exponentials` holds `2^31 * exp(-beta * scale * d)` for each distance d from the
    largest code of a row.
    """

    beta: float = 1.0

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        x = codes[0].astype(jnp.int32)
        exponentials = site.constants["exponentials"][x.max(-1, keepdims=True) - x]
        terms = shift_away(exponentials, 12)
        # A long row's sum can pass int32. From 2^28 up, every result is the lowest code anyway.
        is_huge = terms.sum(-1, jnp.float32, keepdims=True) > 2**30
        total = jnp.where(is_huge, 2**30, terms.sum(-1, keepdims=True))
        bits = 32 - lax.clz(total)
        half = total << (31 - bits)
        # Newton's method for the reciprocal, from the best straight line.
        inverse = round(48 / 17 * 2**29) + high_product(half, round(-32 / 17 * 2**29))
        for _ in range(3):
            inverse += 4 * high_product(inverse, 2**29 - high_product(half, inverse))
        inverse = jnp.where(inverse >= 2**30, 2**31 - 1, 2 * inverse)
        steps = shift_away(high_product(inverse, exponentials), bits + 3)
        return jnp.clip(steps + LOWEST, LOWEST, HIGHEST).astype(jnp.int8)


def high_product(positive: jax.typing.ArrayLike, other: jax.typing.ArrayLike) -> jax.Array:
    """`(positive * other + 2^30) >> 31`."""
    return fixed_point.requantize(other, positive, 31, "single")


def shift_away(positive: jax.Array, bits: jax.typing.ArrayLike) -> jax.Array:
    """`positive / 2^bits` with ties up, for `bits` from 1."""
    halves = lax.shift_right_logical(*jnp.broadcast_arrays(positive, jnp.int32(bits) - 1))
    return (halves >> 1) + (halves & 1)
