"""A constant as another tool's file stores it."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class StoredConstant:
    """Attributes:
    values: codes, with those under 8 bits unpacked; or plain numbers, if there is no `scale`.
    scale, zero_point: of the rank of `values`. They broadcast to it, or to its blocks.
    block_shape: how many values along each axis share a scale, if it is by block.
    """

    values: np.ndarray
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None
    block_shape: tuple[int, ...] | None = None

    def dequantize(self) -> np.ndarray:
        """The real values: float32, but integers with no scale stay as they are."""
        if self.scale is None or self.zero_point is None:
            return (
                self.values if self.values.dtype.kind in "biuc" else self.values.astype(np.float32)
            )
        scale, zero_point = self.scale, self.zero_point
        for axis, length in enumerate(self.block_shape or ()):
            blocks = np.arange(self.values.shape[axis]) // length
            scale, zero_point = (a.take(blocks, axis, mode="clip") for a in (scale, zero_point))
        return ((self.values.astype(np.float64) - zero_point) * scale).astype(np.float32)
