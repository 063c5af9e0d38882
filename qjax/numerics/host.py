"""Running NumPy code, for conventions that are defined in float64."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike


def on_host(
    fn: Callable[..., np.ndarray], result: jax.ShapeDtypeStruct, *args: ArrayLike
) -> jax.Array:
    """`fn(*args)` on NumPy arrays: at once if they are known, else through a callback."""

    def call(*values: ArrayLike) -> np.ndarray:
        return fn(*map(np.asarray, values))

    if not any(isinstance(arg, jax.core.Tracer) for arg in args):
        return jnp.asarray(call(*args))
    return jax.pure_callback(call, result, *lax.stop_gradient(args), vmap_method="sequential")


def round_away(x: np.ndarray) -> np.ndarray:
    """C's `round`: to nearest, ties away from zero, in the dtype of `x`."""
    fraction, whole = np.modf(x)
    return whole + np.trunc(2 * fraction)


def shift_away(x: np.ndarray, bits: int) -> np.ndarray:
    """Integers divided by `2**bits`, to nearest, ties away from zero."""
    return np.sign(x) * ((np.abs(x) + (1 << bits >> 1)) >> bits)


def high_product(a: np.ndarray | int, b: np.ndarray | int) -> np.ndarray:
    """The product of two numbers with 31 fractional bits, ties up. Arrays must be int64."""
    return np.asarray((a * b + 2**30) >> 31)
