"""Rounding a matrix so that later elements make up for the errors of earlier ones.

The error E of a weight costs trace(E' H E G), for the covariances H of the layer's inputs and G
of the gradients at its outputs. With G = 1 this is GPTQ (Frantar et al., 2022). Using G as well
follows YAQA (Tseng et al., 2025), here between a few slices of the outputs.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from qjax.numerics import Spec, scale_and_zero_point
from qjax.numerics.grid import snap

_SLICES = 16  # Outputs are rounded in this many turns.
_PANEL = 32  # Inputs whose errors are passed on in one matmul.
_CLIPS = np.array(list(itertools.product((1, 0.92, 0.84, 0.76), repeat=2)), np.float32)


class Grid(NamedTuple):
    """The inputs come in runs of `run`, each cut into groups of `size` that share a range."""

    spec: Spec
    run: int
    size: int

    def groups(self, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        """The group of each input, and the inputs of each group. A short one repeats its last."""
        runs, place = np.divmod(np.arange(inputs), self.run)
        group = runs * -(-self.run // self.size) + place // self.size
        first = np.flatnonzero(place % self.size == 0)
        last = np.append(first[1:], inputs) - 1
        return group, np.minimum(first[:, None] + np.arange(self.size), last[:, None])

    def steps(self, ranges: jax.Array) -> jax.Array:
        """Scales and zero points, stacked."""
        scale, zero_point = scale_and_zero_point(ranges[0], ranges[1], self.spec)
        return jnp.stack([scale, zero_point.astype(jnp.float32)])

    def nearest(self, x: jax.Array, steps: jax.Array) -> jax.Array:
        return snap(x / steps[0], self.spec, None if self.spec.symmetric else steps[1]) * steps[0]


def round_matrix(
    weight: jax.Array, of_inputs: jax.Array, of_outputs: jax.Array | None, grid: Grid
) -> tuple[jax.Array, jax.Array]:
    """The rounded weight (in, out), and its ranges (2, groups, out).

    Args:
      of_inputs: H, positive definite.
      of_outputs: the blocks on the diagonal of G. The last may reach past the outputs.
    """
    order, factor = factored(of_inputs)
    pivots = jnp.diagonal(factor)
    costs = jnp.square(pivots)[jnp.argsort(order)]

    def rounded(target: jax.Array) -> tuple[jax.Array, jax.Array]:
        ranges = _clipped_ranges(target, costs, grid)
        return _in_order(target, order, (factor / pivots).T, grid.steps(ranges), grid), ranges

    if of_outputs is None:
        return rounded(weight)

    (inputs, outputs), (blocks, size, _) = weight.shape, of_outputs.shape
    width = -(-size // _SLICES)
    extra = -size % width
    padded = jnp.pad(weight, [(0, 0), (0, blocks * size - outputs)]).reshape(inputs, blocks, size)
    turns, sides = jax.vmap(factored)(of_outputs)
    padded = jnp.pad(jnp.take_along_axis(padded, turns[None], 2), [(0, 0), (0, 0), (0, extra)])
    sides = jnp.pad(sides, [(0, 0), (0, extra), (0, extra)])
    sides += jnp.diag(np.float32(np.arange(size + extra) >= size))[None]

    def one_slice(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, tuple]:
        side = lax.dynamic_slice_in_dim(sides, start, width, 2)
        corner = lax.dynamic_slice_in_dim(side, start, width, 1)
        owed = solve_triangular(corner, (errors @ side).mT, trans=1).transpose(2, 0, 1)
        own = lax.dynamic_slice_in_dim(padded, start, width, 2)
        values, ranges = rounded((own + owed).reshape(inputs, -1))
        values = values.reshape(own.shape)
        errors = lax.dynamic_update_slice_in_dim(errors, (own - values).swapaxes(0, 1), start, 2)
        return errors, (values, ranges.reshape(-1, blocks, width))

    def restored(slices: jax.Array) -> jax.Array:
        whole = jnp.moveaxis(slices, 0, 2).reshape(-1, blocks, size + extra)
        whole = jnp.take_along_axis(whole, jnp.argsort(turns)[None], 2)
        return whole.reshape(len(whole), -1)[:, :outputs]

    start = jnp.zeros((blocks, inputs, size + extra), jnp.float32)
    values, ranges = lax.scan(one_slice, start, jnp.arange(0, size, width))[1]
    return restored(values), restored(ranges).reshape(2, -1, outputs)


def factored(covariance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The channels from the largest down, and in that order the upper R with R R' = covariance."""
    rising = jnp.argsort(jnp.diagonal(covariance))
    return rising[::-1], jnp.linalg.cholesky(covariance[rising][:, rising])[::-1, ::-1]


def _clipped_ranges(weight: jax.Array, costs: jax.Array, grid: Grid) -> jax.Array:
    """For each group, the range with the least error that other inputs cannot make up for."""
    _, members = grid.groups(len(weight))
    is_repeat = np.diff(members, prepend=-1) == 0
    weight, costs = weight[members], jnp.where(is_repeat, 0, costs[members])
    full = jnp.stack([jnp.minimum(weight.min(1), 0), jnp.maximum(weight.max(1), 0)])

    def loss(clips: jax.Array) -> jax.Array:
        steps = grid.steps(full * clips[:, None, None])[:, :, None]
        return jnp.einsum("gi,gio->go", costs, jnp.square(grid.nearest(weight, steps) - weight))

    clips = jnp.asarray(_CLIPS)
    return full * jnp.moveaxis(clips[lax.map(loss, clips).argmin(0)], -1, 0)


def _in_order(
    weight: jax.Array, order: jax.Array, shares: jax.Array, steps: jax.Array, grid: Grid
) -> jax.Array:
    """Rounds input by input. Input i takes on `shares[i, j]` of the error of each earlier j."""
    (inputs, outputs), extra = weight.shape, -len(weight) % _PANEL
    padded = jnp.pad(order, (0, extra)).reshape(-1, _PANEL)
    shares = jnp.pad(shares, (0, extra)).reshape(len(padded), _PANEL, -1)
    group, steps = jnp.asarray(grid.groups(inputs)[0]), steps.swapaxes(0, 1)

    def one_row(errors: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
        index, own, target, share, its_steps = row
        value = grid.nearest(target + share @ errors, its_steps)
        return lax.dynamic_update_index_in_dim(errors, own - value, index, 0), value

    def one_panel(errors: jax.Array, panel: tuple) -> tuple[jax.Array, jax.Array]:
        start, rows, share = panel
        own, within = weight[rows], lax.dynamic_slice_in_dim(share, start, _PANEL, 1)
        each = (jnp.arange(_PANEL), own, own + share @ errors, within, steps[group[rows]])
        new, values = lax.scan(one_row, jnp.zeros_like(own), each)
        return lax.dynamic_update_slice_in_dim(errors, new, start, 0), values

    errors = jnp.zeros((inputs + extra, outputs), jnp.float32)
    _, values = lax.scan(one_panel, errors, (jnp.arange(0, inputs, _PANEL), padded, shares))
    return values.reshape(-1, outputs)[jnp.argsort(order)]
