"""MLIR's `!quant.uniform` types: per tensor, per axis and sub-channel."""

import dataclasses
import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qjax.numerics import QArray, Spec
from qjax.numerics.checks import check_choice
from qjax.numerics.formats import FORMATS

_FLOAT_STORAGE = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2", "f4E2M1FN": "e2m1"}
_EXPRESSED = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


def storage_limits(storage: str) -> tuple[int, int]:
    """The lowest and highest value of a storage type such as "i8", "u4" or "f8E5M2"."""
    if storage in _FLOAT_STORAGE:
        element = FORMATS[_FLOAT_STORAGE[storage]]
        return int(element.min), int(element.max)
    match = re.fullmatch(r"(i|si|u|ui)([1-9][0-9]?)", storage)
    if not match or int(match[2]) > 32:
        floats = ", ".join(_FLOAT_STORAGE)
        raise ValueError(f"Unknown storage type {storage!r}: use i1..i32, u1..u32, {floats}.")
    lowest = -(2 ** (int(match[2]) - 1)) if match[1][0] != "u" else 0
    return lowest, lowest + 2 ** int(match[2]) - 1


@dataclasses.dataclass(frozen=True, eq=False)
class UniformType:
    """A `!quant.uniform` type. `str` gives its MLIR text, and equal types have equal text.

    Attributes:
      storage: "i8", "u4", "f8E4M3FN" and so on.
      scales: float64. A scalar; a vector with `axis`; of the tensor's rank with `block_sizes`.
      zero_points: int64, shaped like `scales`. As in MLIR, they may lie outside the storage range.
      axis: of a per-axis type.
      block_sizes: (axis, size) pairs of a sub-channel type. An axis left out is one whole block.
      limits: the lowest and highest code in use; by default those of `storage`.
      expressed: the real type.
      shape: of the `tensor<...>` around the type, if any, with `None` for a dynamic size.
    """

    storage: str
    scales: np.ndarray
    zero_points: np.ndarray = 0  # type: ignore[assignment]
    axis: int | None = None
    block_sizes: tuple[tuple[int, int], ...] | None = None
    limits: tuple[int, int] = None  # type: ignore[assignment]
    expressed: str = "f32"
    shape: tuple[int | None, ...] | None = None

    def __post_init__(self) -> None:
        scales, full = np.asarray(self.scales, np.float64), storage_limits(self.storage)
        zero_points = np.asarray(self.zero_points)
        if zero_points.shape not in ((), scales.shape) or np.any(zero_points % 1):
            raise ValueError(
                f"zero_points must be whole: one, or of the scales' shape {scales.shape}."
            )
        zero_points = np.broadcast_to(zero_points.astype(np.int64), scales.shape)
        vars(self).update(scales=scales, zero_points=zero_points, limits=tuple(self.limits or full))
        if not full[0] <= self.limits[0] < self.limits[1] <= full[1]:
            raise ValueError(
                f"The limits {self.limits} are no range within {self.storage}'s {full}."
            )
        check_choice("expressed type", self.expressed, _EXPRESSED)
        real = jnp.finfo(_EXPRESSED[self.expressed])
        valid = (scales >= float(real.smallest_subnormal)) & (scales <= float(real.max))
        if not valid.all():
            raise ValueError(
                f"A scale must be positive and fit {self.expressed}; got {scales[~valid][0]}."
            )
        self._check_axes()
        if self.shape is not None:
            self.block_shape(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UniformType) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        text = self.storage
        if self.limits != storage_limits(self.storage):
            text += f"<{self.limits[0]}:{self.limits[1]}>"
        text += f":{self.expressed}"
        if self.axis is not None:
            text += f":{self.axis}"
        if self.block_sizes is not None:
            text += ":{" + ", ".join(f"{axis}:{size}" for axis, size in self.block_sizes) + "}"
        separator = "," if self.block_sizes is None else ", "
        parameters = _print(self.scales.tolist(), self.zero_points.tolist(), separator)
        text = f"!quant.uniform<{text}, {parameters}>"
        if self.shape is None:
            return text
        return "tensor<" + "".join(f"{'?' if n is None else n}x" for n in self.shape) + f"{text}>"

    def block_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        """As `Spec.block_shape`. Raises unless the number of scales suits a tensor of `shape`."""
        sizes = dict(self.block_sizes or ()) if self.axis is None else {self.axis: 1}
        if any(axis >= len(shape) for axis in sizes):
            raise ValueError(f"Axis {max(sizes)} is out of range for shape {shape}.")
        if self.block_sizes is not None and self.scales.ndim != len(shape):
            raise ValueError(f"Scales of shape {self.scales.shape} lack the rank of shape {shape}.")
        for axis, size in sizes.items():
            count = self.scales.size if self.block_sizes is None else self.scales.shape[axis]
            if shape[axis] not in (None, count * size):
                blocks = "" if size == 1 else f" for blocks of {size}"
                raise ValueError(
                    f"Axis {axis} has length {shape[axis]}, but {count} scales{blocks}."
                )
        return tuple(sizes.get(axis) for axis in range(len(shape)))

    def format(self) -> str:
        """The name of the storage type in qjax."""
        prefix = "uint" if self.storage[0] == "u" else "int"
        return _FLOAT_STORAGE.get(self.storage, prefix + self.storage.lstrip("siu"))

    def qarray(self, codes: ArrayLike) -> QArray:
        """`codes` of this type as a `QArray`, whose scales are float32."""
        codes = jnp.asarray(codes)
        blocks = self.block_shape(codes.shape)
        axes = tuple(axis for axis, size in enumerate(blocks) if size is not None)
        tiles = tuple(size or max(n, 1) for size, n in zip(blocks, codes.shape, strict=True))
        grouping = (axes, None) if self.block_sizes is None else (tuple(range(codes.ndim)), tiles)
        symmetric, full = not self.zero_points.any(), storage_limits(self.storage)
        narrow = self.limits[0] == full[0] + 1 and self.storage[0] in "is"
        spec = Spec(self.format(), *grouping, symmetric=symmetric, narrow=narrow)
        shape = spec.scale_shape(codes.shape)
        scale = jnp.asarray(self.scales.reshape(shape), jnp.float32)
        zero_point = jnp.asarray(0 if symmetric else self.zero_points.reshape(shape), jnp.int32)
        dtype = jnp.dtype(_EXPRESSED["f32" if self.expressed == "f64" else self.expressed])
        return QArray(codes.astype(spec.element.dtype), scale, zero_point, spec, dtype)

    def _check_axes(self) -> None:
        pairs = self.block_sizes or ()
        if self.axis is not None and (self.axis < 0 or self.block_sizes is not None):
            raise ValueError(f"axis must be 0 or more, and without block_sizes; got {self.axis}.")
        if len(dict(pairs)) < len(pairs) or any(axis < 0 or size < 1 for axis, size in pairs):
            raise ValueError(
                f"block_sizes needs distinct axes from 0 and sizes from 1; got {pairs}."
            )
        if self.block_sizes is None:
            fits = self.scales.ndim == (self.axis is not None)
        else:
            split = {axis for axis, count in enumerate(self.scales.shape) if count > 1}
            fits = (
                split <= set(dict(pairs)) <= set(range(self.scales.ndim)) and self.scales.ndim > 0
            )
        if not fits or not self.scales.size:
            grouping = f"axis={self.axis}" if self.block_sizes is None else f"block_sizes={pairs}"
            raise ValueError(f"Scales of shape {self.scales.shape} do not suit {grouping}.")


def mlir_type(q: QArray) -> UniformType:
    """The element type of `q`. MLIR has no NF4 and no short last block."""
    spec, element = q.spec, q.spec.element
    if element.is_integer:
        storage = f"{element.name[0]}{element.bits}"
    elif element.name in _FLOAT_STORAGE.values():
        storage = next(key for key, name in _FLOAT_STORAGE.items() if name == element.name)
    else:
        raise ValueError(f"{spec.format} is not uniform, so it has no !quant.uniform type.")
    expressed = {name: key for key, name in _EXPRESSED.items()}.get(jnp.dtype(q.dtype).name, "f32")
    scales = np.asarray(q.scale)
    zero_points = np.broadcast_to(q.zero_point, scales.shape)
    pairs = tuple((axis, size) for axis, size in enumerate(spec.block_shape(q.shape)) if size)
    axis = pairs[0][0] if len(pairs) == 1 and spec.block_size is None else None
    if axis is not None:
        scales, zero_points = scales.ravel(), zero_points.ravel()
    block_sizes = pairs if pairs and axis is None else None
    limits = int(spec.qmin), int(spec.qmax)
    found = UniformType(storage, scales, zero_points, axis, block_sizes, limits, expressed)
    found.block_shape(q.shape)
    return found


def _print(scales: Any, zero_points: Any, separator: str) -> str:
    if isinstance(scales, list):
        parts = (_print(*pair, separator) for pair in zip(scales, zero_points, strict=True))
        return "{" + separator.join(parts) + "}"
    # MLIR needs the decimal point. It writes six decimals where they lose nothing.
    text = f"{scales:.6e}"
    if float(text) != scales:
        text = np.format_float_scientific(scales, trim="0")
    return f"{text}:{zero_points}" if zero_points else text
