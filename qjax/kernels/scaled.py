"""The product of two quantized arrays: on their 8-bit codes, wherever the scales factor out."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax.kernels.contraction import Contraction
from qjax.kernels.int8 import for_tensor_cores, pinned
from qjax.kernels.sharding import gathered, is_local, sharded_like
from qjax.numerics import QArray, Spec, dequantize

_MAX_INT32_TERMS = 2**31 // 128**2 - 1


def scaled_dot(
    lhs: QArray, rhs: QArray, dimension_numbers: Any, dtype: Any, out_sharding: Any = None
) -> jax.Array:
    axes = Contraction.of(dimension_numbers, lhs, rhs)
    if not runs_on_codes(lhs.spec, rhs.spec, axes):
        a, b = dequantize(lhs, dtype), dequantize(rhs, dtype)
        return lax.dot_general(a, b, axes.numbers, out_sharding=out_sharding)
    # bfloat16 has the range of float32, and a matmul that writes it moves half as many bytes.
    in_float = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    sum_type = jnp.int32 if lhs.spec.element.is_integer else in_float
    sums = _sums(_eight_bits(lhs), _eight_bits(rhs), axes, sum_type, out_sharding)
    first, second = (
        sharded_like(axes.along_result(side, q.scale), sums) for side, q in enumerate((lhs, rhs))
    )
    return (sums.astype(jnp.float32) * first * second).astype(dtype)


def runs_on_codes(lhs: Spec, rhs: Spec, axes: Contraction) -> bool:
    """Whether both fit int8 or both are FP8, with scales that are constant along the sum."""
    specs = lhs, rhs
    integers = all(s.element.is_integer and s.symmetric and s.qmax <= 127 for s in specs)
    return (
        (integers or all(s.format in ("e4m3", "e5m2") for s in specs))
        and bool(axes.summed[0])
        and all(factors_out(spec, axes, side) for side, spec in enumerate(specs))
    )


def factors_out(spec: Spec, axes: Contraction, side: int) -> bool:
    sharing = spec.block_shape((1,) * axes.ranks[side])
    return spec.block_size is None and all(sharing[axis] is None for axis in axes.summed[side])


def _eight_bits(q: QArray) -> jax.Array:
    return q.codes.astype(jnp.int8) if q.spec.element.is_integer else q.codes


def _sums(a: jax.Array, b: jax.Array, axes: Contraction, dtype: Any, sharding: Any) -> jax.Array:
    lengths = [a.shape[axis] for axis in axes.summed[0]]
    if dtype == jnp.int32 and math.prod(lengths) > _MAX_INT32_TERMS:
        # A weight's gradient sums over all tokens, which may overflow int32.
        halved = (own[lengths.index(max(lengths))] for own in axes.summed)
        even, odd = (
            _sums(x, y, axes, dtype, sharding).astype(jnp.float32)
            for x, y in zip(*map(_halves, (a, b), halved), strict=True)
        )
        return even + odd

    def dot(a: jax.Array, b: jax.Array, axes: Contraction = axes) -> jax.Array:
        return lax.dot_general(a, b, axes.numbers, None, dtype, out_sharding=sharding)

    def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        if dtype != jnp.int32:
            return dot(a.astype(jnp.float32), b.astype(jnp.float32))
        # XLA leaves its int8 kernel, and widens both sides, for one row or a transposed left side.
        a, by_rows = axes.arranged(0, a), functools.partial(dot, axes=axes.after_arranging(0))
        if math.prod(a.shape[axis] for axis in axes.in_result(0)) == 1:
            twice = lax.optimization_barrier(jnp.stack([a, a]))
            return lax.optimization_barrier(jax.vmap(by_rows, (0, None))(twice, b))[0]
        return by_rows(pinned(a) if is_local(jax.typeof(a)) else a, b)

    def on_cuda(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (for_tensor_cores(axes.arranged(*pair), len(lengths)) for pair in enumerate((a, b)))
        return dot(a, b, axes.after_arranging(0).after_arranging(1))

    return lax.platform_dependent(a, b, cpu=on_cpu, cuda=on_cuda, default=dot)


def _halves(x: jax.Array, axis: int) -> list[jax.Array]:
    """The even and the odd indices, which unlike two slices leave each shard where it is."""
    if jax.typeof(x).sharding.shard_shape(x.shape)[axis] % 2 or x.shape[axis] % 2:
        x = jnp.pad(gathered(x), [(0, n % 2 * (i == axis)) for i, n in enumerate(x.shape)])
    pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
    return [lax.index_in_dim(pairs, index, axis + 1, keepdims=False) for index in range(2)]
