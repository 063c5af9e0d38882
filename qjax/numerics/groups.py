"""Views of an array in which the elements that share a scale lie along whole axes."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from qjax.numerics.spec import Spec


class Groups:
    """Splits each blocked axis into (blocks, block size), so that scales simply broadcast.

    Attributes:
      axes: the axes of `split(x)` to reduce over for one result per scale.
      scale_shape: the public shape of the scales.
    """

    def __init__(self, spec: Spec, shape: tuple[int, ...]) -> None:
        self.spec, self.shape = spec, shape
        self.scale_shape = spec.scale_shape(shape)
        grouped: list[int] = []
        padded: list[int] = []
        axes = []
        for size, block in zip(shape, spec.block_shape(shape), strict=True):
            if block is None or block == 1:
                lengths = [size]
            else:
                lengths = [-(-size // block), min(block, max(size, 1))]
            grouped += lengths
            padded.append(math.prod(lengths))
            if block != 1:
                axes.append(len(grouped) - 1)
        self.axes = tuple(axes)
        self._grouped, self._padded = tuple(grouped), tuple(padded)

    def split(self, x: jax.Array) -> jax.Array:
        """The grouped view. A short last block is filled with NaN, which ranges ignore."""
        x = self._keep_blocks_whole(x)
        if self._padded != self.shape:
            widths = [(0, full - size) for full, size in zip(self._padded, self.shape, strict=True)]
            fill = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else 0
            x = jnp.pad(x, widths, constant_values=fill)
        return x.reshape(self._grouped)

    def merge(self, grouped: jax.Array) -> jax.Array:
        """The inverse of `split`."""
        return grouped.reshape(self._padded)[tuple(slice(size) for size in self.shape)]

    def spread(self, scales: jax.Array) -> jax.Array:
        """Scales or zero points, shaped to broadcast against the grouped view."""
        if scales.ndim == 0:
            return scales
        return scales.reshape([1 if i in self.axes else n for i, n in enumerate(self._grouped)])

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
