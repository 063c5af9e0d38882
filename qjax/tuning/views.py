"""Reading and writing an operand in the state leaf of which it is a rearranged part."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qjax.tracing.program import Equation, Evaluator, Value

Move = Callable[[np.ndarray], np.ndarray]

KEEP = (
    *("convert_element_type", "copy", "device_put", "name", "reduce_precision", "reshard"),
    *("sharding_constraint", "stop_gradient"),
)
_REARRANGE = (
    *("broadcast_in_dim", "dynamic_slice", "reshape", "rev", "slice", "split", "squeeze"),
    *("transpose", "unstack"),
)


class View(NamedTuple):
    leaf: int
    moves: tuple[Move, ...]

    def read(self, array: np.ndarray) -> np.ndarray:
        return functools.reduce(lambda x, move: move(x), self.moves, array)

    def write(self, array: np.ndarray, values: np.ndarray) -> None:
        if not self.moves:
            array[...] = values
            return
        part = self.moves[0](array)
        View(self.leaf, self.moves[1:]).write(part, values)
        if not np.may_share_memory(part, array):  # A reshape had to copy.
            array[...] = part.reshape(array.shape)


def only_moves(equation: Equation) -> bool:
    """Whether its results are elements of its first operand, each at most once, at fixed places."""
    if equation.name not in KEEP + _REARRANGE or equation.activations:
        return False
    source, result = equation.inputs[0], equation.outputs[0]
    if equation.name == "broadcast_in_dim":
        return np.prod(source.shape) == np.prod(result.shape)
    if equation.name == "convert_element_type":
        return np.dtype(result.dtype).kind not in "biu"
    return equation.params.get("dimensions") is None or equation.name != "reshape"


def view_of(value: Value, state: Sequence[Value], evaluate: Evaluator) -> View | Equation:
    """The view, or the equation that keeps `value` from being one."""
    moves = []
    while equation := value.producer:
        if not only_moves(equation):
            return equation
        if equation.name in _REARRANGE:
            moves.append(_move(equation, value, evaluate))
        value = equation.inputs[0]
    return View(state.index(value), tuple(reversed(moves)))


def _move(equation: Equation, result: Value, evaluate: Evaluator) -> Move:
    params, shape = equation.params, equation.inputs[0].shape
    cuts = [slice(None)] * len(shape)
    match equation.name:
        case "transpose":
            return lambda x: x.transpose(params["permutation"])
        case "rev":
            return lambda x: np.flip(x, params["dimensions"])
        case "slice":
            strides = params["strides"] or [1] * len(shape)
            cuts = [*map(slice, params["start_indices"], params["limit_indices"], strides)]
        case "dynamic_slice":
            starts = [int(evaluate(start)) for start in equation.inputs[1:]]
            clamped = np.clip(starts, 0, np.subtract(shape, result.shape))
            cuts = [*map(slice, clamped, clamped + result.shape)]
        case "split" | "unstack":
            sizes = params.get("sizes", [1] * len(equation.outputs))
            number = equation.outputs.index(result)
            cuts[params["axis"]] = slice(sum(sizes[:number]), sum(sizes[: number + 1]))
            if equation.name == "unstack":
                return lambda x: x[tuple(cuts)].squeeze(params["axis"])
        case _:
            return lambda x: x.reshape(result.shape)
    return lambda x: x[tuple(cuts)]
