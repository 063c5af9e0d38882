"""`Matrix`: a quantized operand, in the terms of the matmul that it takes part in."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax.kernels.weights import words
from qjax.numerics import Spec, unpack_codes
from qjax.numerics.formats import FORMATS, Format
from qjax.numerics.groups import repeated
from qjax.numerics.packing import unpack_scale


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """K inputs by N outputs. Leading axes, the same in every array, make it a stack of such.

    Attributes:
      data: [K, N], or [N, K] if `by_output`. Each element holds `per_word` neighbours along K.
      scale: [groups, N or 1], as from `pack_scale`.
      zero_point: int32 shaped like `scale`, or uint8 as from `pack_codes` of that.
      tensor_scale: [1, 1], for nvfp4.
      format: the name of the codes' format.
      inputs: K.
      group: how many inputs share a scale. The last group may be short.
    """

    data: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    tensor_scale: jax.Array | None
    format: str = _static()
    inputs: int = _static()
    group: int = _static()
    per_word: int = _static()
    by_output: bool = _static()

    @property
    def element(self) -> Format:
        return FORMATS[self.format]

    @property
    def outputs(self) -> int:
        return self.data.shape[-2 if self.by_output else -1]

    @property
    def stack(self) -> tuple[int, ...]:
        return self.data.shape[:-2]

    def widened(self) -> "Matrix":
        """With float32 scales and int32 zero points, as the methods below need them."""
        zero_point = self.zero_point
        if zero_point is not None and zero_point.dtype == jnp.uint8:
            zero_point = unpack_codes(zero_point, Spec(self.format), self.scale.shape[-1])
            zero_point = zero_point.astype(jnp.int32)
        scale = unpack_scale(self.scale, self.tensor_scale)
        return dataclasses.replace(self, scale=scale, zero_point=zero_point, tensor_scale=None)

    def select(self, take: Any) -> "Matrix":
        """Some of the outputs. `take(array, axis)` picks them from one array."""
        scale, zero_point = jax.tree.map(
            lambda x: x if x.shape[-1] == 1 else take(x, x.ndim - 1), (self.scale, self.zero_point)
        )
        data = take(self.data, self.data.ndim - 1 - self.by_output)
        return dataclasses.replace(self, data=data, scale=scale, zero_point=zero_point)

    def codes(self) -> jax.Array:
        """One for each element, in the format's own dtype, and laid out as `data`."""
        if self.per_word == 1:
            return self.data.astype(self.element.dtype)
        return self._unpacked(words.codes)

    def steps(self) -> jax.Array:
        """The float32 values of the codes less their zero points, laid out as `data`."""
        is_packed = self.per_word > 1
        values = self._unpacked(words.values) if is_packed else self.element.decode(self.data)
        if self.zero_point is None:
            return values
        return values - self._spread(self.zero_point.astype(jnp.float32))

    def dequantized(self) -> jax.Array:
        """In float32, laid out as `data`."""
        return self.steps() * self._spread(self.scale)

    def plane(self, index: int) -> jax.Array:
        """`dequantized`, for the inputs at one place in their words, which no group's end cuts."""
        values = words.values(self.data, index * words.field_bits(self.element), self.element)
        if self.zero_point is not None:
            values -= self._spread(self.zero_point.astype(jnp.float32), self.per_word)
        return values * self._spread(self.scale, self.per_word)

    def by_run(self, per_group: jax.Array, length: int) -> jax.Array:
        """Scales or zero points for each run of `length` inputs, which no group's end may cut."""
        if per_group.shape[-2] == 1:
            return per_group
        return repeated(per_group, -2, self.group // length, self.inputs // length)

    def _spread(self, per_group: jax.Array, length: int = 1) -> jax.Array:
        spread = self.by_run(per_group, length)
        return spread.mT if self.by_output else spread

    def _unpacked(self, read: Any) -> jax.Array:
        axis = self.data.ndim - 2 + self.by_output
        data = jnp.expand_dims(self.data, axis + 1)
        shape = [self.per_word if i == axis + 1 else 1 for i in range(data.ndim)]
        shifts = lax.broadcasted_iota(jnp.int32, shape, axis + 1) * words.field_bits(self.element)
        fields = lax.collapse(read(data, shifts, self.element), axis, axis + 2)
        return lax.slice_in_dim(fields, 0, self.inputs, axis=axis)
