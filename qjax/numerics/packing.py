"""Storage at the format's own width: two int4 codes in a byte, eight int3 codes in three."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax.numerics.exact import MANTISSA_BITS, from_bits, to_bits
from qjax.numerics.formats import FORMATS, MX_FORMATS, Format
from qjax.numerics.qarray import QArray
from qjax.numerics.spec import Spec


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedQArray:
    """A `QArray` in as few bytes as its format takes. It is a pytree.

    Attributes:
      data: the codes, as from `pack_codes`.
      scale: E8M0 bytes for the MX formats, E4M3 for nvfp4, otherwise float32.
      zero_point: in the dtype of the codes.
      length: the length of the last axis when unpacked; `None` for a scalar. Static.
    """

    data: jax.Array
    scale: jax.Array
    zero_point: jax.Array
    tensor_scale: jax.Array | None
    spec: Spec = dataclasses.field(metadata={"static": True})
    dtype: DTypeLike = dataclasses.field(metadata={"static": True})
    length: int | None = dataclasses.field(metadata={"static": True})

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    @jax.jit
    def unpack(self) -> QArray:
        """The `QArray` that was packed."""
        codes = unpack_codes(self.data, self.spec, 1 if self.length is None else self.length)
        scale = unpack_scale(self.scale, self.tensor_scale)
        codes = codes[..., 0] if self.length is None else codes
        zero_point = self.zero_point.astype(jnp.int32)
        return QArray(codes, scale, zero_point, self.spec, self.dtype, self.tensor_scale)


def pack(q: QArray) -> PackedQArray:
    """`q` in packed storage, with no loss. Its format must have at most 8 bits."""
    if not isinstance(q, QArray):
        raise TypeError(f"pack takes a QArray, as from quantize; got {type(q).__name__}.")
    return _pack(q)


@jax.jit
def _pack(q: QArray) -> PackedQArray:
    scale = pack_scale(q.scale, q.tensor_scale, q.spec)
    zero_point = q.zero_point.astype(jnp.uint8 if q.spec.element.min == 0 else jnp.int8)
    data, length = pack_codes(q.codes, q.spec), q.shape[-1] if q.ndim else None
    return PackedQArray(data, scale, zero_point, q.tensor_scale, q.spec, q.dtype, length)


def pack_scale(scale: jax.Array, tensor_scale: jax.Array | None, spec: Spec) -> jax.Array:
    """E8M0 bytes for the MX formats, E4M3 for nvfp4, otherwise `scale` itself."""
    if spec.format in MX_FORMATS:
        return (to_bits(scale) >> MANTISSA_BITS).astype(jnp.uint8)
    if tensor_scale is not None:
        return FORMATS["e4m3"].encode(FORMATS["e4m3"].round(scale / tensor_scale, jnp.rint))
    return scale


def unpack_scale(scale: jax.Array, tensor_scale: jax.Array | None) -> jax.Array:
    """The inverse of `pack_scale`."""
    if scale.dtype == jnp.uint8:
        return from_bits(scale.astype(jnp.int32) << MANTISSA_BITS)
    scale = scale.astype(jnp.float32)
    return scale if tensor_scale is None else scale * tensor_scale


@jax.jit
def pack_codes(codes: ArrayLike, spec: Spec) -> jax.Array:
    """The codes along the last axis as a stream of uint8, lowest bits first.

    Each row starts on a new byte. For one stream over a whole tensor, as in ONNX, LiteRT and
    TOSA, ravel the codes first.
    """
    element, codes = _narrow_element(spec), jnp.atleast_1d(codes)
    if jnp.issubdtype(element.dtype, jnp.floating):
        codes = lax.bitcast_convert_type(codes.astype(element.dtype), _unsigned(element))
    elif not jnp.issubdtype(codes.dtype, jnp.integer):
        raise TypeError(f"Codes of {spec.format} must be integers; got {codes.dtype}.")
    fields = codes.astype(jnp.uint8) & (2**element.bits - 1)
    return _regroup(fields, element.bits, 8, _byte_count(codes.shape[-1], element))


@functools.partial(jax.jit, static_argnames="length")
def unpack_codes(data: ArrayLike, spec: Spec, length: int) -> jax.Array:
    """The inverse of `pack_codes`, for rows of `length` codes."""
    element, data = _narrow_element(spec), jnp.atleast_1d(data)
    if data.dtype != jnp.uint8 or length < 0 or data.shape[-1] != _byte_count(length, element):
        raise ValueError(
            f"{length} codes of {spec.format} take {_byte_count(length, element)} uint8 in the "
            f"last axis; got {data.dtype} of shape {data.shape}."
        )
    fields = _regroup(data, 8, element.bits, length)
    if jnp.issubdtype(element.dtype, jnp.floating):
        return lax.bitcast_convert_type(fields.astype(_unsigned(element)), element.dtype)
    spare = 8 - element.bits
    return (fields << spare).astype(element.dtype) >> spare  # Extends the sign of signed codes.


def _narrow_element(spec: Spec) -> Format:
    if spec.element.bits > 8:
        raise ValueError(f"Only formats of up to 8 bits are packed; {spec.format} is wider.")
    return spec.element


def _unsigned(element: Format) -> DTypeLike:
    return jnp.uint4 if element.bits == 4 else jnp.uint8


def _byte_count(length: int, element: Format) -> int:
    return -(-length * element.bits // 8)


def _regroup(fields: jax.Array, old_bits: int, new_bits: int, count: int) -> jax.Array:
    """Cut a stream of `old_bits`-wide fields into `count` fields that are `new_bits` wide."""
    period = math.lcm(old_bits, new_bits)
    *rows, length = fields.shape
    periods, per_period = -(-length * old_bits // period), period // old_bits
    if missing := periods * per_period - length:
        fields = jnp.pad(fields, [(0, 0)] * len(rows) + [(0, missing)])
    fields = fields.reshape(*rows, periods, per_period)
    cut = []
    for start in range(0, period, new_bits):
        parts = []
        for old in range(start // old_bits, (start + new_bits - 1) // old_bits + 1):
            left = old * old_bits - start
            parts.append(fields[..., old] << left if left >= 0 else fields[..., old] >> -left)
        cut.append(functools.reduce(jnp.bitwise_or, parts) & (2**new_bits - 1))
    return jnp.stack(cut, -1).reshape(*rows, periods * len(cut))[..., :count]
