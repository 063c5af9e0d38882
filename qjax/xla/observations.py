"""What the sites of a program report back, and how reports from loops and branches combine."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Observations(NamedTuple):
    """Pytrees by layer name. Repeats combine by their maximum in one, and add up in the other."""

    maxima: dict[str, Any]
    sums: dict[str, Any]

    def map(self, for_maxima: Callable[..., Any], for_sums: Callable[..., Any]) -> "Observations":
        return Observations(
            jax.tree.map(for_maxima, self.maxima), jax.tree.map(for_sums, self.sums)
        )

    def neutral(self) -> "Observations":
        """What changes nothing when combined with these, which may be mere shapes."""
        return self.map(
            lambda x: jnp.full(x.shape, -jnp.inf, x.dtype), lambda x: jnp.zeros(x.shape, x.dtype)
        )

    def over_steps(self) -> "Observations":
        return self.map(lambda x: x.max(0, initial=-jnp.inf), lambda x: x.sum(0))

    def over_devices(self, axes: frozenset[str]) -> "Observations":
        names = tuple(sorted(axes))
        return self.map(*(functools.partial(f, axis_name=names) for f in (lax.pmax, lax.psum)))


def combined(parts: Iterable[Observations]) -> Observations:
    total = Observations({}, {})
    for part in parts:
        for into, more, combine in zip(total, part, (jnp.maximum, jnp.add), strict=True):
            for name, value in more.items():
                into[name] = jax.tree.map(combine, into[name], value) if name in into else value
    return total
