"""What several formats need to know of a window."""

import numpy as np

from qjax.integer import ops
from qjax.integer.graph import Shape
from qjax.kernels.windows import Window


def as_convolution(op: ops.Conv | ops.ScaledSum, weights: np.ndarray) -> np.ndarray:
    """The weights as HWIO."""
    if isinstance(op, ops.ScaledSum):
        return np.broadcast_to(weights, (*op.window.size, 1, len(weights)))
    return weights


def reduced_axes(window: Window, shape: Shape) -> tuple[int, ...] | None:
    """The axes of NHWC, if each window is a run of pixels that covers them and no other."""
    if np.any(window.padding) or window.dilation != (1, 1):
        return None
    if window.size == (1, 1) == window.strides:
        return ()
    if window.size == (1, shape[2]) and window.strides[0] == 1:
        return (2,)
    return (1, 2) if window.size == shape[1:3] else None


def pads_a_whole_window(window: Window) -> bool:
    return any(max(pair) >= size for pair, size in zip(window.padding, window.size, strict=True))
