"""Rows of activations times a `Matrix`, in plain XLA.

Dequantizing a whole matrix costs ten times a float product with one row. These ways avoid it.
Each takes [rows, K] and a widened matrix, and returns [rows, N] in float32.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from qjax.kernels.weights import words
from qjax.kernels.weights.matrix import Matrix
from qjax.numerics.formats import Codebook

# Inputs that one unrolled expression covers: more save memory traffic, and take longer to compile.
_WORD_RUN, _CODE_RUN, _SHORTEST_RUN = 32, 16, 8
# Elements of a tile. With few rows it must stay in the cache; with many, it must pay for a pass
# over the activations.
_SMALL_TILE, _LARGE_TILE, _MANY_ROWS = 2**18, 2**20, 64
_FEWEST_TILES, _TILE_STEP = 4, 16


def dot(x: jax.Array, m: Matrix, transposed: bool = False) -> jax.Array:
    """By way of the whole float matrix. `transposed` takes [rows, N] to [rows, K]."""
    numbers = (((1,), (int(m.by_output != transposed),)), ((), ()))

    def times(x: jax.Array, weights: jax.Array) -> jax.Array:
        return lax.dot_general(x, weights.astype(x.dtype), numbers, None, jnp.float32)

    if m.by_output and m.per_word > 1 and m.group % m.per_word == 0 and not transposed:
        # Interleaving the codes of a word along the last axis would not vectorize.
        planes = [times(x[:, i :: m.per_word], m.plane(i)) for i in range(m.per_word)]
        return functools.reduce(lax.add, planes)
    return times(x, m.dequantized())


def run_length(m: Matrix) -> int | None:
    """How many inputs `unrolled` takes at once, if it can take this matrix."""
    longest = _WORD_RUN if m.per_word > 1 else _CODE_RUN
    if m.element.bits == 4 and not m.element.is_integer:
        # With more lookups in it, or with a short last word, the loop stays scalar.
        longest = math.gcd(_SHORTEST_RUN, m.inputs)
    ends = [len(m.data) * m.per_word, *[m.group] * (m.group < m.inputs)]
    run = math.gcd(longest, *ends)
    return None if m.by_output or run < (m.per_word if m.per_word > 1 else _SHORTEST_RUN) else run


def unrolled(x: jax.Array, m: Matrix, run: int) -> jax.Array:
    """For a few rows on a CPU: one loop along the outputs decodes, multiplies and adds.

    The sum over a run is written out. XLA would store the operand of a reduction.
    """
    m = dataclasses.replace(m, inputs=len(m.data) * m.per_word)  # The last word may be short.
    bits, runs = words.field_bits(m.element), m.inputs // run
    data = m.data.reshape(runs, run // m.per_word, m.outputs)
    x = jnp.pad(x.astype(jnp.float32), [(0, 0), (0, m.inputs - x.shape[1])]).reshape(-1, runs, run)
    columns, factors = [], []
    for word in range(run // m.per_word):
        for shift in range(0, m.per_word * bits, bits):
            if m.per_word > 1 or isinstance(m.element, Codebook):
                column, factor = words.scaled_values(data[:, word], shift, m.element)
            else:
                column, factor = m.element.decode(data[:, word]), 1.0
            columns.append(column[None])
            factors.append(1 / factor)
    sums = _chained_sum([x[:, :, i, None] for i in range(run)])  # In this order, zeros cancel.
    # Behind the barrier, these are computed once and not for each output.
    scaled, sums = lax.optimization_barrier((x * jnp.array([[factors]], jnp.float32), sums))
    total = _chained_sum([column * scaled[:, :, i, None] for i, column in enumerate(columns)])
    # XLA stores the quotients by this. Fused into the loop, unpacking or slicing would slow it.
    one = jnp.where(jnp.isnan(m.scale), m.scale, 1)
    if m.zero_point is not None:
        total -= sums * m.by_run(m.zero_point.astype(jnp.float32) / one, run)[None]
    total *= m.by_run(m.scale / one, run)[None]
    return jnp.einsum("mr,mrn->mn", jnp.ones(total.shape[:2], jnp.float32), total)


def by_tiles(x: jax.Array, m: Matrix, transposed: bool = False) -> jax.Array:
    """For more rows on a CPU: a loop dequantizes some outputs at a time, into the cache."""
    x, rows = x.astype(jnp.float32), len(x)
    elements = _LARGE_TILE if rows >= _MANY_ROWS else _SMALL_TILE
    width = min(max(elements // m.inputs, 4 * _TILE_STEP), m.outputs // _FEWEST_TILES)
    width -= width % _TILE_STEP
    if not width:
        return dot(x, m, transposed)
    whole = m.outputs - m.outputs % width

    def add_tile(y: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        tile = m.select(lambda array, axis: lax.dynamic_slice_in_dim(array, start, size, axis))
        if transposed:
            return y + dot(lax.dynamic_slice_in_dim(x, start, size, 1), tile, True)
        return lax.dynamic_update_slice_in_dim(y, dot(x, tile), start, 1)

    y = jnp.zeros_like(x, shape=(rows, m.inputs if transposed else m.outputs))
    y = lax.fori_loop(0, whole // width, lambda i, y: add_tile(y, i * width, width), y)
    return add_tile(y, whole, m.outputs - whole) if whole < m.outputs else y


def reduced(x: jax.Array, m: Matrix) -> jax.Array:
    """For one row on a GPU, where XLA fuses the decoding into a reduction."""
    terms = m.dequantized() * (x if m.by_output else x.T).astype(jnp.float32)
    return terms.sum(int(m.by_output))[None]


def by_groups(x: jax.Array, m: Matrix) -> jax.Array:
    """For some rows on an accelerator: XLA fuses the codes' conversion into a batched matmul."""
    x = x.reshape(len(x), -1, m.group)
    steps = m.steps().astype(x.dtype)
    steps = (steps.T if m.by_output else steps).reshape(-1, m.group, m.outputs)
    sums = jnp.einsum("mgk,gkn->gmn", x, steps, preferred_element_type=jnp.float32)
    return (sums * m.scale[:, None]).sum(0)


def _chained_sum(terms: list[jax.Array]) -> jax.Array:
    """A few chains of multiply-adds, which a processor overlaps."""
    chains = [terms[start : start + _SHORTEST_RUN] for start in range(0, len(terms), _SHORTEST_RUN)]
    return functools.reduce(lax.add, [functools.reduce(lax.add, chain) for chain in chains])
