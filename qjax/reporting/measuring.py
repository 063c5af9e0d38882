"""Running a model in float, quantized, and with each layer quantized alone, in one program."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from qjax.reporting.records import Findings, Layer
from qjax.reporting.statistics import LayerSums, decibels, energies, figures
from qjax.wrapping.engines import Ranges

Gates = Mapping[str, jax.Array]


class Gated(Protocol):
    """A model whose layers can be switched between float and quantized as it runs.

    Attributes:
      findings: what is known without running it. A stack of layers is a single one here.
      stacks: for each layer that rounds, the lengths of the scans over layers that it is in.
    """

    findings: Findings
    stacks: dict[str, tuple[int, ...]]

    def run(
        self, state: Sequence[Any], inputs: Sequence[Any], ranges: Ranges, gates: Gates, probe: Any
    ) -> tuple[Any, dict[str, LayerSums]]:
        """The output, and the sums by layer, which are zeros unless `probe` is true."""


def measure(model: Gated, state: Sequence[Any], inputs: Sequence[Any], ranges: Ranges) -> Findings:
    sizes = [math.prod(stack) for stack in model.stacks.values()]
    starts = dict(zip(model.stacks, np.cumsum([0, *sizes]).tolist(), strict=False))

    @jax.jit
    def program(arrays: Any, switches: jax.Array, probe: jax.Array) -> tuple[list[jax.Array], Any]:
        gates = {
            name: switches[starts[name] : starts[name] + size].reshape(stack)
            for (name, stack), size in zip(model.stacks.items(), sizes, strict=True)
        }
        state, inputs, ranges = arrays
        output, sums = model.run(state, inputs, ranges, gates, probe)
        leaves = jax.tree.leaves(output)
        return [y for y in leaves if jnp.issubdtype(y.dtype, jnp.floating)], sums

    arrays, positions = jax.device_put((state, inputs, ranges)), np.arange(sum(sizes))
    in_float, _ = program(arrays, np.zeros(positions.shape, bool), np.False_)
    quantized, sums = program(arrays, np.ones(positions.shape, bool), np.True_)
    whole, non_finite = _compare(in_float, quantized)
    sums = jax.device_get(sums)

    def measured(layer: Layer, index: tuple[int, ...], offset: int) -> Layer:
        own = jax.tree.map(lambda x: x[index], sums[layer.name])
        alone, _ = program(arrays, positions == starts[layer.name] + offset, np.False_)
        tensors = tuple(
            dataclasses.replace(tensor, figures=figures(own.tensors[tensor.role], tensor.static))
            for tensor in layer.tensors
        )
        count = math.prod(model.stacks[layer.name])
        return Layer(
            layer.name + "".join(f"[{i}]" for i in index),
            layer.kind,
            tensors,
            layer.bytes_before and layer.bytes_before // count,
            layer.bytes_after // count,
            decibels(own.energies),
            decibels(_compare(in_float, alone)[0]),
            layer.gradients,
        )

    layers = [
        measured(layer, index, offset) if layer.name in model.stacks else layer
        for layer in model.findings.layers
        for offset, index in enumerate(np.ndindex(model.stacks.get(layer.name, ())))
    ]
    return dataclasses.replace(
        model.findings,
        layers=tuple(layers),
        output_snr_db=decibels(whole),
        non_finite_outputs=int(non_finite),
    )


@jax.jit
def _compare(reference: list[jax.Array], outputs: list[jax.Array]) -> tuple[Any, Any]:
    total = sum(map(energies, reference, outputs), jnp.zeros(2, jnp.float32))
    return total, sum(jnp.sum(~jnp.isfinite(y)) for y in outputs)
