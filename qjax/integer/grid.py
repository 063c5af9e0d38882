"""The grid of an activation."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from qjax.numerics import QArray, Spec, dequantize, quantize

LOWEST, HIGHEST = -128, 127  # Of int8, which holds the codes of every width up to 8 bits.
EVERY_CODE = np.arange(LOWEST, HIGHEST + 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """Code `q` stands for `(q - zero_point) * scale`. It unpacks as `scale, zero_point`.

    Codes are the signed integers of `bits` bits. Up to 8 bits they are stored as int8. With 16, the
    zero point is 0 and the scale a power of two. With 32 they are indices, on the grid (1, 0).
    """

    scale: jax.Array
    zero_point: jax.Array
    bits: int = dataclasses.field(default=8, metadata={"static": True})

    def __iter__(self) -> Iterator[jax.Array]:
        return iter((self.scale, self.zero_point))

    @property
    def spec(self) -> Spec:
        return activation_spec(self.bits)

    @property
    def dtype(self) -> str:
        return code_type(self.bits)

    @property
    def lowest(self) -> int:
        return int(self.spec.qmin)

    @property
    def highest(self) -> int:
        return int(self.spec.qmax)

    def quantize(self, x: jax.typing.ArrayLike, ties: str = "even") -> jax.Array:
        if self.bits == 32:
            return jnp.asarray(x).astype(jnp.int32)
        spec = dataclasses.replace(self.spec, rounding=ties)
        codes = quantize(x, spec, scale=self.scale, zero_point=self.zero_point).codes
        return codes.astype(self.dtype)

    def dequantize(self, codes: jax.typing.ArrayLike) -> jax.Array:
        return dequantize(self.attach(codes))

    def attach(self, codes: jax.typing.ArrayLike) -> QArray:
        return QArray(
            jnp.asarray(codes), self.scale, self.zero_point, activation_spec(max(self.bits, 8))
        )

    def centre(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.int32) - self.zero_point


def code_type(bits: int) -> str:
    return f"int{max(bits, 8)}"


def activation_spec(bits: int) -> Spec:
    return Spec(f"int{bits}", symmetric=False)
