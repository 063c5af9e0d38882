"""Rounding weights so that their errors cancel in a layer's output, anew in each training step.

As in GPTQ (Frantar et al., 2022), each weight makes up for the errors of those before it, by shares
that calibration takes from the covariance of the layer's inputs. The bias takes the mean error.
Only the inputs of one block help each other, which keeps the loop short.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.integer.grid import Grid
from qjax.kernels.windows import grouped, ungrouped
from qjax.numerics.exact import divide

_BLOCK = 64
# Errors and shares are counted in `_PARTS`, up to `_MOST` of them. Any device multiplies such whole
# numbers exactly, and a block's sum fits float32 in any order, so all give the same codes.
_PARTS, _MOST = 2**6, 2**8
_ORDER, _MEAN = -2, -1  # The rows that follow a block's shares.


def stored_shape(groups: int, terms: int) -> tuple[int, ...]:
    blocks, size = _blocks(terms)
    return groups, blocks, size + 2, size, 2


def stored(shares: np.ndarray, order: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A layer's feedback, as ranges of no width: it is then saved and restored with the others.

    Args:
      shares: [group, block, turn, earlier turn], what the one takes of the other's error.
      order: [group, block, turn], which of the block's inputs is rounded.
      mean: [group, block, turn], of that input.
    """
    rows = np.concatenate([shares, order[..., None, :], mean[..., None, :]], -2)
    return np.stack([rows, rows], -1, dtype=np.float32)


def round_weights(
    scaled: jax.Array, feedback: jax.Array, ends: tuple[int, int], grid: Grid
) -> tuple[jax.Array, jax.Array]:
    """The codes of weights that come in steps, and by channel what their sums lack on average.

    `ends` are the lowest and the top code, and `grid` is that of the layer's input.
    """
    weights, mean_unit = grouped(scaled, len(feedback)), 2.0**grid.bits / _MOST
    shares = _whole(feedback[..., :_ORDER, :, 0] * _PARTS)
    # Sorted twice, the order is a permutation even if the user has averaged the model's state.
    turn_of = feedback[..., _ORDER, :, :1].argsort(2)
    mean = _whole(divide(feedback[..., _MEAN, :, 0], grid.scale * mean_unit))

    def turn(errors: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        index, wanted, own_shares = now
        codes = jnp.clip(jnp.rint(wanted + _weighted(own_shares, errors) * _PARTS**-2), *ends)
        return errors.at[:, :, index].set(_whole((wanted - codes) * _PARTS)), codes.astype(jnp.int8)

    rows = jnp.take_along_axis(in_blocks(weights), turn_of.argsort(2), 2)
    turns = jnp.arange(rows.shape[2]), jnp.moveaxis(rows, 2, 0), jnp.moveaxis(shares, 2, 0)
    errors, codes = lax.scan(turn, jnp.zeros_like(rows), turns)
    codes = jnp.take_along_axis(jnp.moveaxis(codes, 0, 2), turn_of, 2)
    codes = codes.reshape(len(weights), -1, weights.shape[-1])[:, : weights.shape[1]]
    lacking = _weighted(mean, errors).astype(jnp.int32).sum(1).ravel()
    return ungrouped(codes, scaled.shape), lacking.astype(jnp.float32) * (mean_unit / _PARTS)


def in_blocks(x: jax.Array) -> jax.Array:
    """From [group, input, column] to [group, block, input, column]. Zeros fill the last block."""
    groups, terms, columns = x.shape
    blocks, size = _blocks(terms)
    x = jnp.pad(x, [(0, 0), (0, blocks * size - terms), (0, 0)])
    return x.reshape(groups, blocks, size, columns)


def _blocks(terms: int) -> tuple[int, int]:
    count = math.ceil(terms / _BLOCK)
    return count, math.ceil(terms / count)


def _weighted(factors: jax.Array, errors: jax.Array) -> jax.Array:
    return jnp.einsum("gbi,gbio->gbo", factors, errors, precision="highest")


def _whole(x: jax.Array) -> jax.Array:
    return jnp.rint(jnp.clip(x, -_MOST, _MOST))
