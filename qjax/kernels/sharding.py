"""What an array's type says of its devices."""

import math
from typing import Any

import jax
import jax.numpy as jnp


def gathered(x: jax.Array, keep: int = 0) -> jax.Array:
    """Under explicit sharding, `x` whole on each device, but for its first `keep` axes."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec[keep:]):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*sharding.spec[:keep])))


def replicated(x: jax.Array) -> jax.Array:
    """`x` whole on each device, also where XLA would otherwise choose its sharding."""
    sharding = jax.typeof(x := gathered(x)).sharding
    return jax.lax.with_sharding_constraint(x, sharding) if sharding.mesh.auto_axes else x


def sharded_like(x: jax.Array, other: jax.Array) -> jax.Array:
    """Under explicit sharding, `x` split as `other` is, except where it broadcasts."""
    if not any(jax.typeof(x).sharding.spec):
        return x
    sharding = jax.typeof(other).sharding
    names = (name if size > 1 else None for name, size in zip(sharding.spec, x.shape, strict=False))
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*names)))


def reshaped(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`x.reshape`, which under explicit sharding keeps its first sharded axis and no other."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x.reshape(shape)
    shape = jax.eval_shape(lambda: jnp.empty(x.shape).reshape(shape)).shape
    # Attention puts an axis of length 1 before the batch.
    axis = next(axis for axis, name in enumerate(sharding.spec) if name)
    pieces = x.shape[axis] // sharding.shard_shape(x.shape)[axis]
    places = [
        (*[None] * place, sharding.spec[axis])
        for place, size in enumerate(shape)
        if math.prod(shape[:place]) == math.prod(x.shape[:axis]) and size % pieces == 0
    ]
    spec = places[0] if places else ()
    return jnp.reshape(x, shape, out_sharding=sharding.update(spec=jax.P(*spec)))


def explicit_sharding(x: jax.Array) -> Any:
    """What to pass as `out_sharding` for a result like `x`: None, unless its mesh is explicit."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def is_local(aval: Any) -> bool:
    """Whether its mesh leaves XLA nothing to partition: there is none, or a shard_map has it."""
    mesh = aval.sharding.mesh
    return all(size == 1 or name in mesh.manual_axes for name, size in mesh.shape.items())
