"""Element formats: the values that a code can take, and how a real number rounds onto them."""

import dataclasses
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from qjax.numerics.exact import (
    MANTISSA_BITS,
    floor_power_of_two,
    from_bits,
    invert_power_of_two,
    to_bits,
)

# Takes real numbers to whole numbers. Every format rounds through one of these.
Rounder = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Format:
    """A grid of values from `min` to `max`, stored as `dtype`. This base is the integers."""

    name: str
    bits: int
    dtype: DTypeLike
    min: float
    max: float

    @property
    def is_integer(self) -> bool:
        return type(self) is Format

    def round(self, y: jax.Array, rounder: Rounder) -> jax.Array:
        """The grid value for each float32 `y` between `min` and `max`."""
        return rounder(y)

    def encode(self, values: jax.Array) -> jax.Array:
        """The codes of grid values."""
        return values.astype(self.dtype)

    def decode(self, codes: jax.Array) -> jax.Array:
        """The float32 grid values of codes."""
        return codes.astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Minifloat(Format):
    """A small floating-point format."""

    def round(self, y: jax.Array, rounder: Rounder) -> jax.Array:
        # Not a cast there and back: on a GPU, XLA deletes such a pair.
        info = jnp.finfo(self.dtype)
        binade = to_bits(floor_power_of_two(y))
        smallest_normal = int(np.float32(info.smallest_normal).view(np.int32))
        step = from_bits(jnp.maximum(binade, smallest_normal) - (info.nmant << MANTISSA_BITS))
        return rounder(y * invert_power_of_two(step)) * step


@dataclasses.dataclass(frozen=True)
class Codebook(Format):
    """A sorted list of values. A code is an index into it.

    With `by_sums`, rounding adds up the gaps between levels, which float32 must hold exactly. A GPU
    adds twice as fast as it selects; a CPU is slower that way.
    """

    levels: tuple[float, ...]
    by_sums: bool = False

    def round(self, y: jax.Array, rounder: Rounder) -> jax.Array:
        if rounder is jnp.rint:
            return _staircase(y, self._midpoints(), self.levels, self.by_sums)
        inner = self.levels[1:-1]
        below, above = _staircase(y, inner, self.levels[:-1]), _staircase(y, inner, self.levels[1:])
        # Counting from the neighbour nearer to zero keeps "away from zero" true to its name.
        near, far = jnp.where(y < 0, above, below), jnp.where(y < 0, below, above)
        return jnp.where(rounder((y - near) / (far - near)) > 0, far, near)

    def encode(self, values: jax.Array) -> jax.Array:
        return _staircase(values, self._midpoints(), tuple(range(len(self.levels)))).astype(
            self.dtype
        )

    def decode(self, codes: jax.Array) -> jax.Array:
        return _staircase(codes, tuple(range(len(self.levels) - 1)), self.levels)

    def _midpoints(self) -> tuple[float, ...]:
        return tuple((below + above) / 2 for below, above in pairwise(self.levels))


def _staircase(
    y: jax.Array, edges: tuple[float, ...], treads: tuple[float, ...], by_sums: bool = False
) -> jax.Array:
    """`treads[i]`, where `y` exceeds i of the sorted edges. Unlike a gather, it vectorizes."""
    result = jnp.full_like(y, treads[0], jnp.float32)
    for edge, (below, above) in zip(edges, pairwise(treads), strict=True):
        tread = result + np.float32(above - below) if by_sums else np.float32(above)
        result = jnp.where(y > edge, tread, result)
    return result


def _integer(bits: int, signed: bool) -> Format:
    prefix = "int" if signed else "uint"
    storage = next(width for width in (8, 16, 32) if bits <= width)
    lowest = -(2 ** (bits - 1)) if signed else 0
    dtype = np.dtype(f"{prefix}{storage}")
    return Format(f"{prefix}{bits}", bits, dtype, lowest, lowest + 2**bits - 1)


# Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs" (2023), appendix E.
_NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

FORMATS = {
    element.name: element
    for element in (
        *(_integer(bits, signed=True) for bits in (*range(2, 17), 32)),
        *(_integer(bits, signed=False) for bits in range(2, 17)),
        Minifloat("e4m3", 8, np.dtype(jnp.float8_e4m3fn), -448.0, 448.0),
        Minifloat("e5m2", 8, np.dtype(jnp.float8_e5m2), -57344.0, 57344.0),
        Minifloat("e2m1", 4, np.dtype(jnp.float4_e2m1fn), -6.0, 6.0),
        Codebook("nf4", 4, np.dtype(np.uint8), -1.0, 1.0, _NF4_LEVELS),
    )
}


class Blocks(NamedTuple):
    """A format that also fixes how scales are shared and stored."""

    element: str
    size: int
    scales: str  # "e8m0" for powers of two, or "e4m3" under one float32 scale for the tensor.


BLOCK_FORMATS = {
    "mxfp8": Blocks("e4m3", 32, "e8m0"),
    "mxfp4": Blocks("e2m1", 32, "e8m0"),
    "nvfp4": Blocks("e2m1", 16, "e4m3"),
}
MX_FORMATS = tuple(name for name, blocks in BLOCK_FORMATS.items() if blocks.scales == "e8m0")

_DTYPE_NAMES = {np.dtype(f.dtype).name: f.name for f in FORMATS.values() if type(f) is Minifloat}


def format_name(format: str | DTypeLike) -> str:
    """The name for a format given as a name or as a JAX dtype. It may not be a known one."""
    if format is None:  # NumPy would read it as float64.
        return "None"
    try:
        name = format if isinstance(format, str) else np.dtype(format).name
    except TypeError:
        return repr(format)
    return _DTYPE_NAMES.get(name, name)
