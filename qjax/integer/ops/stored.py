"""Ops whose outputs are stored codes. Their param `values` sets their range."""

import dataclasses

import jax
import jax.numpy as jnp

from qjax.integer.ops.base import Constants, Op, Params, Site
from qjax.kernels.sharding import gathered


@dataclasses.dataclass(frozen=True)
class Constant(Op):
    """No inputs; its output is the constant `codes`."""

    has_range = False

    def span(self, params: Params) -> jax.Array:
        return jnp.stack([params["values"].min(), params["values"].max()])

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return params["values"]

    def derive(self, params: Params, site: Site) -> Constants:
        return {"codes": site.output.quantize(params["values"])}

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        return site.constants["codes"]


@dataclasses.dataclass(frozen=True)
class Lookup(Constant):
    """For each int32 index, that row of the int8 `codes`: an embedding."""

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        return _rows(params["values"], xs[0].astype(jnp.int32))

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        return _rows(site.constants["codes"], codes[0])


def _rows(table: jax.Array, index: jax.Array) -> jax.Array:
    sharding = jax.typeof(index).sharding
    return (
        gathered(jnp.asarray(table))
        .at[index]
        .get(mode="clip", out_sharding=sharding if any(sharding.spec) else None)
    )
