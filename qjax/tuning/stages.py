"""Running a program piece by piece. Pieces that do the same, as layers do, are compiled once."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax.tracing.program import Equation, Evaluator, Program, Value, ancestry

Arrays = MutableMapping[Value, Any]


class _Code:
    def __init__(self, function: Callable[[list[Any], list[Any]], list[Any]]) -> None:
        def pull(fixed: list[Any], xs: list[Any], cotangents: list[Any]) -> list[Any]:
            def floats(*moving: Any) -> list[Any]:
                given = [x if m is None else m for x, m in zip(xs, moving, strict=True)]
                results = zip(function(fixed, given), cotangents, strict=True)
                return [None if cotangent is None else y for y, cotangent in results]

            moving = [x if jnp.issubdtype(x.dtype, jnp.floating) else None for x in xs]
            return list(jax.vjp(floats, *moving)[1](cotangents))

        self.run, self.pull = jax.jit(function, keep_unused=True), jax.jit(pull)


@dataclasses.dataclass(eq=False)
class Stage:
    """It computes `results` from the `state` and from `arguments`, which earlier stages made."""

    state: list[Value]
    arguments: list[Value]
    results: list[Value]
    compiled: dict[bytes, _Code]
    spent: list[Value] = dataclasses.field(default_factory=list)  # No later stage reads these.
    _code: _Code | None = None

    def run(self, state: Mapping[Value, Any], arrays: Arrays) -> None:
        if self.results:
            operands = self._operands(state, arrays)
            arrays.update(zip(self.results, self._shared(*operands).run(*operands), strict=True))

    def advance(self, state: Mapping[Value, Any], arrays: Arrays) -> None:
        """`run`, and forget what is no longer needed."""
        self.run(state, arrays)
        for value in self.spent:
            del arrays[value]

    def pull_back(self, state: Mapping[Value, Any], arrays: Arrays, gradients: Arrays) -> None:
        """Moves the `gradients` of the results to the arguments."""
        cotangents = [gradients.pop(value, None) for value in self.results]
        if any(cotangent is not None for cotangent in cotangents):
            operands = self._operands(state, arrays)
            pulled = self._shared(*operands).pull(*operands, cotangents)
            for value, more in zip(self.arguments, pulled, strict=True):
                if more is not None:
                    gradients[value] = gradients[value] + more if value in gradients else more

    def _operands(self, state: Mapping[Value, Any], arrays: Arrays) -> tuple[list, list]:
        return [state[v] for v in self.state], [arrays[v] for v in self.arguments]

    def _shared(self, fixed: list[Any], xs: list[Any]) -> _Code:
        if self._code is None:
            code = _Code(functools.partial(_evaluate, self.state + self.arguments, self.results))
            text = code.run.lower(fixed, xs).as_text()
            self._code = self.compiled.setdefault(hashlib.sha256(text.encode()).digest(), code)
        return self._code


def _evaluate(given: list[Value], wanted: list[Value], fixed: list, xs: list) -> list[Any]:
    evaluate = Evaluator(zip(given, fixed + xs, strict=True))
    return [jnp.asarray(evaluate(value), value.dtype) for value in wanted]


def cut(
    program: Program,
    goals: Sequence[Sequence[Value]],
    products: Collection[Equation],
    compiled: dict[bytes, _Code],
) -> list[Stage]:
    """A stage for each list of `goals`, which are there until the next stage has run.

    What depends on neither the inputs nor one of the `products` is computed wherever it is needed.
    """
    state = set(program.state)
    varying = {*program.inputs, *(value for each in goals for value in each)}
    for equation in program.equations:
        if equation in products or any(v in varying and v not in state for v in equation.inputs):
            varying.update(equation.outputs)
    makers: dict[Value, Stage | None] = dict.fromkeys(program.inputs)
    stages: list[Stage] = []
    last_reader: dict[Value, int] = {}
    for number, wanted in enumerate(goals):
        equations = ancestry(wanted, makers.__contains__)
        read = dict.fromkeys([*(v for equation in equations for v in equation.inputs), *wanted])
        arguments = [v for v in read if v in makers]
        stage = Stage([v for v in read if v in state and v not in makers], arguments, [], compiled)
        made = [*(v for equation in equations for v in equation.outputs), *wanted]
        makers.update((v, stage) for v in made if v in varying and v not in makers)
        for value in (*arguments, *wanted):
            if (maker := makers[value]) and value not in maker.results:
                maker.results.append(value)
            last_reader[value] = number + (value in wanted)
        stages.append(stage)
    for value, number in last_reader.items():
        if number < len(stages):
            stages[number].spent.append(value)
    return stages
