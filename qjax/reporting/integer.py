"""The ops of an integer-only model, before and after it is converted."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax import files
from qjax.integer import ops
from qjax.integer.derivation import derive
from qjax.integer.graph import Graph, Node
from qjax.integer.grid import Grid, activation_spec
from qjax.integer.lifting import Lifted
from qjax.integer.model import IntegerModel
from qjax.integer.ops.base import along_channels
from qjax.numerics import Spec
from qjax.reporting.records import Findings, Layer, Tensor
from qjax.reporting.sizes import Parameters, array_bytes, scale_bits
from qjax.reporting.statistics import Gates, LayerSums, TensorSums, energies, only_if, tensor_sums
from qjax.tracing.program import Value
from qjax.wrapping.engines import Ranges

_GRID_BYTES = scale_bits(activation_spec(8), 1) // 8
# With weights and scales, these are the constants from which a runtime works out all others.
_STORED = ("bias", "entries", "codes", "exponentials")


def describe(model: IntegerModel) -> Findings:
    layers = _layers(model.graph, model.numbers.constants, lambda name: None)
    inexact = {}
    for suffix in files.WRITABLE:
        with contextlib.suppress(ModuleNotFoundError):  # A format whose extra is not installed.
            inexact[suffix] = files.inexact(model, suffix)
    return Findings(layers, (), None, sum(layer.bytes_after for layer in layers), inexact=inexact)


class GatedIntegers:
    """An op that is on takes codes and runs in integers. All on, they are what ships."""

    def __init__(
        self, lifted: Lifted, state: Sequence[Any], ranges: Ranges, parameters: Parameters
    ) -> None:
        self._lifted, graph = lifted, lifted.graph
        rounding = [node.name for node in graph.nodes if _rounds(node.op)]
        self.stacks: dict[str, tuple[int, ...]] = dict.fromkeys(
            [port.name for port in graph.inputs] + rounding, ()
        )
        numbers = jax.eval_shape(lambda: derive(lifted, state, ranges)[1])
        layers = _layers(graph, numbers.constants, lambda n: parameters.claim(self._leaves(n)))
        after = sum(layer.bytes_after for layer in layers)
        self.findings = Findings(layers, (), parameters.total, after)

    def run(
        self, state: Sequence[Any], inputs: Sequence[Any], ranges: Ranges, gates: Gates, probe: Any
    ) -> tuple[Any, dict[str, LayerSums]]:
        params, numbers = derive(self._lifted, state, ranges)
        graph, values, sums = self._lifted.graph, {}, {}
        for port, x in zip(graph.inputs, inputs, strict=True):
            values[port.name], sums[port.name] = _run_input(
                x.astype(jnp.float32), numbers.grids[port.name], gates[port.name], probe
            )
        for node in graph.nodes:
            own, xs = params.get(node.name, {}), [values[name] for name in node.inputs]
            if node.name in gates:
                values[node.name], sums[node.name] = _run_op(
                    node.op, own, numbers.site(node), xs, gates[node.name], probe
                )
            else:
                values[node.name] = node.op.real(own, *xs)
        return [values[port.name] for port in graph.outputs], sums

    def _leaves(self, name: str) -> set[int]:
        """The state that a node's params are made from."""
        leaves: set[int] = set()

        def resolve(value: Value) -> jax.Array:
            leaves.update(value.leaves)
            return jnp.zeros(value.shape, value.dtype)

        if make := self._lifted.params.get(name):
            jax.eval_shape(lambda: make(resolve))
        return leaves


def _rounds(op: ops.Op) -> bool:
    return op.has_range or not op.keeps_grid or isinstance(op, ops.Weighted)


def _output(bits: int) -> Tensor:
    return Tensor("output", f"int{bits}", static=True)


def _weight_spec(op: ops.Weighted) -> Spec:
    return Spec(f"int{op.top_code.bit_length() + 1}", axis=-1, narrow=op.narrow)


def _layers(
    graph: Graph, constants: Mapping[str, ops.Constants], before: Callable[[str], int | None]
) -> tuple[Layer, ...]:
    def layer(node: Node) -> Layer:
        own, tensors = constants.get(node.name, {}), [_output(node.bits)]
        after = sum(array_bytes(own[key]) for key in _STORED if key in own)
        after += _GRID_BYTES * node.op.has_range
        if isinstance(node.op, ops.Weighted):
            spec, shape = _weight_spec(node.op), own["weights"].shape
            scales = own["weight_scale"].size if "weight_scale" in own else shape[-1]
            after += math.ceil((own["weights"].size * spec.element.bits) / 8)
            after += scale_bits(spec, scales) // 8
            by = "channel" if scales == shape[-1] else "tensor"
            tensors.insert(0, Tensor("weights", spec.format, by))
        return Layer(node.name, ops.name_of(node.op), tuple(tensors), before(node.name), after)

    ports = (
        Layer(p.name, "input", (_output(p.bits),), before(p.name), _GRID_BYTES)
        for p in graph.inputs
    )
    return (*ports, *map(layer, graph.nodes))


def _on_grid(y: jax.Array, rounded: jax.Array, grid: Grid) -> dict[str, TensorSums]:
    return {"output": tensor_sums(y, rounded, grid.spec, *grid)}


@jax.jit
def _run_input(x: jax.Array, grid: Grid, gate: jax.Array, probe: Any) -> tuple[jax.Array, Any]:
    def sums(x: jax.Array, rounded: jax.Array) -> LayerSums:
        return LayerSums(energies(x, rounded), _on_grid(x, rounded, grid))

    rounded = grid.dequantize(grid.quantize(x))
    return jnp.where(gate, rounded, x), only_if(probe, sums, x, rounded)


@functools.partial(jax.jit, static_argnums=0)  # Equal layers are traced once.
def _run_op(
    op: ops.Op, params: ops.Params, site: ops.Site, xs: list[jax.Array], gate: jax.Array, probe: Any
) -> tuple[jax.Array, LayerSums]:
    def sums(in_float: jax.Array, y: jax.Array, rounded: jax.Array) -> LayerSums:
        tensors = _on_grid(y, rounded, site.output)
        if isinstance(op, ops.Weighted):
            tensors["weights"] = _weight_sums(op, params, site)
        return LayerSums(energies(in_float, rounded), tensors)

    codes = [grid.quantize(x) for grid, x in zip(site.inputs, xs, strict=True)]
    reals = [grid.dequantize(x) for grid, x in zip(site.inputs, codes, strict=True)]
    y, result = op.simulate(params, site, reals, codes)
    in_float, rounded = op.real(params, *xs), site.output.dequantize(result)
    return jnp.where(gate, rounded, in_float), only_if(probe, sums, in_float, y, rounded)


def _weight_sums(op: ops.Weighted, params: ops.Params, site: ops.Site) -> TensorSums:
    """Of the weights with any batch norm folded in, which are what the codes stand for."""
    weights, constants = params["weights"], site.constants
    weights = weights * along_channels(params["gain"], weights) if "gain" in params else weights
    factor = constants["numerator"] / constants["divisor"]
    scale = factor * site.output.scale / site.inputs[0].scale
    rounded = op.rounded(params, site)["weights"]
    return tensor_sums(weights, rounded, _weight_spec(op), scale, jnp.zeros((), jnp.int32))
