"""Views of an array in which the elements that share a scale lie along whole axes."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from qjax.numerics.spec import Spec

Found = TypeVar("Found")


class Groups:
    """Splits each blocked axis into (blocks, block size), so that scales simply broadcast.

    An axis whose last block is short stays as it is, and the scales are repeated along it. Padding
    it would cost a copy of the array.

    Attributes:
      scale_shape: the public shape of the scales.
    """

    def __init__(self, spec: Spec, shape: tuple[int, ...]) -> None:
        self.spec, self.shape = spec, shape
        self.scale_shape = spec.scale_shape(shape)
        self._uneven: dict[int, int] = {}  # The block size of each axis with a short last block.
        self._grouped: list[int] = []
        self._shared: list[int] = []  # The axes of the view along which a scale is constant.
        for axis, (size, block) in enumerate(zip(shape, spec.block_shape(shape), strict=True)):
            if block and size % block and size > block:
                self._uneven[axis], block = block, 1
            if block is None or block == 1:
                self._grouped.append(size)
            else:
                self._grouped += [-(-size // block), min(block, max(size, 1))]
            if block != 1:
                self._shared.append(len(self._grouped) - 1)

    def split(self, x: jax.Array) -> jax.Array:
        """The grouped view, for elementwise work."""
        return self._keep_blocks_whole(x).reshape(self._grouped)

    def merge(self, grouped: jax.Array) -> jax.Array:
        """The inverse of `split`."""
        return grouped.reshape(self.shape)

    def spread(self, scales: jax.Array) -> jax.Array:
        """Scales or zero points, shaped to broadcast against the grouped view."""
        if scales.ndim == 0:
            return scales
        for axis, block in self._uneven.items():
            scales = repeated(scales, axis, block, self.shape[axis])
        return scales.reshape([1 if i in self._shared else n for i, n in enumerate(self._grouped)])

    def reduce(
        self, find: Callable[[jax.Array, tuple[int, ...]], Found], x: jax.Array, pad: bool = False
    ) -> Found:
        """`find(view, axes)`, which reduces those axes, with each result in `scale_shape`.

        Short blocks get a call of their own, or with `pad` are filled up with NaN.
        """
        if not self._uneven:
            found = find(self.split(x), tuple(self._shared))
            return jax.tree.map(lambda y: y.reshape(self.scale_shape), found)
        x, (axis, block) = self._keep_blocks_whole(x), min(self._uneven.items())
        size = self.shape[axis]
        if pad:
            widths = [(0, -size % block * (i == axis)) for i in range(x.ndim)]
            parts = [jnp.pad(x, widths, constant_values=jnp.nan)]
        else:
            ends = (0, size - size % block), (size - size % block, size)
            parts = [lax.slice_in_dim(x, *pair, axis=axis) for pair in ends]
        results = [Groups(self.spec, part.shape).reduce(find, part, pad) for part in parts]
        return jax.tree.map(lambda *ys: jnp.concatenate(ys, axis), *results)

    def conform(self, what: str, values: ArrayLike) -> jax.Array:
        """A caller's scales or zero points, in `scale_shape`. A scalar stays a scalar."""
        values = jnp.asarray(values)
        if values.shape == self.scale_shape or values.ndim == 0:
            return values
        wanted = [size for size in self.scale_shape if size != 1]
        # Axes of length 1 may be left out, but not moved: (n, 1) is no stand-in for (1, n).
        if list(values.shape) == wanted or (values.size == 1 and not wanted):
            return values.reshape(self.scale_shape)
        raise ValueError(
            f"{what} has shape {values.shape}, but {self.spec} on an array of shape {self.shape} "
            f"needs {self.scale_shape} or a scalar."
        )

    def _keep_blocks_whole(self, x: jax.Array) -> jax.Array:
        """Under explicit sharding, replicate each axis on which a block would span two devices."""
        sharding = jax.typeof(x).sharding
        if self.spec.block_size is None or not any(sharding.spec):
            return x
        pieces = zip(sharding.shard_shape(x.shape), self.spec.block_shape(x.shape), strict=True)
        whole = [length % (block or 1) == 0 for length, block in pieces]
        names = (name if keep else None for name, keep in zip(sharding.spec, whole, strict=False))
        return jax.sharding.reshard(x, sharding.update(spec=jax.P(*names)))


def repeated(x: jax.Array, axis: int, times: int, length: int) -> jax.Array:
    """Each entry along `axis` so many times, cut to `length`."""
    axis %= x.ndim
    shape = (*x.shape[: axis + 1], times, *x.shape[axis + 1 :])
    copies = lax.collapse(jnp.broadcast_to(jnp.expand_dims(x, axis + 1), shape), axis, axis + 2)
    return lax.slice_in_dim(copies, 0, length, axis=axis)
