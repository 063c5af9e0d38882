"""Running a model through its quantization: values from the integer ops, derivatives from their
float meaning. What train mode adds, such as live batch norm, runs as the user wrote it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax.integer import learning, ops
from qjax.integer.derivation import derive, evaluate_params, soundness
from qjax.integer.graph import Node, Quantization
from qjax.integer.grid import Grid
from qjax.integer.learned import Ranges, weights_key
from qjax.integer.lifting import Lifted
from qjax.integer.schedule import Step
from qjax.integer.signals import Signal, on_grid, or_nan
from qjax.numerics import ranges
from qjax.numerics.exact import straight_through
from qjax.tracing.pointwise import cast
from qjax.tracing.program import Evaluator, Program, Value


class Simulation:
    """One call of a model. Without ranges it runs in float, as calibration does.

    Attributes:
      result: what the program returns: the model's output, and the state that it changed.
      observed: the range that each of the graph's `range_names` had before it was rounded.
        For a learned range it is where calibration puts it, or in training where it should move.
    """

    def __init__(
        self,
        lifted: Lifted,
        program: Program,
        steps: Sequence[Step],
        state: Sequence[jax.Array],
        inputs: Sequence[jax.Array],
        known: Ranges | None,
    ) -> None:
        self.observed: dict[str, jax.Array] = {}
        self._known, self._learned, self._bits = known, lifted.learned, lifted.graph.bits
        self._numbers: Quantization | None
        self._params, self._numbers = (
            (evaluate_params(lifted, state), None)
            if known is None
            else derive(lifted, state, known)
        )
        self._stretches = {} if known is None else lifted.learned.stretches(state)
        self._float = Evaluator(zip(program.state, state, strict=True))
        self._signals: dict[Value, Signal] = {}
        for port, value, x in zip(lifted.graph.inputs, program.inputs, inputs, strict=True):
            x = x.astype(jnp.float32)
            # One mask value or NaN would otherwise spread to the ranges of all later tensors.
            clean = jnp.where(ranges.usable(x), x, 0) if known is None else x
            self._assign(value, self._round(port.name, clean))
            self._observe(port.name, x)
        for node in lifted.graph.nodes:
            if isinstance(node.op, ops.Weighted) and node.name in lifted.learned.weights:
                key, params = weights_key(node.name), self._params[node.name]
                self.observed[key] = known[key] if known else node.op.best_range(params)
        for step in steps:
            self._assign(step.output, self._run_step(step))
        output, changes = jax.tree.map(self._float, program.result)
        # Codes cannot hold NaN, and a run that has diverged must not look healthy.
        sound = jnp.all(jnp.array([*soundness(self._params, self._stretches).values()], bool))
        sound &= lifted.graph.are_in_range(inputs)
        self.result: Any = jax.tree.map(functools.partial(or_nan, sound), output), changes

    def _assign(self, value: Value, signal: Signal) -> None:
        self._signals[value] = signal
        self._float.known[value] = cast(signal.real, value.dtype)

    def _run_step(self, step: Step) -> Signal:
        layer = step.layer
        tensors = {
            layer.inputs[twin]: self._signals.get(value)
            or Signal(self._float(value).astype(jnp.float32))
            for twin, value in step.inputs.items()
        }
        rounding = [n for n in layer.nodes if n.op.has_range and not isinstance(n.op, ops.Rescale)]
        main = rounding[-1] if step.is_live and rounding else None
        position = layer.nodes.index(main) if main else len(layer.nodes)
        for node in layer.nodes[:position]:
            tensors[node.name] = self._run_node(node, [tensors[name] for name in node.inputs])
        if not step.is_live:
            return tensors[layer.tensor]

        if main and step.product and self._numbers:
            site, x = self._numbers.site(main), tensors[main.inputs[0]]
            product = _unfolded(main.op, self._params[main.name], site, x)
            for node in layer.nodes[position + 1 :]:
                product = node.op.real({}, product)
            self._float.known[step.product] = product.astype(step.product.dtype)
        y = self._float(step.output).astype(jnp.float32)
        signal, last = self._round(main.name, y) if main else Signal(y), layer.nodes[-1:]
        narrows = main and isinstance(last[0].op, ops.Rescale)
        return self._run_node(last[0], [signal]) if narrows else signal

    def _run_node(self, node: Node, inputs: Sequence[Signal]) -> Signal:
        params, reals = self._params.get(node.name, {}), [signal.real for signal in inputs]
        if self._numbers and all(signal.codes is not None for signal in inputs):
            site, stretch = self._numbers.site(node), self._stretches.get(node.name)
            signal, y = _simulate(node.op, params, site, inputs, stretch)
            if node.op.has_range:
                self._observe(node.name, y)
            return signal
        if self._numbers:
            params = node.op.rounded(params, self._numbers.site(node))
        y = node.op.real(params, *reals)
        return self._round(node.name, y) if node.op.has_range else Signal(y)

    def _round(self, name: str, y: jax.Array) -> Signal:
        self._observe(name, y)
        if not self._numbers:
            return Signal(y)
        return _quantize(y, self._numbers.grids[name], self._stretches.get(name))

    def _observe(self, name: str, y: jax.Array) -> None:
        y = lax.stop_gradient(y)
        if name not in self._learned.activations:
            self.observed[name] = _extremes(y)
        elif self._known is None:
            self.observed[name] = learning.activation_range(y, self._bits[name])
        else:
            stored, stretch = self._known[name], self._stretches[name]
            self.observed[name] = learning.range_to_follow(y, stored, stretch)


# These are jitted so that equal layers are traced, differentiated and lowered once.


@functools.partial(jax.jit, static_argnums=0)
def _simulate(
    op: ops.Op,
    params: ops.Params,
    site: ops.Site,
    inputs: Sequence[Signal],
    stretch: jax.Array | None,
) -> tuple[Signal, jax.Array]:
    """The output, and its value before rounding."""
    y, codes = op.simulate(params, site, [x.real for x in inputs], [x.codes for x in inputs])  # type: ignore[misc]
    if op.has_range:
        return on_grid(y, codes, site.output, stretch), lax.stop_gradient(y)
    return Signal(straight_through(site.output.dequantize(codes), y), codes), lax.stop_gradient(y)


@functools.partial(jax.jit, static_argnums=0)
def _unfolded(op: ops.Weighted, params: ops.Params, site: ops.Site, x: Signal) -> jax.Array:
    return op.unfolded(params, site, x)


@jax.jit
def _quantize(y: jax.Array, grid: Grid, stretch: jax.Array | None) -> Signal:
    return on_grid(y, grid.quantize(y), grid, stretch)


@jax.jit
def _extremes(y: jax.Array) -> jax.Array:
    return jnp.stack(ranges.min_max(y))
