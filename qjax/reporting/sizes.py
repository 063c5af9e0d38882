"""Bytes of arrays, and of what they become."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax.kernels.weights.words import field_bits
from qjax.numerics import Spec
from qjax.numerics.formats import BLOCK_FORMATS
from qjax.wrapping.subject import Call


def array_bytes(x: Any) -> int:
    return math.ceil(math.prod(x.shape) * jax.dtypes.itemsize_bits(x.dtype) / 8)


def scale_bits(spec: Spec, count: int) -> int:
    """Of this many scales, with their zero points and NVFP4's scale for the whole tensor."""
    each = (8 if spec.format in BLOCK_FORMATS else 32) + (not spec.symmetric) * spec.element.bits
    return count * each + 32 * spec.has_tensor_scale


def stored_bits(spec: Spec, shape: tuple[int, ...]) -> int:
    scales = scale_bits(spec, math.prod(spec.scale_shape(shape)))
    return math.prod(shape) * field_bits(spec.element) + scales


class Parameters:
    """The bytes of a model's parameters by leaf, each of which one layer can claim."""

    def __init__(self, call: Call, state: Sequence[Any]) -> None:
        arrays = {
            index: state[index]
            for index, leaf in enumerate(call.subject.leaves())
            if leaf.is_weight
        }
        self.sizes = {leaf: jnp.size(x) for leaf, x in arrays.items()}
        self.bytes = {leaf: array_bytes(_typed(x)) for leaf, x in arrays.items()}
        self.total = sum(self.bytes.values())
        self._unclaimed = dict(self.bytes)

    def claim(self, leaves: Iterable[int]) -> int:
        return sum(self._unclaimed.pop(leaf, 0) for leaf in leaves)


def _typed(x: Any) -> Any:
    return x if hasattr(x, "dtype") else jax.typeof(x)  # A variable may hold a Python number.
