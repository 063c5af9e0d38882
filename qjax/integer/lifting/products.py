"""Rules for convolutions and matmuls."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from qjax.integer import ops
from qjax.integer.lifting import layout, operands
from qjax.integer.lifting.builder import Builder, Resolve, unsupported
from qjax.integer.lifting.epilogue import Epilogue, absorb
from qjax.kernels.int16 import MAX_TERMS
from qjax.kernels.windows import Window
from qjax.tracing.program import Equation, Value
from qjax.tracing.views import View


def conv(builder: Builder, equation: Equation) -> None:
    (x, kernel), (y,), params = equation.inputs, equation.outputs, equation.params
    if kernel.is_activation or not x.is_activation:
        raise unsupported(equation, "its kernel depends on the input")
    if len(x.shape) not in (3, 4) or params["batch_group_count"] != 1:
        raise unsupported(equation, "only 1-D and 2-D convolutions without batch groups do")
    inputs, weights, outputs = (
        layout.nhwc([spec[0]], spec[2:], [spec[1]]) for spec in params["dimension_numbers"]
    )
    padding, spacing = (
        layout.pair(params["padding"], (0, 0)),
        layout.pair(params["lhs_dilation"], 1),
    )
    weights = [*weights[1:], weights[0]]
    size = layout.merged_shape(kernel.shape, weights)[:2]

    (tensor,) = builder.begin(x)
    tensor = builder.emit_all(layout.merge_axes(x.shape, inputs), tensor)
    if max(spacing) > 1 or min(map(min, padding)) < 0:
        config = [(low, high, gap - 1) for (low, high), gap in zip(padding, spacing, strict=True)]
        shape = layout.merged_shape(x.shape, inputs)
        tensor = builder.emit_all(layout.pad(shape, [(0, 0, 0), *config, (0, 0, 0)]), tensor)
        padding = ((0, 0), (0, 0))
    strides, dilation = (
        layout.pair(params[name], 1) for name in ("window_strides", "rhs_dilation")
    )
    op = ops.Conv(Window((size[0], size[1]), strides, padding, dilation))
    _end_weighted(builder, op, tensor, kernel, weights, y, outputs, params["feature_group_count"])


def dot(builder: Builder, equation: Equation) -> None:
    (y,), (summed, batched) = equation.outputs, equation.params["dimension_numbers"]
    if len(equation.activations) == 2 or batched[0]:
        return _matmul(builder, equation)
    side = 0 if equation.inputs[0].is_activation else 1
    x, kernel = equation.inputs[side], equation.inputs[1 - side]
    rows = [axis for axis in range(len(x.shape)) if axis not in summed[side]]
    columns = [axis for axis in range(len(kernel.shape)) if axis not in summed[1 - side]]
    first_row, first_column = (0, len(rows)) if side == 0 else (len(columns), 0)
    outputs: list[layout.Axes] = [[first_row + i] for i in range(len(rows))]
    outputs.append(range(first_column, first_column + len(columns)))

    (tensor,) = builder.begin(x)
    inputs = [*([axis] for axis in rows), summed[side]]
    tensor = builder.emit_all(layout.merge_axes(x.shape, inputs), tensor)
    _end_weighted(builder, ops.Dense(), tensor, kernel, [summed[1 - side], columns], y, outputs)


def _matmul(builder: Builder, equation: Equation) -> None:
    """Of two activations. A constant with a batch axis, such as a learned query, counts as one."""
    (y,), (summed, batched) = equation.outputs, equation.params["dimension_numbers"]
    (first, *_), tensors, shapes = builder.begin(*equation.activations), [], []
    for side, x in enumerate(equation.inputs):
        whole = functools.partial(jnp.broadcast_to, shape=x.shape)
        tensor = builder.tensors.get(x)
        tensor = tensor or operands.constant(builder, View.of(x), len(x.shape), first, whole)
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed[side], *batched[side])]
        matrix = [summed[side], free] if side else [free, summed[side]]
        groups = [batched[side][:1], batched[side][1:], *matrix]
        tensors.append(builder.emit_all(layout.merge_axes(x.shape, groups), tensor))
        shapes.append(layout.merged_shape(x.shape, groups))
    if shapes[0][3] > MAX_TERMS:
        raise unsupported(equation, f"it sums more than {MAX_TERMS:,} products of activations")
    back = layout.reshape((*shapes[0][:3], shapes[1][3]), y.shape)
    builder.end(y, builder.emit_all(back, builder.emit(ops.MatMul(), *tensors)))


def _end_weighted(
    builder: Builder,
    op: ops.Weighted,
    tensor: str,
    kernel: Value,
    kernel_groups: Sequence[layout.Axes],
    product: Value,
    output_groups: Sequence[layout.Axes],
    groups: int = 1,
) -> None:
    def weights(resolve: Resolve) -> jax.Array:
        array = jnp.asarray(resolve(kernel), jnp.float32)
        for step in layout.merge_axes(kernel.shape, kernel_groups):
            array = step.real({}, array)
        return array

    epilogue = absorb(builder, product, output_groups[-1])
    name = builder.name_from_parameters([kernel]) or builder.name_after(ops.NAMES[type(op)], tensor)
    width = builder.recipe.weight_width(name, ops.NAMES[type(op)])
    op = dataclasses.replace(op, top_code=2 ** (width.bits - 1) - 1, narrow=width.narrow)
    if width.learned:
        builder.learned_weights[name] = epilogue.channels
    if width.gptq:
        builder.with_gptq[name] = groups, math.prod(kernel.shape) // epilogue.channels
    tensor = emit_weighted(builder, op, tensor, weights, epilogue, name)
    tensor = builder.emit_all(layout.split_axes(product.shape, output_groups), tensor)
    builder.end(epilogue.end, tensor, product)


def emit_weighted(
    builder: Builder,
    op: ops.Weighted,
    tensor: str,
    weights: Callable[[Resolve], jax.Array],
    epilogue: Epilogue,
    name: str | None,
) -> str:
    def params(resolve: Resolve) -> ops.Params:
        return {"weights": weights(resolve)} | epilogue.params(resolve)

    op = dataclasses.replace(op, bounds=epilogue.bounds)
    return builder.emit(op, tensor, params=params, name=name)
