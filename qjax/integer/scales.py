"""Choosing a grid for each tensor, so that every op of the graph is portable."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from qjax.integer.graph import Graph, Node
from qjax.integer.grid import Grid, activation_spec
from qjax.integer.ops import Binary, Concat, Lookup, Mul
from qjax.numerics import scale_and_zero_point
from qjax.numerics.exact import ceil_power_of_two, divide

# For a tensor that was all zeros. It must neither coarsen its neighbours nor clip its first values.
_UNUSED_SCALE = 2.0**-16
# Products of scales must stay normal float32 numbers.
_MIN_SCALE = 2.0**-100
_WIDE_UNUSED_SCALE = 2.0**-24
# An int16 grid can afford room for values beyond those that calibration saw.
_WIDE_HEADROOM = 1.25


class Groups:
    """The sets of tensors that share a grid."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}

    def of(self, name: str) -> str:
        while (parent := self._parents.get(name, name)) != name:
            self._parents[name] = self._parents.get(parent, parent)
            name = parent
        return name

    def join(self, name: str, others: Sequence[str]) -> None:
        for other in others:
            self._parents[self.of(other)] = self.of(name)


def grid_groups(graph: Graph) -> Groups:
    groups = Groups()
    for node in graph.nodes:
        groups.join(node.name, node.inputs if node.op.keeps_grid else ())
    return groups


def find_conflicts(graph: Graph) -> dict[str, tuple[Node, list[int]]]:
    """The nodes that need some inputs on a grid of their own, with the positions of those.

    A Mul may come back with its inputs swapped, which can spare it one.
    """
    uses = collections.Counter(name for node in graph.nodes for name in set(node.inputs))
    uses.update(port.name for port in graph.outputs)
    groups, conflicts = Groups(), {}

    # A concat widens the range of its inputs, which must not coarsen them for other readers.
    private = {port.name: uses[port.name] == 1 for port in graph.inputs}
    for node in graph.nodes:
        tied = list(node.inputs) if node.op.keeps_grid else []
        if (
            isinstance(node.op, Concat)
            and node.bits <= 16
            and len({groups.of(name) for name in tied}) > 1
        ):
            conflicts[node.name] = (node, [i for i, name in enumerate(tied) if not private[name]])
            tied = [name for name in tied if private[name]]
        groups.join(node.name, tied)
        private[node.name] = uses[node.name] == 1 and all(private[name] for name in tied)
        private[node.name] &= not isinstance(node.op, Lookup)  # Its width is that of weights.

    # Scales settle from the outputs backwards, and only one op can have the last word on each.
    settled: set[str] = set()
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Binary):
            continue
        settled.add(groups.of(node.name))
        taken = [i for i, name in enumerate(node.inputs) if groups.of(name) in settled]
        if isinstance(node.op, Mul):
            if taken == [0] and type(node.op) is Mul:
                node, taken = dataclasses.replace(node, inputs=node.inputs[::-1]), []
            taken = [0] if 0 in taken or len({*map(groups.of, node.inputs)}) == 1 else []
        settled.update(groups.of(name) for name in node.inputs)
        conflicts[node.name] = (node, taken)
    return conflicts


def choose_grids(graph: Graph, ranges: Mapping[str, jax.Array]) -> dict[str, Grid]:
    """Grids for a graph without conflicts, from a (low, high) for each tensor that has one."""
    groups, bits = grid_groups(graph), graph.bits
    members: dict[str, list[jax.Array]] = collections.defaultdict(list)
    for name in graph.tensor_names:
        members[groups.of(name)] += [ranges[name]] if name in ranges else []
    # Each group is worked out alone, not in one vector: XLA then compiles equal layers once.
    lows, scales = {}, {}
    for group, its_ranges in members.items():
        if bits[group] <= 8:
            lows[group], scales[group] = _cover(its_ranges, bits[group])

    binary = [
        (node.op, [groups.of(name) for name in (*node.inputs, node.name)])
        for node in graph.nodes
        if isinstance(node.op, Binary)
    ]
    for op, (a, b, out) in binary:
        scales[out] = jnp.maximum(scales[out], op.least_output_scale(scales[a], scales[b]))
    for op, (a, b, out) in reversed(binary):
        scales[a], scales[b] = op.portable_input_scales(scales[a], scales[b], scales[out])

    grids = {group: _grid(lows[group], scale, bits[group]) for group, scale in scales.items()}

    # The int16 grids come last: they follow those of their inputs, and constrain no other.
    for group, its_ranges in members.items():
        if bits[group] > 8:
            scale = _cover_wide(its_ranges) if bits[group] == 16 else jnp.float32(1)
            grids[group] = Grid(scale, jnp.int32(0), bits[group])
    for node in graph.nodes:
        inputs, group = [grids[groups.of(name)] for name in node.inputs], groups.of(node.name)
        if node.bits == 16 and (least := node.op.least_wide_scale(*inputs)) is not None:
            grids[group] = Grid(jnp.maximum(grids[group].scale, least), jnp.int32(0), 16)
    return {name: grids[groups.of(name)] for name in graph.tensor_names}


@functools.partial(jax.jit, static_argnums=1)
def _cover(ranges: Sequence[jax.Array], bits: int) -> tuple[jax.Array, jax.Array]:
    """The low end and the least scale of a grid that holds these ranges and zero."""
    # The barrier keeps XLA from folding constant ranges by other rules than traced ones.
    lows, highs = zip(*jax.lax.optimization_barrier(ranges), strict=True)
    low, high = jnp.min(jnp.stack(lows), initial=0), jnp.max(jnp.stack(highs), initial=0)
    scale, _ = scale_and_zero_point(low, high, activation_spec(bits))
    return low, jnp.where(low < high, jnp.maximum(scale, _MIN_SCALE), _UNUSED_SCALE)


@jax.jit
def _cover_wide(ranges: Sequence[jax.Array]) -> jax.Array:
    if not ranges:
        return jnp.float32(_MIN_SCALE)
    largest = jnp.abs(jnp.array(ranges)).max()
    scale = ceil_power_of_two(jnp.maximum(largest * (_WIDE_HEADROOM / 2**15), _MIN_SCALE))
    return jnp.where((largest > 0) & (largest < jnp.inf), scale, _WIDE_UNUSED_SCALE)


@functools.partial(jax.jit, static_argnums=2)
def _grid(low: jax.Array, scale: jax.Array, bits: int) -> Grid:
    spec = activation_spec(bits)
    zero_point = jnp.clip(spec.qmin + jnp.rint(divide(-low, scale)), spec.qmin, spec.qmax)
    return Grid(scale, zero_point.astype(jnp.int32), bits)
