"""Finding a model's eval-mode computation inside its train-mode computation.

Train mode adds equations: batch statistics, and noise such as dropout. What is left has a twin in
eval mode: the same primitive, on the twins of its activations and on the same parameters.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable

import numpy as np

from qjax.tracing.program import Equation, Program, Value


@dataclasses.dataclass
class Alignment:
    # For each activation, the eval-mode value that it stands for. Statistics have none.
    twins: dict[Value, Value]
    # Values whose own equation differs from eval mode: it adds noise, or uses batch statistics.
    live: set[Value]
    # Of those, the ones whose equation eval mode does not have at all.
    added: set[Value]


def align(reference: Program, program: Program, parameters: frozenset[int]) -> Alignment:
    """Aligns `program` with the eval-mode `reference`. `parameters` indexes the trained state."""
    in_statistics: dict[Value, frozenset[int]] = {}

    def parameters_of(value: Value) -> frozenset[int]:
        return in_statistics.get(value, value.leaves & parameters)

    candidates = collections.defaultdict(list)
    for equation in reference.equations:
        if equation.activations:
            key = _key(equation, lambda v: v if v.is_activation else None, parameters_of)
            candidates[key].append(equation)

    found = Alignment(dict(zip(program.inputs, reference.inputs, strict=True)), set(), set())
    seen: collections.Counter[Hashable] = collections.Counter()
    for equation in program.equations:
        twins = [found.twins[value] for value in equation.inputs if value in found.twins]
        if not twins:
            if equation.activations:  # Batch norm multiplies its statistics by its own scale.
                used = frozenset().union(*map(parameters_of, equation.inputs))
                in_statistics.update(dict.fromkeys(equation.outputs, used))
            continue
        key = _key(equation, found.twins.get, parameters_of)
        if matches := candidates.get(key):
            match = matches[min(seen[key], len(matches) - 1)]
            seen[key] += 1
            found.twins.update(zip(equation.outputs, match.outputs, strict=True))
            if len(twins) < len(equation.activations):
                found.live.update(equation.outputs)
            continue
        # Stochastic depth chooses between a value and a later one, and stands for the later.
        twin = max(twins, key=lambda value: value.producer.index if value.producer else -1)
        for output in equation.outputs:
            if output.shape == twin.shape:
                found.twins[output] = twin
                found.live.add(output)
                found.added.add(output)
    return found


def _key(
    equation: Equation,
    twin_of: Callable[[Value], Value | None],
    parameters_of: Callable[[Value], frozenset[int]],
) -> Hashable:
    def operand(value: Value) -> Hashable:
        if (twin := twin_of(value)) is not None:
            return twin
        if value.shape == () and isinstance(value.literal, int | float | np.generic | np.ndarray):
            return repr(float(value.literal))
        return value.shape, parameters_of(value), value.is_random

    # Jaxprs and functions among the parameters are new objects in every trace.
    params = tuple(
        (name, param)
        for name, param in sorted(equation.params.items())
        if isinstance(param, int | float | str | tuple | np.integer | np.dtype)
    )
    return equation.name, params, tuple(map(operand, equation.inputs))
