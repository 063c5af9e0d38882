"""From a lifted model's state and ranges to its params, grids and integer constants."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from qjax.integer import ops
from qjax.integer.graph import Quantization
from qjax.integer.grid import Grid
from qjax.integer.learned import Ranges
from qjax.integer.lifting import Lifted
from qjax.integer.scales import choose_grids
from qjax.kernels.sharding import gathered
from qjax.tracing.constants import RepeatableEvaluator


def evaluate_params(lifted: Lifted, state: Sequence[jax.Array]) -> dict[str, ops.Params]:
    # The barrier keeps XLA from folding constant state by other rules than traced state.
    resolve = RepeatableEvaluator(
        (value, lax.optimization_barrier(x) if jnp.issubdtype(x.dtype, jnp.floating) else x)
        for value, x in zip(lifted.program.state, state, strict=False)
    )
    return jax.tree.map(gathered, {name: make(resolve) for name, make in lifted.params.items()})


def grids_for(lifted: Lifted, params: Mapping[str, ops.Params], known: Ranges) -> dict[str, Grid]:
    spans = {name: known[name] for name in lifted.graph.range_names}
    spans |= dict.fromkeys(lifted.flags, jnp.arange(2.0))  # Calibration may have seen only one.
    for node in lifted.graph.nodes:
        if (span := node.op.span(params.get(node.name, {}))) is not None:
            spans[node.name] = span
    return choose_grids(lifted.graph, spans)


def derive(
    lifted: Lifted, state: Sequence[jax.Array], known: Ranges
) -> tuple[dict[str, ops.Params], Quantization]:
    """The params, and all grids and integer constants. Training and conversion get theirs here."""
    params, known = lifted.learned.apply(state, evaluate_params(lifted, state), known)
    frozen, known = lax.stop_gradient((params, known))
    bare = Quantization(grids_for(lifted, frozen, known), {})
    constants = {
        node.name: _derive(node.op, frozen.get(node.name, {}), bare.site(node))
        for node in lifted.graph.nodes
    }
    return params, Quantization(bare.grids, constants)


def soundness(params: Mapping[str, ops.Params], stretches: Ranges) -> dict[str, jax.Array]:
    """By node, whether its params and its learned step size can be used."""
    return {
        name: _are_sound({**params.get(name, {}), "output": stretches.get(name)})
        for name in (*params, *stretches)
    }


# These are jitted so that equal layers are traced and lowered once.


@functools.partial(jax.jit, static_argnums=0)
def _derive(op: ops.Op, params: ops.Params, site: ops.Site) -> ops.Constants:
    return op.derive(params, site)


@jax.jit
def _are_sound(params: ops.Params) -> jax.Array:
    """Whether all params are finite. Those of a table may be infinite, as a clip's bound is."""
    arrays = jax.tree.leaves(lax.stop_gradient(params))
    if "function" in params:
        return ~jnp.any(jnp.array([jnp.isnan(x).any() for x in arrays], bool))
    return jnp.isfinite(sum(map(jnp.sum, arrays)))
