"""The bookkeeping of lifting: which value is which tensor, and what the nodes are called."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from qjax.errors import UnsupportedOpError
from qjax.integer import ops
from qjax.integer.graph import Node
from qjax.recipe import Recipe
from qjax.tracing import source
from qjax.tracing.naming import layer_name
from qjax.tracing.pointwise import Chain, is_identity
from qjax.tracing.program import Equation, Program, Value, ancestry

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


class Builder:
    def __init__(
        self,
        program: Program,
        outputs: Sequence[Value],
        leaf_paths: Sequence[str],
        recipe: Recipe,
    ) -> None:
        needed = ancestry(outputs, lambda value: not value.is_activation)
        self.equations = [equation for equation in needed if equation.activations]
        # None stands for the caller.
        self.readers: dict[Value, set[Equation | None]] = collections.defaultdict(set)
        for equation in self.equations:
            for value in equation.activations:
                self.readers[value].add(equation)
        for value in outputs:
            self.readers[value].add(None)

        self.recipe = recipe
        self.layers: list[Layer] = []
        self.params: dict[str, MakeParams] = {}
        self.learned_weights: dict[str, int] = {}  # The number of channels, by layer.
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
        self, op: ops.Op, *inputs: str, params: MakeParams | None = None, name: str | None = None
    ) -> str:
        kind = "partial_sum" if getattr(op, "partial", False) else ops.NAMES[type(op)]
        stem = max(self._stems[tensor] for tensor in inputs)
        node = Node(name or self.name_after(kind, *inputs), op, inputs)
        self._stems[node.name] = (len(self._stems), name) if name else stem
        self._open[1].append(node)
        if params:
            self.params[node.name] = params
        return node.name

    def emit_all(self, sequence: Iterable[ops.Op], tensor: str) -> str:
        for op in sequence:
            tensor = self.emit(op, tensor)
        return tensor

    def end(self, output: Value, tensor: str, product: Value | None = None) -> None:
        self.layers.append(Layer(self._open[0], output, self._open[1], tensor, product))
        self.tensors[output] = tensor

    def name_after(self, kind: str, *inputs: str) -> str:
        """A name for an op without parameters, from the latest named op that feeds it."""
        return self.unique(f"{max(self._stems[tensor] for tensor in inputs)[1]}/{kind}")

    def name_from_parameters(self, values: Iterable[Value]) -> str | None:
        name = layer_name(self._leaf_paths[leaf] for value in values for leaf in value.leaves)
        return name and self.unique(name)

    def unique(self, wanted: str) -> str:
        self._counts[wanted] += 1
        return wanted if self._counts[wanted] == 1 else f"{wanted}#{self._counts[wanted]}"

    def _tabulate(self, chain: Chain) -> None:
        if not jnp.issubdtype(chain.end.dtype, jnp.floating):
            raise unsupported(chain.equations[-1], f"its result is {chain.end.dtype}, not a float")
        (tensor,) = self.begin(chain.root)
        if not all(map(is_identity, chain.equations)):

            def params(resolve: Resolve) -> ops.Params:
                return {"function": jax.tree_util.Partial(chain, [*map(resolve, chain.scalars)])}

            tensor = self.emit(ops.Table(), tensor, params=params)
        self.end(chain.end, tensor)


def unsupported(equation: Equation, reason: str = "") -> UnsupportedOpError:
    where = source.describe(equation.traceback)
    call, _, line = where.partition("\n")
    name = equation.params.get("name", equation.name)
    message = f"`{name}`{call} has no integer form{': ' if reason else ''}{reason}."
    return UnsupportedOpError(f"{message}\n{line}".rstrip())
