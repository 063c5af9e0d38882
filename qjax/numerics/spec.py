"""`Spec`: everything about a quantizer that is known before it sees data."""

import dataclasses
import operator
from typing import Any

import jax
from jax.typing import DTypeLike

from qjax.numerics.checks import check_choice
from qjax.numerics.formats import BLOCK_FORMATS, FORMATS, Format, format_name

_NAMES = FORMATS | BLOCK_FORMATS
ROUNDINGS = ("even", "away")
RANGE_METHODS = ("minmax", "absmax", "percentile", "mse")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Spec:
    """A format, which elements share a scale, and how that scale is chosen.

    A spec is hashable and an empty pytree, so it passes through `jit` and `vmap` as it is.

    Args:
      format: `int2`..`int16`, `uint2`..`uint16`, `int32`, `e4m3`, `e5m2`, `e2m1`, `nf4`, `mxfp8`,
        `mxfp4`, `nvfp4`, or a JAX dtype.
      axis: one scale per index of this axis or these axes. `None`: one scale for the tensor.
      block_size: one scale per run of this many elements along `axis`, at every index of the
        other axes, as in ONNX. A tuple, with a size for each of `axis`, gives tiles.
      symmetric: the zero point is 0. The default for all formats but the unsigned integers.
      narrow: leave out the lowest code. The default for symmetric signed integers.
      power_of_two: round each scale up to a power of two.
      rounding: where ties go: to "even" or "away" from zero.
      range_method: "minmax", "absmax", "percentile", or "mse" for the least squared error.
      percentile: for "percentile", the share of values on each side that is not clipped.
    """

    format: str
    axis: int | tuple[int, ...] | None
    block_size: int | tuple[int, ...] | None
    symmetric: bool
    narrow: bool
    power_of_two: bool
    rounding: str
    range_method: str
    percentile: float

    def __init__(
        self,
        format: str | DTypeLike,
        axis: int | tuple[int, ...] | None = None,
        block_size: int | tuple[int, ...] | None = None,
        *,
        symmetric: bool | None = None,
        narrow: bool | None = None,
        power_of_two: bool = False,
        rounding: str = "even",
        range_method: str = "minmax",
        percentile: float = 99.99,
    ) -> None:
        name = format_name(format)
        check_choice("format", name, _NAMES)
        vars(self)["format"] = name
        if name in BLOCK_FORMATS:
            axis = -1 if axis is None else axis
            block_size = BLOCK_FORMATS[name].size if block_size is None else block_size
        signed = self.element.min < 0
        symmetric = signed if symmetric is None else symmetric
        vars(self).update(
            axis=_whole_numbers("axis", axis),
            block_size=_whole_numbers("block_size", block_size),
            symmetric=symmetric,
            narrow=symmetric and signed and self.element.is_integer if narrow is None else narrow,
            power_of_two=power_of_two,
            rounding=rounding,
            range_method=range_method,
            percentile=percentile,
        )
        self._check_grid()
        self._check_blocks()

    def __repr__(self) -> str:
        plain = vars(Spec(self.format))
        changed = [f", {key}={value!r}" for key, value in vars(self).items() if value != plain[key]]
        return f"Spec({self.format!r}{''.join(changed)})"

    @property
    def element(self) -> Format:
        """The format of one code: its `bits`, storage `dtype` and whether it `is_integer`."""
        blocks = BLOCK_FORMATS.get(self.format)
        return FORMATS[blocks.element if blocks else self.format]

    @property
    def has_tensor_scale(self) -> bool:
        """Whether the scales of its blocks are E4M3 numbers, times one for the whole tensor."""
        return self.format in BLOCK_FORMATS and BLOCK_FORMATS[self.format].scales == "e4m3"

    @property
    def clips(self) -> bool:
        """Whether its `range_method` may leave values outside the range."""
        return self.range_method in ("percentile", "mse")

    @property
    def qmin(self) -> float:
        """The value of the lowest code in use."""
        return self.element.min + self.narrow

    @property
    def qmax(self) -> float:
        """The value of the highest code."""
        return self.element.max

    def block_shape(self, shape: tuple[int, ...]) -> tuple[int | None, ...]:
        """How many neighbours share a scale along each axis of `shape`. `None`: all of them."""
        rank = len(shape)
        for axis in _as_tuple(self.axis):
            if not -rank <= axis < rank:
                valid = f"use {-rank}..{rank - 1}" if rank else "a scalar takes axis=None"
                raise ValueError(f"axis {axis} is out of range for shape {shape}: {valid}.")
        axes = [axis % rank for axis in _as_tuple(self.axis)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"axis={self.axis} names an axis of shape {shape} twice.")
        if self.block_size is None:
            return tuple(1 if axis in axes else None for axis in range(rank))
        sizes = dict(zip(axes, _as_tuple(self.block_size), strict=True))
        return tuple(sizes.get(axis, 1) for axis in range(rank))

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales for an array: `()` per tensor, otherwise of the array's rank."""
        blocks = zip(shape, self.block_shape(shape), strict=True)
        counts = tuple(1 if block is None else -(-size // block) for size, block in blocks)
        return () if self.axis is None else counts

    def _check_grid(self) -> None:
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_choice("range_method", self.range_method, RANGE_METHODS)
        for flag in ("symmetric", "narrow", "power_of_two"):
            if getattr(self, flag) not in (True, False):
                raise TypeError(f"{flag} must be True or False; got {getattr(self, flag)!r}.")
        if not 50 < self.percentile <= 100:
            raise ValueError(f"percentile must be above 50 and at most 100; got {self.percentile}.")
        if not self.element.is_integer and (self.narrow or not self.symmetric):
            raise ValueError(
                f"{self.format} is symmetric and not narrow; only integers can differ."
            )
        if self.narrow and self.symmetric and self.element.min == 0:
            raise ValueError(
                f"Narrow symmetric {self.format} has no code for 0: drop one of the two."
            )
        if self.has_tensor_scale and self.power_of_two:
            raise ValueError(f"{self.format} has E4M3 scales. For powers of two use 'mxfp4'.")

    def _check_blocks(self) -> None:
        if self.block_size is None:
            return
        sizes = _as_tuple(self.block_size)
        if len(sizes) != len(_as_tuple(self.axis)):
            raise ValueError(
                f"block_size={self.block_size} needs an axis per size; got {self.axis}."
            )
        if min(sizes) < 1:
            raise ValueError(f"block_size must be at least 1; got {self.block_size}.")
        if (fixed := BLOCK_FORMATS.get(self.format)) and self.block_size != fixed.size:
            raise ValueError(
                f"{self.format} has blocks of {fixed.size}. For other sizes use {fixed.element!r}."
            )


def _as_tuple(value: int | tuple[int, ...] | None) -> tuple[int, ...]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _whole_numbers(what: str, value: Any) -> int | tuple[int, ...] | None:
    """One spelling for each meaning, so that equal specs compare and hash equal."""
    if value is None:
        return None
    try:
        numbers = tuple(map(operator.index, value if isinstance(value, tuple | list) else [value]))
    except TypeError:
        raise TypeError(f"{what} must be an int or a tuple of ints; got {value!r}.") from None
    return numbers[0] if len(numbers) == 1 else numbers or None
