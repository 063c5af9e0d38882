"""The bookkeeping of lifting: which value is which tensor, and what the nodes are called."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from qjax.errors import UnsupportedOpError
from qjax.integer import ops
from qjax.integer.graph import Node, Port
from qjax.recipe import Recipe
from qjax.tracing import source
from qjax.tracing.naming import layer_name
from qjax.tracing.pointwise import Chain, is_identity
from qjax.tracing.program import Equation, Program, Value

Resolve = Callable[[Value], jax.Array]
MakeParams = Callable[[Resolve], ops.Params]


@dataclasses.dataclass(eq=False)
class Layer:
    """The nodes that compute one value of the program from others."""

    inputs: dict[Value, str]
    output: Value
    nodes: list[Node]
    tensor: str  # The tensor that holds `output`.
    product: Value | None  # The result of its convolution or matmul, before bias and batch norm.


class Pattern(NamedTuple):
    """Several equations that are lifted as one, when the last of them is reached."""

    inputs: Sequence[Value]
    lift: Callable[["Builder", Equation], None]


class Builder:
    def __init__(
        self,
        program: Program,
        outputs: Sequence[Value],
        leaf_paths: Sequence[str],
        recipe: Recipe,
        recognize: Callable[[Equation], Pattern | None],
    ) -> None:
        self.patterns: dict[Equation, Pattern] = {}
        # None stands for the caller.
        self.readers: dict[Value, set[Equation | None]] = collections.defaultdict(set)
        for value in outputs:
            self.readers[value].add(None)
        self.equations: list[Equation] = []
        for equation in reversed(program.equations):
            if equation.activations and any(self.readers[value] for value in equation.outputs):
                self.equations.append(equation)
                if pattern := recognize(equation):
                    self.patterns[equation] = pattern
                for value in (pattern or equation).inputs:
                    self.readers[value].add(equation)
        self.equations.reverse()

        self.recipe = recipe
        self.layers: list[Layer] = []
        self.params: dict[str, MakeParams] = {}
        self.learned_weights: dict[str, int] = {}  # The number of channels, by layer.
        self.with_gptq: dict[str, tuple[int, int]] = {}  # Groups, and terms of a sum, by layer.
        self.lookups: dict[str, int] = {}  # The number of rows, by embedding.
        self.flags: set[str] = set()  # The tensors that hold only 0 and 1.
        self.norms: set[str] = set()  # The nodes that give a norm its gain and bias.
        self.ports: dict[str, Port] = {}  # The inputs, by name.
        self.absorbed: set[Equation] = set()
        # Pointwise functions of one value wait here, until something needs them as a tensor.
        self.roots: dict[Value, Value] = {}
        self.tensors: dict[Value, str] = {}
        self._leaf_paths = leaf_paths
        self._counts: collections.Counter[str] = collections.Counter()
        self._stems: dict[str, tuple[int, str]] = {}
        self._open: tuple[dict[Value, str], list[Node]] = ({}, [])
        for value in program.inputs:
            name = self.tensors[value] = self.unique("input")
            self._stems[name] = (0, name)
            self.ports[name] = Port(name, value.shape, jnp.dtype(value.dtype).name)
            self.flags.update([name] * (value.dtype == bool))

    def tensor(self, value: Value) -> str:
        if value not in self.tensors:
            self._tabulate(Chain(self.roots[value], value))
        return self.tensors[value]

    def begin(self, *inputs: Value) -> list[str]:
        """Opens a layer, and returns the tensors of its inputs."""
        names = [self.tensor(value) for value in inputs]
        self._open = (dict(zip(inputs, names, strict=True)), [])
        return names

    def emit(
        self,
        op: ops.Op,
        *inputs: str,
        params: MakeParams | None = None,
        name: str | None = None,
        after: str | None = None,
    ) -> str:
        """Adds a node. Without a `name`, it is named `after` a tensor, or after its inputs."""
        kind = "partial_sum" if getattr(op, "partial", False) else ops.name_of(op)
        sources = [after] if after else inputs
        node = Node(name or self.name_after(kind, *sources), op, inputs)
        if name:
            self._stems[name] = (len(self._stems), name)
        self.inherit_stem(node.name, *sources)
        self._open[1].append(node)
        if params:
            self.params[node.name] = params
        return node.name

    def emit_table(
        self, chain: Chain, tensor: str, around: Callable[..., jax.Array] = operator.call
    ) -> str:
        """Adds the table of `around(f, x)`, where f is the chain."""

        def params(resolve: Resolve) -> ops.Params:
            function = jax.tree_util.Partial(chain, [*map(resolve, chain.scalars)])
            return {"function": jax.tree_util.Partial(around, function)}

        return self.emit(ops.Table(), tensor, params=params)

    def emit_map(self, function: Callable[[jax.Array], jax.Array], tensor: str) -> str:
        """Adds the table of a function that has no parameters."""
        params = {"function": jax.tree_util.Partial(function)}
        return self.emit(ops.Table(), tensor, params=lambda resolve: params)

    def emit_all(self, sequence: Iterable[ops.Op], tensor: str) -> str:
        for op in sequence:
            tensor = self.emit(op, tensor)
        return tensor

    def end(self, output: Value, tensor: str, product: Value | None = None) -> None:
        self.layers.append(Layer(self._open[0], output, self._open[1], tensor, product))
        self.tensors[output] = tensor

    def inherit_stem(self, name: str, *inputs: str) -> None:
        if name not in self._stems:
            self._stems[name] = max(self._stems[tensor] for tensor in inputs)

    def name_after(self, kind: str, *inputs: str) -> str:
        """A name for an op without parameters, from the latest named op that feeds it."""
        return self.unique(f"{max(self._stems[tensor] for tensor in inputs)[1]}/{kind}")

    def layer_name(self, values: Iterable[Value]) -> str | None:
        return layer_name(self._leaf_paths[leaf] for value in values for leaf in value.leaves)

    def name_from_parameters(self, values: Iterable[Value]) -> str | None:
        name = self.layer_name(values)
        return name and self.unique(name)

    def unique(self, wanted: str) -> str:
        self._counts[wanted] += 1
        return wanted if self._counts[wanted] == 1 else f"{wanted}#{self._counts[wanted]}"

    def _tabulate(self, chain: Chain) -> None:
        is_flag = chain.end.dtype == bool and None not in self.readers[chain.end]
        if not is_flag and not jnp.issubdtype(chain.end.dtype, jnp.floating):
            raise unsupported(chain.equations[-1], f"its result is {chain.end.dtype}, not a float")
        (tensor,) = self.begin(chain.root)
        if not all(map(is_identity, chain.equations)):
            tensor = self.emit_table(chain, tensor)
            self.flags.update([tensor] * is_flag)
        self.end(chain.end, tensor)


def unsupported(equation: Equation, reason: str = "") -> UnsupportedOpError:
    where = source.describe(equation.traceback)
    call, _, line = where.partition("\n")
    name = equation.params.get("name", equation.name)
    message = f"`{name}`{call} has no integer form{': ' if reason else ''}{reason}."
    return UnsupportedOpError(f"{message}\n{line}".rstrip())
