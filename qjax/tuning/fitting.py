"""One layer's statistics, and the weight that follows from them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve

from qjax.tuning.covariances import added, whole
from qjax.tuning.layouts import Layout
from qjax.tuning.rounding import Grid, factored, round_matrix

# Shares of a covariance's diagonal that are added to it.
_INPUT_DAMPING, _OUTPUT_DAMPING, _RIDGE = 0.02, 0.4, 0.3
_LARGEST_FACTOR = 16


class Statistics(NamedTuple):
    """Sums over the rows x of a layer's quantized inputs. Each has the layout's batch axis."""

    weighted: jax.Array  # The upper half of x'x, times how much the row matters.
    plain: jax.Array  # The upper half of x'x.
    missing: jax.Array  # x' times what the output lacks of the float model's.
    rows: jax.Array  # How many matter at all.


def no_statistics(layout: Layout) -> Statistics:
    batch, out, inputs = layout.shape
    shapes = [(batch, inputs, inputs)] * 2 + [(batch, inputs, out), (batch,)]
    return Statistics(*(jnp.zeros(shape, jnp.float32) for shape in shapes))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def add_batch(
    layout: Layout,
    total: Statistics,
    weight: jax.Array,
    importance: jax.Array | None,
    operands: list[list[Any]],
    residuals: list[jax.Array],
) -> Statistics:
    """`operands` and the `residuals` that the result is added to are in float, then quantized."""
    exact, x = map(layout.inputs, operands)
    # Rows this far apart are not the same token: a router has decided otherwise.
    matches = jnp.square(exact - x).sum(-1) <= jnp.square(x).sum(-1) / 4
    missing = (exact - x) @ weight.mT
    if residuals:
        missing += layout.outputs(jnp.subtract(*residuals), operands[1])
    weighted = x if importance is None else x * importance[..., None]
    return Statistics(
        added(total.weighted, x, weighted),
        added(total.plain, x, x),
        total.missing + x.mT @ jnp.where(matches[..., None], missing, 0),
        total.rows + (weighted != 0).any(-1).sum(-1, dtype=jnp.float32),
    )


@jax.jit
def input_factors(weights: list[jax.Array], statistics: Statistics) -> jax.Array:
    """For weights with the same inputs: the factors f with the least sum(c / f^2) * sum(w^2 f^2).

    The first sum is the cost of errors of one step, and the second sets the size of the steps.
    """
    rows = jnp.maximum(statistics.rows[0], 1)
    order, factor = factored(_unit(_damped(statistics.weighted[0], _INPUT_DAMPING, rows)))
    costs = jnp.square(jnp.diagonal(factor))[jnp.argsort(order)]
    squares = jnp.square(jnp.concatenate(weights, 1)[0])
    sizes = jnp.nan_to_num(squares / squares.mean(1, keepdims=True)).mean(0) + 1e-4
    logs = jnp.log(costs / sizes) / 4
    return jnp.clip(jnp.exp(logs - logs.mean()), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


@functools.partial(jax.jit, static_argnums=0)
def fit(
    grid: Grid,
    weight: jax.Array,
    statistics: Statistics,
    of_outputs: jax.Array | None,
    factors: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The rounded `weight * factors` (batch, out, in), and its ranges (batch, out, groups, 2)."""

    def one(weight: jax.Array, own: Statistics, of_outputs: jax.Array | None) -> tuple:
        rows = jnp.maximum(own.rows, 1)
        # A ridge regression first makes up for the errors of the layers before this one.
        target = weight.T + cho_solve(cho_factor(_damped(own.plain, _RIDGE, rows)), own.missing)
        if of_outputs is not None:
            of_outputs = _damped(of_outputs, _OUTPUT_DAMPING, rows)
        of_inputs = _damped(own.weighted, _INPUT_DAMPING, rows) / jnp.outer(factors, factors)
        values, ranges = round_matrix(
            target * factors[:, None], _unit(of_inputs), _unit(of_outputs), grid
        )
        return values.T, ranges.T

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(weight, statistics, of_outputs)


def _damped(covariance: jax.Array, share: float, rows: jax.Array) -> jax.Array:
    """Positive definite, and the closer to the identity, the fewer rows it was found from."""
    doubt = covariance.shape[-1] / rows
    diagonal = jnp.diagonal(covariance, axis1=-2, axis2=-1)
    floor = jnp.where(diagonal.any(), diagonal.mean() * (1e-3 + (doubt / 4) ** 2), 1)
    more = share * (1 + 4 * doubt) * diagonal + floor
    return whole(covariance) + jnp.vectorize(jnp.diag, signature="(n)->(n,n)")(more)


def _unit(covariance: Any) -> Any:
    return None if covariance is None else covariance / covariance.max()
