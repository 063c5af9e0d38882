"""What the benchmark knows of a feature: its inputs, its goals, and how each library does it."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ON_CPU = jax.default_backend() == "cpu"
DTYPE = jnp.float32 if ON_CPU else jnp.bfloat16


class Call(NamedTuple):
    """Attributes:
    is_jax: whether `function` can be jitted. An outside runtime is timed as it is.
    bytes: the memory that such a runtime reports.
    options: for XLA's compiler.
    """

    function: Callable[..., Any]
    arguments: tuple = ()
    is_jax: bool = True
    bytes: int | None = None
    options: Mapping[str, Any] | None = None


class Feature(NamedTuple):
    """Attributes:
    build: from an input's numbers to the calls: "float" if there is one, "qjax", and the peers.
    inputs: the numbers by size, which `label` formats.
    goals: by size, the most that qjax may take: times float on a CPU, and seconds on an H100.
    eager: the sizes that also run op by op, where each op compiles anew for each size.
    is_default: otherwise it runs only with --all.
    """

    name: str
    build: Callable[..., dict[str, Call]]
    label: str
    inputs: Mapping[str, tuple]
    goals: Mapping[str, float] = {}
    eager: Collection[str] = ("small", "odd", "large")
    is_default: bool = True


def sizes(small: tuple, odd: tuple, large: tuple) -> dict[str, tuple]:
    """The fourth has ten times the first number of `large`."""
    return {"small": small, "odd": odd, "large": large, "tenfold": (10 * large[0], *large[1:])}


def normal(*shape: int, dtype: Any = jnp.float32, seed: int = 0) -> jax.Array:
    # A prime count of draws, repeated: drawing a billion would take longer than all the timing.
    draws = np.random.default_rng(seed).standard_normal(min(math.prod(shape), 1_000_003), "f4")
    return jax.device_put(np.resize(draws.astype(dtype), shape))
