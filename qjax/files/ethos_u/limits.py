"""Whether an op is within Vela 5.2's limits. The tests compile a file on both sides of each."""

import dataclasses
import math

import numpy as np

from qjax.files.factors import weight_sums
from qjax.integer import ops
from qjax.integer.graph import Shape
from qjax.kernels.windows import Window

MAX_STRIDE = 3
MAX_AXIS = 2**16
MAX_WEIGHT_SUM = 127 * 2**16


@dataclasses.dataclass(frozen=True)
class Placed:
    """An op in its graph."""

    op: ops.Op
    site: ops.Site
    inputs: tuple[Shape, ...]
    output: Shape

    @property
    def window(self) -> Window:
        return self.op.window  # type: ignore[attr-defined]


def is_built_in(site: ops.Site) -> bool:
    from qjax.files.tflite.tables import built_in  # Only .tflite files need LiteRT.

    return built_in(site.constants["entries"], site.inputs[0], site.output) is not None


def has_plain_strides(p: Placed) -> bool:
    """Vela splits a long stride up only in these cases. In some others it fails outright."""
    window = p.window
    if max(window.strides) <= MAX_STRIDE:
        return True
    if isinstance(p.op, ops.Conv):
        channels, depth = p.inputs[0][3], p.site.constants["weights"].shape[2]
        if depth != channels or (channels, p.output[3]) == (1, 1):  # The latter is depthwise too.
            return False
    return not np.any(window.padding) and window.dilation == (1, 1)


def has_plain_strides_in_tosa(p: Placed) -> bool:
    used = [
        stride for stride, size in zip(p.window.strides, p.output[1:3], strict=True) if size > 1
    ]
    if max(used, default=1) <= MAX_STRIDE:
        return True
    if isinstance(p.op, ops.Conv) and p.site.constants["weights"].shape[2] == 1 < p.inputs[0][3]:
        return False
    window = p.window
    reach = [(p.output[a + 1] - 1) * window.strides[a] + window.extent(a) for a in (0, 1)]
    return all(
        window.padding[a][0] == 0
        and reach[a] <= p.inputs[0][a + 1]
        and window.extent(a) == window.size[a]
        for a in (0, 1)
    )


def weights_fit(p: Placed) -> bool:
    assert isinstance(p.op, ops.Weighted)
    return bool(weight_sums(p.op, p.site.constants).max() <= MAX_WEIGHT_SUM)


def padded_average_fits(p: Placed) -> bool:
    return not np.any(p.window.padding) or max(p.window.size) <= 8


def reduced(p: Placed) -> list[int]:
    assert isinstance(p.op, ops.Mean)
    return [p.inputs[0][axis] for axis in p.op.axes]


def mean_fits(p: Placed) -> bool:
    shape = (1, 1, 1, *p.inputs[0])
    over_channels = p.output[-1] != shape[-1]
    return (
        len(p.inputs[0]) <= 4
        and math.prod(shape[:-3]) == 1
        and max(reduced(p), default=1) <= 4096
        and (not over_channels or 1 in shape[-3:])
    )


def steps_fit(p: Placed) -> bool:
    assert isinstance(p.op, ops.Slice)
    steps = [step for _, _, step in p.op.slices]
    return min(steps, default=1) > 0 and all(step == 1 for step in (*steps[:-3], *steps[-1:]))


def transpose_fits(p: Placed) -> bool:
    assert isinstance(p.op, ops.Transpose)
    (shape,), order = p.inputs, list(p.op.permutation)
    if order == sorted(order):
        return True
    if order[:-3] == list(range(len(order) - 3)) and math.prod(shape[:-3]) == 1:
        return max(shape) <= MAX_AXIS
    return math.prod(sorted(shape)[2:]) <= MAX_AXIS
