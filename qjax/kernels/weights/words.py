"""Codes side by side in an integer word, lowest bits first, and their values straight from it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax.numerics.formats import Codebook, Format

WORD_BITS = 32


def field_bits(element: Format) -> int:
    """The room that a code takes in a word: a power of two, so that groups end with a word."""
    return 1 << (element.bits - 1).bit_length()


def fits_words(element: Format) -> bool:
    return element.bits <= (8 if element.is_integer else 4)


def to_words(codes: jax.Array, element: Format) -> jax.Array:
    """[..., K, N] codes as [..., ceil(K / codes in a word), N] int32."""
    if jnp.issubdtype(codes.dtype, jnp.floating):
        codes = lax.bitcast_convert_type(codes, jnp.uint4)
    bits = field_bits(element)
    count, (*stack, length, width) = WORD_BITS // bits, codes.shape
    codes = jnp.pad(codes, [(0, 0)] * len(stack) + [(0, -length % count), (0, 0)])
    codes = codes.reshape(*stack, -1, count, width)
    fields = [
        (codes[..., i, :].astype(jnp.int32) & (2**bits - 1)) << i * bits for i in range(count)
    ]
    return functools.reduce(lax.bitwise_or, fields)


def _integers(words: jax.Array, shift: ArrayLike, element: Format) -> jax.Array:
    """The codes that start `shift` bits into `words`, in int32. A minifloat's are its bits."""
    words, bits = words.astype(jnp.int32), field_bits(element)
    if element.is_integer and element.min < 0:
        return words << (WORD_BITS - bits - shift) >> (WORD_BITS - bits)
    return (words >> shift) & (2**bits - 1)


def codes(words: jax.Array, shift: ArrayLike, element: Format) -> jax.Array:
    """Those codes in the format's own dtype."""
    fields = _integers(words, shift, element)
    if jnp.issubdtype(element.dtype, jnp.floating):
        return lax.bitcast_convert_type(fields.astype(jnp.uint4), element.dtype)
    return fields.astype(element.dtype)


def values(words: jax.Array, shift: ArrayLike, element: Format) -> jax.Array:
    """The float32 grid values of those codes."""
    fields = _integers(words, shift, element)
    if element.is_integer:
        return fields.astype(jnp.float32)
    # On a CPU, this beats both a tree of selects and arithmetic on the bits.
    every_code = np.arange(2**element.bits, dtype=np.uint8).view(element.dtype)
    table = element.levels if isinstance(element, Codebook) else every_code
    return jnp.asarray(np.asarray(table, np.float32)).at[fields].get(mode="promise_in_bounds")


def scaled_values(words: jax.Array, shift: int, element: Format) -> tuple[jax.Array, float]:
    """`values` times a power of two, and that power. It spares unsigned codes their shift."""
    bits = field_bits(element)
    if element.is_integer and element.min == 0 and shift + bits < WORD_BITS:
        return (words.astype(jnp.int32) & (2**bits - 1 << shift)).astype(jnp.float32), 2.0**shift
    return values(words, shift, element), 1.0
