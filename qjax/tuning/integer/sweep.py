"""Going through a graph with all batches, in float and in codes side by side."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.integer import derivation, ops
from qjax.integer.graph import Node, Quantization
from qjax.integer.grid import Grid
from qjax.integer.learned import Ranges, weights_key
from qjax.integer.lifting import Lifted
from qjax.integer.signals import Signal
from qjax.numerics.ranges import usable
from qjax.tuning.integer import regression
from qjax.tuning.integer.editing import Editor


class Batch(NamedTuple):
    lifted: Lifted  # Batches of one shape share it.
    inputs: Sequence[Any]


def real_inputs(lifted: Lifted, inputs: Sequence[Any]) -> dict[str, jax.Array]:
    """By name. What holds no data, such as NaN, becomes zero."""
    reals = (x.astype(jnp.float32) for x in inputs)
    named = zip(lifted.graph.inputs, reals, strict=True)
    return {port.name: jnp.where(usable(x), x, 0) for port, x in named}


def real_tensors(
    lifted: Lifted, params: Mapping[str, ops.Params], inputs: Sequence[Any]
) -> dict[str, jax.Array]:
    """Every tensor of the float model, by name."""
    tensors = real_inputs(lifted, inputs)
    for node in lifted.graph.nodes:
        reals = [tensors[name] for name in node.inputs]
        tensors[node.name] = node.op.real(params.get(node.name, {}), *reals)
    return tensors


def round_layers(
    editor: Editor, batches: Sequence[Batch], known: Ranges, track: Callable[..., Iterable[Any]]
) -> dict[str, jax.Array]:
    """Fits each layer in turn to the codes that reach it. Returns the new ranges of weights."""
    graphs = {lifted for lifted, _ in batches}
    numbers = {lifted: _params_and_grids(lifted, editor.state, known) for lifted in graphs}
    first, ranges, known = batches[0].lifted, {}, jax.device_get(known)
    shipped = {
        name: _unstretched(numbers[first][0][name] | first.learned.calibrated(name, known))
        for name in first.learned.weights
    }
    walks = [_walk(batch, *numbers[batch.lifted], shipped) for batch in batches]
    for _ in track(range(len(shipped)), "Fitting layers"):
        (node, *_), (site, *_), inputs = zip(*map(next, walks), strict=True)
        layer, params = editor.layers.get(node.name), jax.device_get(shipped[node.name])
        if not layer or params["weights"][..., 0].size > regression.MAX_TERMS:
            continue
        leaves = editor.leaves_of(node.name)
        has_bias = layer.with_bias(leaves, params["bias"] + 1) is not None
        fit = regression.fit(node.op, params, site, inputs, has_bias)
        if fit and (new := layer.with_weights(leaves, fit.weights)):
            editor.keep(leaves := layer.with_bias(new, fit.bias) or new)
            shipped[node.name] = params | layer.params(leaves) | {"limit": fit.limit}
            ranges[weights_key(node.name)] = jax.device_put(np.stack([-fit.limit, fit.limit], -1))
    return ranges


def _unstretched(params: ops.Params) -> ops.Params:
    """The params of a layer whose learned steps have just been calibrated."""
    return params | {"stretch": np.zeros_like(params["limit"])}


def _params_and_grids(lifted: Lifted, state: Sequence[Any], known: Ranges) -> tuple[Any, Any]:
    def both(state: Sequence[Any], known: Ranges) -> tuple[Any, Any]:
        params = derivation.evaluate_params(lifted, state)
        return params, derivation.grids_for(lifted, params, known)

    return jax.jit(both)(state, known)


def _walk(
    batch: Batch,
    params: Mapping[str, ops.Params],
    grids: Mapping[str, Grid],
    shipped: Mapping[str, ops.Params],
) -> Iterator[tuple[Node, ops.Site, Signal]]:
    """Stops before each layer in `shipped`, and goes on with the params that it then finds there.

    The real values are those of the float model, which the codes should come near.
    """
    graph, numbers = batch.lifted.graph, Quantization(grids, {})
    reals = real_inputs(*batch)
    tensors = {name: Signal(x, grids[name].quantize(x)) for name, x in reals.items()}
    readers = collections.Counter(name for node in graph.nodes for name in node.inputs)
    for node in graph.nodes:
        inputs, site = [tensors[name] for name in node.inputs], numbers.site(node)
        if node.name in shipped:
            yield node, site, inputs[0]
        own = params.get(node.name, {})
        tensors[node.name] = _step(node.op, own, shipped.get(node.name, own), site, inputs)
        readers.subtract(node.inputs)
        tensors = {name: x for name, x in tensors.items() if readers[name]}


@functools.partial(jax.jit, static_argnums=0)
def _step(
    op: ops.Op, params: ops.Params, shipped: ops.Params, site: ops.Site, inputs: Sequence[Signal]
) -> Signal:
    site = ops.Site(site.inputs, site.output, op.derive(shipped, site))
    reals, codes = [x.real for x in inputs], [x.codes for x in inputs]
    return Signal(op.real(params, *reals), op.integer(site, *codes))  # type: ignore[arg-type]
