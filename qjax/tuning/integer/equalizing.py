"""Scaling the channels of narrow activations to like sizes, since they all share one step.

A layer's output channel is multiplied, and the next layer's weights for it are divided, which a
ReLU in between does not mind. Nagel et al., "Data-Free Quantization Through Weight Equalization
and Bias Correction" (2019), do so by the weights. Here the data decide.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.integer import derivation, learning, ops
from qjax.integer.graph import Node
from qjax.integer.lifting import Lifted
from qjax.tuning.integer.editing import Editor
from qjax.tuning.integer.sweep import Batch, real_tensors

_PASSED = ops.Reshape | ops.MaxPool | ops.ScaledSum
_MAX_FACTOR = 8
_SAMPLE = 2**12  # Values of each channel.


def equalize(editor: Editor, batches: Sequence[Batch]) -> None:
    count = max(_SAMPLE // len(batches), 1)
    sampler = functools.cache(lambda lifted: jax.jit(functools.partial(_samples, lifted, count)))
    samples = jax.device_get([sampler(lifted)(editor.state, inputs) for lifted, inputs in batches])
    graph = batches[0].lifted.graph
    for first, *_, second in _paths(batches[0].lifted):
        found = [each.get(first.name) for each in samples]
        if {first.name, second.name} <= editor.layers.keys() and all(x is not None for x in found):
            ends = _channel_ranges(np.concatenate(found, 1), graph.bits[second.inputs[0]])
            _balance(editor, first, second, np.ptp(np.asarray(ends), axis=1))


def _balance(editor: Editor, first: Node, second: Node, sizes: np.ndarray) -> None:
    if not sizes.any() or not np.isfinite(sizes).all():
        return
    before, after = editor.layers[first.name], editor.layers[second.name]
    leaves = editor.leaves_of(second.name)
    weights = after.params(leaves)["weights"]
    # A channel that shrank would pass values that a ReLU6 has cut off so far.
    has_top = _bounds(first)[1] is not None
    common = sizes.max() if has_top else np.median(sizes[sizes > 0])
    factors = np.clip(common / np.where(sizes > 0, sizes, common), 1 / _MAX_FACTOR, _MAX_FACTOR)
    inputs, outputs = weights.shape[-2:]
    if inputs > 1:  # Its weights for different channels share a step too, so go half way.
        factors = np.sqrt(factors)
    by_group = np.resize(factors, max(inputs, len(factors))).reshape(-1, inputs)
    divided = weights / np.repeat(by_group.T, outputs // len(by_group), 1)
    scaled = before.scaled(editor.leaves_of(first.name), factors)
    if scaled and (compensated := after.with_weights(leaves, divided)):
        editor.keep(scaled | compensated)


def _paths(lifted: Lifted) -> Iterator[list[Node]]:
    """From a layer to the one that alone reads its output, in few bits, past pools and reshapes."""
    graph, bits, readers = lifted.graph, lifted.graph.bits, collections.defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    outputs = {port.name for port in graph.outputs}
    for node in graph.nodes:
        path, (low, high) = [node], _bounds(node)
        if not isinstance(node.op, ops.Conv | ops.Dense) or low or (high is not None and high <= 0):
            continue
        while path[-1].name not in outputs and len(readers[path[-1].name]) == 1:
            path.append(last := readers[path[-1].name][0])
            if isinstance(last.op, ops.Conv | ops.Dense) and bits[last.inputs[0]] < 8:
                yield path
            if not isinstance(last.op, _PASSED) or any(_bounds(last)):
                break


def _samples(
    lifted: Lifted, count: int, state: Sequence[Any], inputs: Sequence[Any]
) -> dict[str, jax.Array]:
    """[channel, value] at the end of each path that keeps channels apart, by its first layer."""
    params = derivation.evaluate_params(lifted, state)
    tensors, samples = real_tensors(lifted, params, inputs), {}
    for first, *between, second in _paths(lifted):
        channels, x = tensors[first.name].shape[-1], tensors[second.inputs[0]]
        pools = [node for node in between if not isinstance(node.op, ops.Reshape)]
        is_grouped = params[second.name]["weights"].shape[-2] < x.shape[-1]
        if any(tensors[node.inputs[0]].shape[-1] % channels for node in (*pools, second)):
            continue
        if is_grouped and x.shape[-1] != channels:
            continue
        some = jax.vmap(lambda y: learning.sample(y, count))(x.reshape(-1, channels).T)
        for node in pools:  # A bias on the way would not be scaled.
            some = jnp.where(jnp.any(params.get(node.name, {}).get("bias", 0)), 0, some)
        samples[first.name] = some
    return samples


@functools.partial(jax.jit, static_argnums=1)
def _channel_ranges(samples: jax.Array, bits: int) -> jax.Array:
    return jax.vmap(lambda y: learning.activation_range(y, bits))(samples)


def _bounds(node: Node) -> tuple[float | None, float | None]:
    return node.op.bounds if isinstance(node.op, ops.Accumulating) else (None, None)
