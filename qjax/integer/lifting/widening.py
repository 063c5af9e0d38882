"""Which ops compute in 16 bits, and which tensors are int32 indices.

An op reads and writes the same kind of codes. Where two kinds meet, a Rescale goes between them.
"""

import dataclasses

import jax.numpy as jnp

from qjax.integer import ops
from qjax.integer.graph import Graph, Node
from qjax.integer.lifting.builder import Builder, Layer, MakeParams
from qjax.integer.lifting.widths import kind_of
from qjax.integer.scales import grid_groups


def widen(builder: Builder, graph: Graph) -> None:
    """Changes the builder's nodes, and notes the width of each input."""
    _Widening(builder, graph).run()


class _Widening:
    def __init__(self, builder: Builder, graph: Graph) -> None:
        self.builder, self.groups = builder, grid_groups(graph)
        self.renamed: dict[str, str] = {}
        self.bits: dict[str, int] = {}
        self.rows: dict[str, int] = {}  # For a group of indices, how many values they can have.
        for node in graph.nodes:
            if node.name in builder.lookups:
                group, count = self.groups.of(node.inputs[0]), builder.lookups[node.name]
                self.rows[group] = min(count, self.rows.get(group, count))

        # The groups that a rule wants in 16 bits, and those that are read so by rule or by need.
        self.asked: set[str] = set()
        if builder.recipe.input_width("output", "output").bits == 16:
            self.asked.update(self.groups.of(port.name) for port in graph.outputs)
        self.needed = set(self.asked)
        for node in graph.nodes:
            if not node.op.keeps_grid and self._is_wide(node):
                self.needed.update(map(self.groups.of, node.inputs))
                self.asked.update(map(self.groups.of, node.inputs if self._by_rule(node) else ()))
        for port in graph.inputs:
            rows = self.rows.get(group := self.groups.of(port.name))
            wide = group in self.asked and jnp.dtype(port.dtype).itemsize > 1
            bits = self.bits[port.name] = 32 if rows else 16 if wide else 8
            builder.ports[port.name] = dataclasses.replace(port, bits=bits, rows=rows)

    def run(self) -> None:
        for layer in self.builder.layers:
            originals, layer.nodes = layer.nodes, []
            layer.inputs = {value: self._current(name) for value, name in layer.inputs.items()}
            for node in originals:
                self._add(layer, node)
            tensor = self._current(layer.tensor)
            if originals and self.bits[tensor] == 16 and self.groups.of(tensor) not in self.needed:
                self.renamed[tensor] = self._converted(layer, tensor, 8)
            layer.tensor = self.builder.tensors[layer.output] = self._current(tensor)

    def _add(self, layer: Layer, node: Node) -> None:
        op, inputs = node.op, [*map(self._current, node.inputs)]
        if isinstance(op, ops.Table) and self.bits[inputs[0]] == 32:
            op, self.builder.params[node.name] = ops.Lookup(), self._tabulated(node)
        if isinstance(op, ops.Lookup):
            bits = 8
        else:
            if op.keeps_grid:
                bits = max(self.bits[name] for name in inputs)
            elif isinstance(op, ops.Constant):
                bits = 16 if self.groups.of(node.name) in self.needed else 8
            else:
                bits = 16 if self._is_wide(node) else 8
            converted = {name: self._converted(layer, name, bits) for name in dict.fromkeys(inputs)}
            inputs, op = [converted[name] for name in inputs], ops.widened(op) if bits == 16 else op
        self._append(layer, Node(node.name, op, tuple(inputs), bits))

    def _converted(self, layer: Layer, tensor: str, bits: int) -> str:
        if self.bits[tensor] == 32 != bits:
            name = self.builder.name_after("table", tensor)
            self.builder.params[name] = self._tabulated(Node(name, ops.Table(), (tensor,)))
            tensor = self._append(layer, Node(name, ops.Lookup(), (tensor,)))
        if self.bits[tensor] == bits:
            return tensor
        name = self.builder.name_after(f"int{bits}", tensor)
        return self._append(layer, Node(name, ops.Rescale(narrows=bits == 8), (tensor,), bits))

    def _tabulated(self, table: Node) -> MakeParams:
        """A function of indices, as its value at each."""
        make, rows = self.builder.params.get(table.name), self.rows[self.groups.of(table.inputs[0])]
        return lambda resolve: {
            "values": table.op.real(make(resolve) if make else {}, jnp.arange(float(rows)))
        }

    def _append(self, layer: Layer, node: Node) -> str:
        layer.nodes.append(node)
        self.builder.inherit_stem(node.name, *node.inputs)
        self.bits[node.name] = node.bits
        return node.name

    def _current(self, name: str) -> str:
        return self.renamed.get(name, name)

    def _by_rule(self, node: Node) -> bool:
        return self.builder.recipe.input_width(node.name, kind_of(node.op)).bits == 16

    def _is_wide(self, node: Node) -> bool:
        if isinstance(node.op, ops.Composite) or node.name in self.builder.norms:
            return True
        # Between the entries of an int16 table, a flag would be neither 0 nor 1.
        is_test = isinstance(node.op, ops.Table) and node.name in self.builder.flags
        return not is_test and self._by_rule(node)
