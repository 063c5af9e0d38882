"""Rules for pools and reductions."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from qjax.integer import ops
from qjax.integer.lifting import layout
from qjax.integer.lifting.builder import Builder, Resolve, unsupported
from qjax.integer.lifting.epilogue import Epilogue, absorb
from qjax.integer.lifting.products import emit_weighted
from qjax.kernels.windows import Window
from qjax.tracing.program import Equation

# A longer sum is taken in stages: its one weight code would be too small to give the right gain.
_MAX_TERMS, _STAGE_TERMS = 256, 63
_MAX_WINDOW_SIDE = 1024


def pool(builder: Builder, equation: Equation) -> None:
    (x,), params = equation.inputs, equation.params
    size, strides, padding = (params[k] for k in ("window_dimensions", "window_strides", "padding"))
    moving = [a for a in range(len(size)) if size[a] > 1 or strides[a] > 1 or any(padding[a])]
    if max(*params["base_dilation"], *params["window_dilation"]) > 1 or min(map(min, padding)) < 0:
        raise unsupported(equation, "it has dilation or negative padding")
    if all(size[axis] == x.shape[axis] and not any(padding[axis]) for axis in moving):
        return _reduce(builder, equation, moving, moving)
    if len(moving) > 2:
        raise unsupported(equation, "only 1-D and 2-D pools do")
    moving = [1, 2] if len(size) == 4 and set(moving) <= {1, 2} else moving
    window = Window(
        layout.pair([size[axis] for axis in moving], 1),
        layout.pair([strides[axis] for axis in moving], 1),
        layout.pair([padding[axis] for axis in moving], (0, 0)),
    )
    windows = [window]
    if equation.name == "reduce_window_sum" and max(window.size) > _MAX_WINDOW_SIDE:
        raise unsupported(equation, f"a side of its window is longer than {_MAX_WINDOW_SIDE}")
    if equation.name == "reduce_window_sum" and window.taps > _MAX_TERMS and min(window.size) > 1:
        windows = [
            Window((window.size[0], 1), (window.strides[0], 1), (window.padding[0], (0, 0))),
            Window((1, window.size[1]), (1, window.strides[1]), ((0, 0), window.padding[1])),
        ]
    batch, channels = _other_axes(len(size), moving)
    groups = layout.nhwc(batch, moving, channels)
    _end_pool(builder, equation, windows, groups, groups)


def reduce(builder: Builder, equation: Equation) -> None:
    _reduce(builder, equation, sorted(equation.params["axes"]), [])


def _reduce(builder: Builder, equation: Equation, axes: Sequence[int], kept: Sequence[int]) -> None:
    """Over the whole of `axes`. The result still has those in `kept`, with length 1."""
    shape = equation.inputs[0].shape
    batch, channels = _other_axes(len(shape), axes)
    terms, windows = math.prod(shape[axis] for axis in axes), []
    while terms > _MAX_TERMS and equation.name.endswith("sum"):
        size = min(-(-terms // _MAX_TERMS) | 1, _STAGE_TERMS)  # An odd count makes no ties.
        windows.append(Window((1, size), (1, size), ((0, 0), (0, -terms % size))))
        terms = -(-terms // size)
    windows.append(Window((1, terms)))
    left = sorted([*batch, *kept, *channels])
    outputs = [[left.index(axis) for axis in group] for group in (batch, [], kept, channels)]
    _end_pool(builder, equation, windows, [batch, [], axes, channels], outputs)


def _end_pool(
    builder: Builder,
    equation: Equation,
    windows: Sequence[Window],
    input_groups: Sequence[layout.Axes],
    output_groups: Sequence[layout.Axes],
) -> None:
    (x,), (y,) = equation.inputs, equation.outputs
    (tensor,) = builder.begin(x)
    tensor = builder.emit_all(layout.merge_axes(x.shape, input_groups), tensor)
    if equation.name.endswith("max"):
        end, tensor = y, builder.emit(ops.MaxPool(windows[0]), tensor)
    elif equation.name.endswith("min"):
        tensor = builder.emit(ops.MaxPool(windows[0]), builder.emit_map(jnp.negative, tensor))
        end, tensor = y, builder.emit_map(jnp.negative, tensor)
    else:
        epilogue = absorb(builder, y, output_groups[-1])
        nothing = Epilogue(epilogue.channel_axes, [], (None, None), y)
        for window in windows[:-1]:
            tensor = emit_sum(builder, window, tensor, nothing, 1 / window.taps, partial=True)
        left_out = math.prod(window.taps for window in windows[:-1])
        end, tensor = epilogue.end, emit_sum(builder, windows[-1], tensor, epilogue, left_out)
    builder.end(end, builder.emit_all(layout.split_axes(y.shape, output_groups), tensor))


def emit_sum(
    builder: Builder,
    window: Window,
    tensor: str,
    epilogue: Epilogue,
    weight: float,
    partial: bool = False,
    name: str | None = None,
) -> str:
    def weights(resolve: Resolve) -> jax.Array:
        return jnp.full(epilogue.channels, weight, jnp.float32)

    name = name or builder.name_from_parameters(epilogue.constants)
    return emit_weighted(builder, ops.ScaledSum(window, partial), tensor, weights, epilogue, name)


def _other_axes(rank: int, spatial: Sequence[int]) -> tuple[list[int], list[int]]:
    """The rest of the axes, as (batch, channels): the last of them is the channels."""
    rest = [axis for axis in range(rank) if axis not in spatial]
    return (rest[:-1], rest[-1:]) if len(rest) > 1 else (rest, [])
