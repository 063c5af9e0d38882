"""Finding a model's eval-mode computation inside its train-mode computation.

Train mode adds equations: batch statistics, and noise such as dropout. What is left has a twin in
eval mode: the same primitive, on the twins of its activations and on the same parameters.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable

import jax.numpy as jnp

from qjax.tracing.constants import Fingerprints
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
    fingerprint = Fingerprints()

    def parameters_of(value: Value) -> frozenset[int]:
        return in_statistics.get(value, value.leaves & parameters)

    def key_of(equation: Equation, twin_of: Callable[[Value], Value | None]) -> Hashable:
        def operand(value: Value) -> Hashable:
            if (twin := twin_of(value)) is not None:
                return twin
            # Batch statistics stand in for running ones. Any other constant must be the same.
            if value.is_activation or value.is_random or value.leaves - parameters:
                return value.shape, parameters_of(value), value.is_random
            return fingerprint(_before_widening(value))

        return equation.name, equation.plain_params, tuple(map(operand, equation.inputs))

    candidates = collections.defaultdict(list)
    for equation in reference.equations:
        if equation.activations:
            key = key_of(equation, lambda v: v if v.is_activation else None)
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
        key = key_of(equation, found.twins.get)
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


def _before_widening(value: Value) -> Value:
    """A bfloat16 batch norm computes in float32 in train mode only, which changes no parameter."""
    if value.producer and value.producer.name == "convert_element_type":
        (source,) = value.producer.inputs
        if source.dtype in (jnp.bfloat16, jnp.float16) and value.dtype == jnp.float32:
            return source
    return value
