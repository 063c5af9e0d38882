"""How much each layer with weights, quantized alone, changes a model's output."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from qjax.recipe.mixing import Cost, Trial, path_of
from qjax.recipe.rules import PRODUCTS
from qjax.reporting.gating import Gated
from qjax.reporting.statistics import compare
from qjax.wrapping.engines import ForIntegers, Ranges
from qjax.wrapping.subject import Prepared


def measure(batches: Sequence[Prepared], stored: Ranges, by_layer: bool) -> Trial:
    """Batches of one shape share one program."""
    programs: dict[Any, tuple[Gated, Any, dict[str, int], np.ndarray]] = {}
    noise: dict[str | None, float] = collections.defaultdict(float)
    for call, state, inputs in batches:
        key = call, *((x.shape, x.dtype) for x in inputs)
        if key not in programs:
            model = Gated(call, state, inputs, stored)
            paths = np.array([*map(path_of, model.switches)], object)
            run = jax.jit(functools.partial(model.run, probe=False))
            programs[key] = model, run, _sizes(model), paths
        model, run, sizes, paths = programs[key]
        arrays = jax.device_put((state, inputs, model.ranges))
        in_float, _ = run(arrays, np.zeros(paths.shape, bool))
        if not in_float:
            raise ValueError("The model returns no floating-point array to measure the error on.")
        for path in (None, *(sizes if by_layer else ())):
            outputs, _ = run(arrays, (paths == path) | (path is None))
            noise[path] += float(compare(in_float, outputs)[0][1])
    layers = {path: Cost(size, noise[path]) for path, size in sizes.items()}
    whole = Cost(model.findings.bytes_after, noise[None])
    return Trial(whole, layers, model.engine.layers, _input_bits(model))


def _sizes(model: Gated) -> dict[str, int]:
    """By path, the bytes of each product with quantized weights."""
    sizes: dict[str, int] = collections.defaultdict(int)
    for layer in model.findings.layers:
        has_weights = any(tensor.role == "weights" for tensor in layer.tensors)
        if has_weights and model.engine.layers.get(layer.name) in PRODUCTS:
            sizes[path_of(layer.name)] += layer.bytes_after
    return sizes


def _input_bits(model: Gated) -> dict[str, int]:
    if not isinstance(model.engine, ForIntegers):
        return {}
    graph = model.engine.lifted.graph
    bits = graph.bits
    return {node.name: bits[x] for node in graph.nodes for x in node.inputs[:1]}
