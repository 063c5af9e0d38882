"""Running a model in float, quantized, and with each layer quantized alone, in one program."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from qjax.reporting.gating import Gated
from qjax.reporting.records import Findings, Layer
from qjax.reporting.statistics import compare, decibels, figures


def measure(model: Gated, state: list[Any], inputs: list[Any]) -> Findings:
    program, arrays = jax.jit(model.run), jax.device_put((state, inputs, model.ranges))
    positions = np.arange(len(model.switches))
    in_float, _ = program(arrays, np.zeros(positions.shape, bool), np.False_)
    quantized, sums = program(arrays, np.ones(positions.shape, bool), np.True_)
    whole, non_finite = compare(in_float, quantized)
    sums = jax.device_get(sums)

    def measured(layer: Layer, index: tuple[int, ...], offset: int) -> Layer:
        own = jax.tree.map(lambda x: x[index], sums[layer.name])
        switch = positions[model.switches == layer.name][offset]
        alone, _ = program(arrays, positions == switch, np.False_)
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
            decibels(compare(in_float, alone)[0]),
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
