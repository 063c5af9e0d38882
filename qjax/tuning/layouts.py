"""Every kind of product, seen as a batch of plain matmuls."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax.kernels.sharding import gathered
from qjax.tracing.program import Equation


@dataclasses.dataclass(frozen=True)
class Layout:
    """The weight, transposed by `order` and reshaped to `shape`, is (batch, out, in).

    Its blocks run along the last axis in `order`. This base class serves an embedding lookup.
    """

    order: tuple[int, ...]
    shape: tuple[int, int, int]

    def inputs(self, operands: Sequence[Any]) -> jax.Array:
        """From the operands but the weight: (batch, rows, in), in float32."""
        return self._inputs(*map(gathered, operands)).astype(jnp.float32)

    def outputs(self, y: jax.Array, operands: Sequence[Any]) -> jax.Array:
        """From an array like the result: (batch, rows, out), in float32."""
        return self._outputs(*map(gathered, (y, *operands))).astype(jnp.float32)

    def _inputs(self, *operands: Any) -> jax.Array:
        raise NotImplementedError

    def _outputs(self, y: jax.Array, *operands: Any) -> jax.Array:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Lookup(Layout):
    """Its rows stand for the outputs, and its results run along the axis called `in`."""

    axis: int

    def _outputs(self, y: jax.Array, *operands: Any) -> jax.Array:
        return jnp.moveaxis(y, self.axis, -1).reshape(1, -1, self.shape[2])


@dataclasses.dataclass(frozen=True)
class _Dense(Layout):
    input_order: tuple[int, ...]
    weight_is_first: bool

    def _inputs(self, *operands: Any) -> jax.Array:
        return operands[0].transpose(self.input_order).reshape(self.shape[0], -1, self.shape[2])

    def _outputs(self, y: jax.Array, *operands: Any) -> jax.Array:
        batch, out, _ = self.shape
        return y.reshape(batch, out, -1).mT if self.weight_is_first else y.reshape(batch, -1, out)


@dataclasses.dataclass(frozen=True)
class _Experts(Layout):
    """Each expert sees all rows, with zeros in those of the others."""

    def _inputs(self, *operands: Any) -> jax.Array:
        return self._outputs(operands[0], *operands)

    def _outputs(self, y: jax.Array, *operands: Any) -> jax.Array:
        sizes, rows = operands[1][:, None], jnp.arange(len(y))[None]
        ends = jnp.cumsum(sizes, 0)
        return jnp.where(((ends - sizes <= rows) & (rows < ends))[..., None], y[None], 0)


@dataclasses.dataclass(frozen=True)
class _Conv(Layout):
    window: tuple[int, ...]
    options: tuple[tuple[str, Any], ...]

    def _inputs(self, *operands: Any) -> jax.Array:
        patches = lax.conv_general_dilated_patches(operands[0], self.window, **dict(self.options))
        rows = self._outputs(patches)
        return rows.reshape(*rows.shape[:2], -1, math.prod(self.window)).mT.reshape(rows.shape)

    def _outputs(self, y: jax.Array, *operands: Any) -> jax.Array:
        y = jnp.moveaxis(y, dict(self.options)["dimension_numbers"].out_spec[1], -1)
        return y.reshape(-1, self.shape[0], y.shape[-1] // self.shape[0]).swapaxes(0, 1)


def layout_of(equation: Equation, position: int) -> Layout | None:
    """For the product whose operand at `position` is the weight. None if it has no such form."""
    params, shape = equation.params, equation.inputs[position].shape
    if equation.name == "gather":
        return Lookup((0, 1), (1, shape[0], shape[1]), params["dimension_numbers"].offset_dims[-1])
    if equation.name == "dot_general":
        summed, batch = params["dimension_numbers"]
        pairs = sorted(zip(summed[position], summed[1 - position], strict=True))
        own, others = zip(*pairs, strict=True)
        parts = _parts(len(shape), batch[position], own)
        input_parts = _parts(len(equation.inputs[1 - position].shape), batch[1 - position], others)
        sizes: Any = tuple(math.prod(shape[axis] for axis in part) for part in parts)
        return _Dense(sum(parts, ()), sizes, sum(input_parts, ()), position == 0)
    if position == 0:
        return None
    if equation.name == "conv_general_dilated":
        if params["batch_group_count"] != 1:
            return None
        out, channels, *spatial = params["dimension_numbers"].rhs_spec
        groups, window = params["feature_group_count"], tuple(shape[axis] for axis in spatial)
        names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")
        sizes = (groups, shape[out] // groups, math.prod(window) * shape[channels])
        return _Conv((out, *spatial, channels), sizes, window, tuple((n, params[n]) for n in names))
    numbers = params["ragged_dot_dimension_numbers"]
    (rows, own), batch = numbers.dot_dimension_numbers
    is_plain = len(equation.inputs[0].shape) == 2 and len(shape) == 3 and not batch[0]
    if not (is_plain and tuple(rows) == (1,) and numbers.rhs_group_dimensions):
        return None
    order = sum(_parts(3, numbers.rhs_group_dimensions, own), ())
    sizes = tuple(shape[axis] for axis in order)
    return _Experts(order, sizes)


def _parts(rank: int, batch: Sequence[int], summed: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    free = tuple(axis for axis in range(rank) if axis not in (*batch, *summed))
    return tuple(batch), free, tuple(summed)
