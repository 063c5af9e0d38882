"""From quantized arrays to a `Matrix`, and from one layout of it to another."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from qjax.kernels.weights import words
from qjax.kernels.weights.matrix import Matrix
from qjax.numerics import PackedQArray, QArray, Spec, pack_codes
from qjax.numerics.formats import FORMATS
from qjax.numerics.groups import Groups, repeated
from qjax.numerics.packing import pack_scale

# XLA stores two of these in a byte.
_NIBBLES = {"int8": jnp.int4, "uint8": jnp.uint4}


def shape_of(q: jax.Array | QArray | PackedQArray) -> tuple[int, ...]:
    if not isinstance(q, PackedQArray):
        return q.shape
    return () if q.length is None else (*q.data.shape[:-1], q.length)


def nibble_planes(q: QArray | PackedQArray) -> list[QArray]:
    """The even and the odd entries of the last axis, if those share bytes and no blocks."""
    shape, element = shape_of(q), q.spec.element
    if isinstance(q, QArray) or element.bits != 4 or not shape or shape[-1] % 2:
        return []
    if (q.spec.block_shape(shape)[-1] or 1) > 1:
        return []
    whole = q.unpack()  # For its scales. Its codes are dead code.

    def plane(index: int) -> QArray:
        scale, zero_point = (
            x[..., index::2] if x.shape[-1:] == shape[-1:] else x
            for x in (whole.scale, whole.zero_point)
        )
        codes = words.codes(q.data, 4 * index, element)
        return dataclasses.replace(whole, codes=codes, scale=scale, zero_point=zero_point)

    return [plane(0), plane(1)]


def as_matrix(q: QArray | PackedQArray, stack: Sequence[int], summed: Sequence[int]) -> Matrix:
    """`q` with the axes `summed` as inputs, in that order. Its codes move only if they must."""
    shape, element = shape_of(q), q.spec.element
    free = [axis for axis in range(len(shape)) if axis not in (*stack, *summed)]
    by_output, per_word = summed[-1] == len(shape) - 1, 8 // element.bits
    if isinstance(q, QArray):
        data, per_word = q.codes, 1
    elif by_output and element.bits in (2, 4) and shape[-1] % per_word == 0:
        data = q.data
    else:
        return as_matrix(q.unpack(), stack, summed)

    blocks, groups = q.spec.block_shape(shape), Groups(q.spec, shape)
    last, inputs = summed[-1], math.prod(shape[axis] for axis in summed)
    runs = dict.fromkeys(range(len(shape)), 1)  # How many elements an entry will stand for.
    runs[last] = min(blocks[last] or shape[last], shape[last])
    group = runs[last] = runs[last] if len(summed) == 1 else math.gcd(runs[last], shape[last])
    if all(blocks[axis] is None for axis in summed):
        group, runs = inputs, runs | {axis: shape[axis] for axis in summed}
    if all(blocks[axis] is None for axis in free):
        runs |= {axis: shape[axis] for axis in free}

    def by_group(what: str, x: jax.Array) -> jax.Array:
        x = groups.conform(what, x)
        x = jnp.broadcast_to(x, groups.scale_shape or (1,) * len(shape))
        for axis, run in runs.items():
            times = min(blocks[axis] or shape[axis], shape[axis]) // run
            x = repeated(x, axis, times, -(-shape[axis] // run))
        return _merged(x, stack, summed, free)

    stack_shape = tuple(shape[axis] for axis in stack)
    return Matrix(
        _merged(data, stack, *((free, summed) if by_output else (summed, free))),
        by_group("scale", q.scale),
        None if q.spec.symmetric else by_group("zero_point", q.zero_point).astype(jnp.int32),
        None
        if q.tensor_scale is None or isinstance(q, QArray)
        else jnp.broadcast_to(q.tensor_scale, (*stack_shape, 1, 1)),
        element.name,
        inputs,
        group,
        per_word,
        by_output,
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def compact(q: QArray, stack: Sequence[int], summed: Sequence[int]) -> Matrix:
    """`as_matrix`, in as few bytes as the CPU's kernels can read."""
    m = as_matrix(q, stack, summed)
    if q.tensor_scale is not None:
        m = dataclasses.replace(m, tensor_scale=jnp.broadcast_to(q.tensor_scale, (*m.stack, 1, 1)))
    return in_words(dataclasses.replace(m, scale=pack_scale(m.scale, m.tensor_scale, q.spec)))


@jax.jit
def in_words(m: Matrix) -> Matrix:
    """The layout of files, and the CPU's: int32 words, in which the outputs are neighbours."""
    m = _recoded(m, signed=m.zero_point is None)
    codes = m.data.mT if m.by_output else m.data
    if not words.fits_words(m.element):
        return dataclasses.replace(m, data=codes, by_output=False)
    per_word = words.WORD_BITS // words.field_bits(m.element)
    data = words.to_words(codes, m.element)
    return dataclasses.replace(m, data=data, per_word=per_word, by_output=False)


@functools.partial(jax.jit, static_argnames="narrow")
def by_output(m: Matrix, narrow: bool) -> Matrix:
    """The layout for matrix units: a row of codes for each output, in 4 bits each if `narrow`."""
    m = _recoded(m, signed=True)
    codes = m.data if m.by_output else m.data.mT
    if narrow and m.element.bits <= 4:
        codes = codes.astype(_NIBBLES.get(codes.dtype.name, codes.dtype))
    return dataclasses.replace(m, data=codes, by_output=True)


def _recoded(m: Matrix, signed: bool) -> Matrix:
    """One code an element, and packed zero points. With zero points, either sign will do."""
    codes, old = m.codes(), m.element
    if m.zero_point is None or old.bits > 8:
        return dataclasses.replace(m, data=codes, per_word=1)
    new = FORMATS[f"{'int' if signed else 'uint'}{old.bits}"]
    codes, zero_point = jax.tree.map(
        lambda x: (x.astype(jnp.int32) + int(new.min - old.min)).astype(new.dtype),
        (codes, m.widened().zero_point),
    )
    zero_point = pack_codes(zero_point, Spec(new.name))
    return dataclasses.replace(m, data=codes, zero_point=zero_point, format=new.name, per_word=1)


def _merged(x: jax.Array, stack: Sequence[int], *parts: Sequence[int]) -> jax.Array:
    lengths = [math.prod(x.shape[axis] for axis in part) for part in parts]
    moved = x.transpose([*stack, *(axis for part in parts for axis in part)])
    return moved.reshape(*moved.shape[: len(stack)], *lengths)
