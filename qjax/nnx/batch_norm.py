"""Batch statistics for the weights as they are rounded now.

Nagel et al., "Overcoming Oscillations in Quantization-Aware Training" (2022).
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from qjax.nnx.verbs import eval_twin, prepare_as_example
from qjax.nnx.wrapped import quantizer_of
from qjax.wrapping import calls
from qjax.wrapping.arguments import Arguments, each_batch


def reestimate_batch_norm(model: nnx.Module, batches: Iterable[Any], **options: Any) -> None:
    """Sets the statistics of a wrapped model's `nnx.BatchNorm`s to their means over `batches`.

    An integer model keeps its variances: they are part of its weights' scales, so new ones would
    round the weights anew. Nothing else changes.

    Args:
      batches: as for `calibrate`, each large enough to have statistics of its own.
      options: keyword arguments for every call, such as `train=True` if that runs batch norm.
    """
    own, twin = quantizer_of(model), eval_twin(model)
    names = ("mean",) if own.setup.recipe.target == "integer" else ("mean", "var")
    for _, norm in _norms(twin):
        norm.use_running_average, norm.momentum = False, 0.0
    variables = {(0, *path, n): getattr(norm, n) for path, norm in _norms(model) for n in names}
    if not variables:
        raise ValueError("The model has no nnx.BatchNorm.")

    means: dict[tuple[Any, ...], jax.Array] = {}
    seen = 0
    for batch in each_batch(batches):
        call, state, inputs = prepare_as_example(twin, None, Arguments.of(batch, **options))
        _, changes, _ = calls.run(call, calls.Mode(frozen=True), state, inputs, own.read())
        size = len(inputs[0])
        seen += size
        for path, new in changes:
            if size and path.parts in variables:
                old = means.get(path.parts, 0)
                means[path.parts] = old + (new[...] - old) * (size / seen)
        jax.block_until_ready(means)
    if not seen:
        raise ValueError("Got no batches. Was the iterator used up already?")
    if not means:
        raise ValueError(
            "No batch norm used the batch's statistics. If an argument selects the mode, pass "
            "its training value, such as train=True."
        )
    if not all(jnp.isfinite(mean).all() for mean in means.values()):
        raise ValueError("The statistics hold NaN or infinity. Check data and weights.")
    for key, mean in means.items():
        variables[key][...] = mean


def _norms(model: nnx.Module) -> list[tuple[Any, nnx.BatchNorm]]:
    return [
        (p, module) for p, module in nnx.iter_modules(model) if isinstance(module, nnx.BatchNorm)
    ]
