"""Numbers that several formats work out from an op."""

import numpy as np

from qjax.integer import ops


def float64_factors(site: ops.Site) -> np.ndarray:
    """For each channel of an op whose rounding is "float64"."""
    scales = site.constants["weight_scale"].astype(np.float64)
    return np.float64(site.inputs[0].scale) * scales / np.float64(site.output.scale)


def wide_shifts(constants: ops.Constants) -> np.ndarray:
    """The divisors of an `ops.Weighted16`, as shifts."""
    return np.frexp(constants["divisor"])[1] - 1


def weight_sums(op: ops.Weighted, constants: ops.Constants) -> np.ndarray:
    """For each channel, the sum of the sizes of the weights that make one output."""
    sizes = np.abs(constants["weights"]).view(np.uint8)  # Unsigned, the size of -128 is right too.
    taps = op.window.taps if isinstance(op, ops.ScaledSum) else 1
    return taps * sizes.reshape(-1, sizes.shape[-1]).sum(0, dtype=np.int64)
