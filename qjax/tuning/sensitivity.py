"""How much each row and each output channel of a layer matters to the model's output.

A random gradient is passed back from the output. Its covariance is the curvature of the distance
to the float model: the KL divergence for a language model's logits, and else the squared error.
"""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.tracing.program import Value
from qjax.tuning.covariances import added
from qjax.tuning.layouts import Layout
from qjax.tuning.plans import Plan, Use, is_lookup
from qjax.tuning.stages import Stage

# The covariances of all layers' outputs are held at once. Past this, they are cut into blocks.
_BUDGET_BYTES = 2**30
_LARGEST_BLOCK = 4096
# A layer that widens more, as a vocabulary's head does, has outputs that barely interact.
_MOST_OUTPUTS_PER_INPUT = 8


@dataclasses.dataclass
class Sensitivity:
    """Of one use, with sums over all batches."""

    block: int  # How many outputs have a joint covariance. 0 for none.
    rows: list[np.ndarray | None] = dataclasses.field(default_factory=list)  # For each batch.
    covariance: jax.Array | None = None  # The upper half of (batch, blocks, block, block).


def sensitivities(uses: Sequence[Use], weights: Sequence[Sequence[int]]) -> list[Sensitivity]:
    """Empty ones, one for each use."""
    tables = {n for each in weights if any(is_lookup(uses[n]) for n in each) for n in each}
    shapes = [use.layout.shape for use in uses]
    joint = [
        number not in tables and 1 < out <= _MOST_OUTPUTS_PER_INPUT * inputs
        for number, (_, out, inputs) in enumerate(shapes)
    ]

    def blocks(limit: int) -> list[int]:
        return [
            -(-out // -(-out // limit)) * on for (_, out, _), on in zip(shapes, joint, strict=True)
        ]

    def size(limit: int) -> int:
        return sum(4 * s[0] * s[1] * block for s, block in zip(shapes, blocks(limit), strict=True))

    limit = _LARGEST_BLOCK
    while limit > 2 and size(limit) > _BUDGET_BYTES:
        limit //= 2
    return [
        Sensitivity(use.layout.shape[2] if is_lookup(use) else block)
        for use, block in zip(uses, blocks(limit), strict=True)
    ]


def measure(plan: Plan, arrays: dict[Value, Any], seed: int, into: Sequence[Sensitivity]) -> None:
    """Adds one batch. `arrays` starts with its inputs."""
    for stage in (*(stage for pair in plan.stages for stage in pair), plan.last):
        stage.run(plan.state, arrays)
    gradients = _probes({value: arrays[value] for value in plan.outputs}, plan.vocabularies, seed)

    def pull_back(stage: Stage) -> None:
        try:
            stage.pull_back(plan.state, arrays, gradients)
        except (ValueError, NotImplementedError) as error:  # From a while loop, or a callback.
            reason = str(error).partition("\n")[0]
            warnings.warn(f"GPTQ is less accurate without gradients: {reason}", stacklevel=2)

    pull_back(plan.last)
    for use, (before, product), total in reversed(
        [*zip(plan.uses, plan.stages, into, strict=True)]
    ):
        rows = None
        if use.result in gradients:
            operands = [arrays[value] for value in use.operands]
            rows, total.covariance = _add(
                use.layout, total.block, gradients[use.result], operands, total.covariance
            )
        total.rows.append(None if rows is None else np.asarray(rows))
        pull_back(product)
        pull_back(before)


def _probes(outputs: Mapping[Value, Any], vocabularies: frozenset[int], seed: int) -> dict:
    floats = {v: y for v, y in outputs.items() if jnp.issubdtype(v.dtype, jnp.floating)}
    logits = {v: y for v, y in floats.items() if _are_logits(v, vocabularies)}
    return {
        value: _probe(y, seed, number, bool(logits))
        for number, (value, y) in enumerate((logits or floats).items())
    }


def _are_logits(value: Value, vocabularies: frozenset[int]) -> bool:
    return bool(value.shape) and value.shape[-1] in vocabularies


@functools.partial(jax.jit, static_argnums=3)
def _probe(y: jax.Array, seed: int, number: int, are_logits: bool) -> jax.Array:
    key = jax.random.fold_in(jax.random.key(seed), number)
    words = jax.random.bits(key, (-(-y.size // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)[None]) & 1
    signs = (1 - 2 * bits.astype(jnp.float32)).ravel()[: y.size].reshape(y.shape)
    if not are_logits:
        return jnp.where(jnp.isfinite(y), signs, 0).astype(y.dtype)
    shares = jax.nn.softmax(y.astype(jnp.float32))
    signs *= jnp.sqrt(shares)
    return (signs - shares * signs.sum(-1, keepdims=True)).astype(y.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def _add(
    layout: Layout, block: int, gradient: jax.Array, operands: list[Any], total: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    g = layout.outputs(gradient, operands)
    rows = jnp.square(g).sum(-1)
    if not block:
        return rows, None
    g = jnp.pad(g, [(0, 0), (0, 0), (0, -g.shape[2] % block)])
    g = g.reshape(*g.shape[:2], -1, block).swapaxes(1, 2)
    return rows, added(total, g, g)
