"""Lifting a traced, eval-mode model to the graph of integer ops."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp

from qjax.errors import UnsupportedOpError
from qjax.integer import ops, scales
from qjax.integer.graph import Graph, Node, Port
from qjax.integer.learned import Learned
from qjax.integer.lifting import (
    arithmetic,
    choices,
    lookups,
    moves,
    norms,
    operands,
    pools,
    products,
    softmax,
)
from qjax.integer.lifting.builder import Builder, Layer, MakeParams, Pattern, unsupported
from qjax.integer.lifting.widening import widen
from qjax.integer.lifting.widths import assign_widths
from qjax.recipe import Recipe
from qjax.tracing.constants import fixed_value
from qjax.tracing.pointwise import is_pointwise
from qjax.tracing.program import Equation, Program, Value, ancestry

_RULES: dict[str, Callable[[Builder, Equation], None]] = {
    "conv_general_dilated": products.conv,
    "dot_general": products.dot,
    **dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum"), pools.pool),
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_sum"), pools.reduce),
    **dict.fromkeys(("add", "sub", "mul", "div", "and", "or"), arithmetic.binary),
    **dict.fromkeys(("max", "min"), arithmetic.extreme),
    **dict.fromkeys(("reshape", "squeeze"), moves.reshape),
    **dict.fromkeys(("split", "unstack"), moves.split),
    **dict.fromkeys(("concatenate", "stack"), moves.concatenate),
    **dict.fromkeys(("broadcast_in_dim", "tile"), moves.repeat),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), lookups.compare),
    "transpose": moves.transpose,
    "rev": moves.reverse,
    "slice": moves.static_slice,
    "dynamic_slice": moves.dynamic_slice,
    "pad": moves.pad,
    "gather": moves.gather,
    "select_n": choices.select,
    "optimization_barrier": operands.barrier,
}
_MODE_HINT = "If an argument selects the mode, give its eval value to wrap, such as train=False"


@dataclasses.dataclass(eq=False)
class Lifted:
    program: Program
    graph: Graph
    layers: list[Layer]
    params: Mapping[str, MakeParams]
    learned: Learned
    flags: frozenset[str]


def lift(
    program: Program,
    outputs: Sequence[Value],
    leaf_paths: Sequence[str],
    recipe: Recipe,
    step_leaves: Mapping[str, int],
) -> Lifted:
    """The graph that computes `outputs`.

    Args:
      leaf_paths: the path of each state leaf, from which layers take their names.
      step_leaves: the state leaf of each learned step size, by name.
    """
    if not outputs or not all(value.is_activation for value in outputs):
        raise UnsupportedOpError("The model must return arrays that all depend on its inputs.")
    builder = Builder(program, outputs, leaf_paths, recipe, _recognize)
    for equation in builder.equations:
        if equation not in builder.absorbed:
            _lift_equation(builder, equation)

    def graph() -> Graph:
        names = [builder.tensor(value) for value in outputs]
        nodes = tuple(node for layer in builder.layers for node in layer.nodes)
        bare = Graph(tuple(builder.ports.values()), nodes, ())
        returned = tuple(
            Port(name, value.shape, jnp.dtype(value.dtype).name, bits=bare.bits[name])
            for name, value in zip(names, outputs, strict=True)
        )
        return dataclasses.replace(bare, outputs=returned)

    widen(builder, graph())
    _separate_grids(builder, scales.find_conflicts(graph()))
    widths, whole = assign_widths(builder, graph()), graph()
    groups, owners = scales.grid_groups(whole), dict[str, str]()
    activations = {
        name: owners.setdefault(groups.of(name), name)
        for name in whole.range_names
        if widths[name].learned
    }
    learned = Learned(activations, builder.learned_weights, builder.with_gptq, step_leaves)
    return Lifted(program, whole, builder.layers, builder.params, learned, frozenset(builder.flags))


def _recognize(equation: Equation) -> Pattern | None:
    found = (rule.recognize(equation) for rule in (softmax, norms, lookups, choices))
    return next(filter(None, found), None)


def _lift_equation(builder: Builder, equation: Equation) -> None:
    if any(value.is_random for value in equation.inputs):
        raise unsupported(equation, f"it is random in eval mode. {_MODE_HINT}")
    if _is_inverse_root(equation) and _is_statistic(equation.inputs[0]):
        reason = "only layer, group and RMS norms may normalize by the input's own statistics"
        raise unsupported(equation, f"{reason}. {_MODE_HINT}")
    if not all(all(value.shape) for value in equation.outputs if builder.readers[value]):
        if all(r and r.name == "concatenate" for v in equation.outputs for r in builder.readers[v]):
            return
        raise unsupported(equation, "its result is empty")
    roots = {builder.roots.get(value, value) for value in equation.activations}
    if equation in builder.patterns:
        builder.patterns[equation].lift(builder, equation)
    elif len(roots) == 1 and is_pointwise(equation):
        builder.roots[equation.outputs[0]] = roots.pop()
    elif equation.name in _RULES:
        _RULES[equation.name](builder, equation)
    elif equation.name in ("argmax", "argmin"):
        raise unsupported(equation, "return the scores, whose codes are in the same order")
    else:
        raise unsupported(equation)


def _is_inverse_root(equation: Equation) -> bool:
    exponent = fixed_value(equation.inputs[1]) if equation.name == "pow" else None
    return equation.name == "rsqrt" or (exponent is not None and bool((exponent == -0.5).all()))


def _is_statistic(value: Value) -> bool:
    def is_layer_output(value: Value) -> bool:
        names = ("conv_general_dilated", "dot_general")
        return not value.is_activation or not value.producer or value.producer.name in names

    return any(equation.name == "reduce_sum" for equation in ancestry([value], is_layer_output))


def _separate_grids(builder: Builder, conflicts: Mapping[str, tuple[Node, list[int]]]) -> None:
    """Puts a change of grid before each input that needs one."""
    for layer in builder.layers:
        nodes = []
        for original in layer.nodes:
            node, positions = conflicts.get(original.name, (original, []))
            inputs = list(node.inputs)
            for position in positions:
                name = builder.name_after("rescale", inputs[position])
                op = ops.Rescale() if node.bits == 16 else ops.Table()
                nodes.append(Node(name, op, (inputs[position],), node.bits))
                inputs[position] = name
            nodes.append(dataclasses.replace(node, inputs=tuple(inputs)))
        layer.nodes = nodes
