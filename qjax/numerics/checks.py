"""Argument checks that several modules share."""

import difflib
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qjax.numerics.formats import Format


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Raise a ValueError that names the nearest choice, unless `value` is one of `choices`."""
    if isinstance(value, str) and value in choices:
        return
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(value)[:64].lower(), by_lower_case, n=1, cutoff=0.4)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    raise ValueError(f"Unknown {what} {value!r}.{hint} Choices: {', '.join(choices)}.")


def as_array(x: ArrayLike) -> jax.Array:
    """`jnp.asarray`, minus its microseconds when `x` is an array already."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def as_real(x: ArrayLike) -> jax.Array:
    """`x` as a floating-point array. Integers become float32."""
    x = as_array(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"Cannot quantize {x.dtype}: quantize the real and imaginary parts.")
    return x.astype(jnp.float32)


def as_scale(scale: ArrayLike, what: str = "scale") -> ArrayLike:
    """Check a scale held on the host. A JAX array may be traced, so its values are not read."""
    if isinstance(scale, jax.Array):
        return scale
    with np.errstate(over="ignore"):
        values = np.asarray(scale, np.float32)
    valid = (values >= np.finfo(np.float32).tiny) & (values < np.inf)
    if not valid.all():
        bad = np.asarray(scale)[~valid].flat[0]
        raise ValueError(f"{what} must be a positive, finite, normal float32; got {bad}.")
    return values


def as_zero_point(zero_point: ArrayLike, element: Format, what: str = "zero_point") -> ArrayLike:
    """Check a zero point held on the host, as `as_scale` does a scale."""
    if isinstance(zero_point, jax.Array):
        return zero_point
    values = np.asarray(zero_point)
    valid = (values >= element.min) & (values <= element.max) & (values == np.rint(values))
    if not valid.all():
        raise ValueError(
            f"{what} must be a whole number in {element.min}..{element.max} for {element.name}; "
            f"got {values[~valid].flat[0]}."
        )
    return values.astype(np.int32)
