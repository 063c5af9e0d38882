"""What calibration measures for weights with the method "gptq": how their inputs move together."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.integer import derivation, feedback, ops
from qjax.integer.learned import feedback_key
from qjax.integer.lifting import Lifted
from qjax.kernels.sharding import gathered, replicated
from qjax.numerics.exact import TINY
from qjax.numerics.ranges import usable
from qjax.tuning.integer.regression import error_shares
from qjax.tuning.integer.sweep import real_tensors

# Ten times GPTQ's usual damping: the inputs change in training, and the shares do not.
_DAMPING = 0.1
_FLOOR = 1e-4  # Of the mean square. Less variance than that is lost when inputs are rounded.
_SAMPLE = 2**24  # About as many of a batch's inputs count, each once for each sum that it is in.


def input_moments(
    lifted: Lifted, state: Sequence[Any], inputs: Sequence[Any]
) -> dict[str, jax.Array]:
    """For each block of inputs, with a one appended, the sum of x x' over the batch."""
    if not lifted.learned.with_gptq:
        return {}
    tensors = real_tensors(lifted, derivation.evaluate_params(lifted, state), inputs)
    sums = {}
    for node in lifted.graph.nodes:
        if isinstance(node.op, ops.Weighted) and node.name in lifted.learned.with_gptq:
            x, (groups, _) = gathered(tensors[node.inputs[0]]), lifted.learned.with_gptq[node.name]
            rows_of = functools.partial(node.op.rows, groups=groups)
            x = x[:: math.ceil(jax.eval_shape(rows_of, x).size / _SAMPLE)]
            rows = feedback.in_blocks(rows_of(jnp.where(usable(x), x, 0)).mT)
            rows = jnp.concatenate([rows, jnp.ones_like(rows[:, :, :1])], 2)
            products = jnp.matmul(rows, rows.mT, precision="highest")
            sums[feedback_key(node.name)] = replicated(products)
    return sums


def feedback_from(moments: Mapping[str, np.ndarray]) -> dict[str, jax.Array]:
    """From the totals of `input_moments`."""
    if unsound := [name for name, sums in moments.items() if not np.isfinite(sums).all()]:
        raise ValueError(f"The inputs are too large to square for {unsound[0]!r}. Check the data.")
    return {name: jax.device_put(_feedback(sums)) for name, sums in moments.items()}


def _feedback(sums: np.ndarray) -> np.ndarray:
    means = sums / sums[..., -1:, -1:]
    squares, mean = means[..., :-1, :-1], means[..., -1, :-1]
    covariance = squares - mean[..., None] * mean[..., None, :]
    damping = _DAMPING * covariance + _FLOOR * squares
    damping = damping.diagonal(0, -2, -1).mean(-1) + TINY
    # The sums were float32, so inputs that hardly vary may seem to have a negative variance.
    damping = np.maximum(damping, -2 * np.linalg.eigvalsh(covariance)[..., 0])[..., None, None]
    order = np.argsort(-covariance.diagonal(0, -2, -1), kind="stable")
    covariance = np.take_along_axis(covariance, order[..., None], -2)
    covariance = np.take_along_axis(covariance, order[..., None, :], -1)
    shares = error_shares(covariance + damping * np.eye(mean.shape[-1]))
    return feedback.stored(shares, order, np.take_along_axis(mean, order, -1))
