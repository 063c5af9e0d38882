"""A traced function as one flat list of equations."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from qjax.tracing import nesting, scans, source


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array of the program. One that does not depend on the inputs is a constant."""

    shape: tuple[int, ...]
    dtype: Any
    producer: Equation | None = None
    literal: Any = None
    is_activation: bool = False
    is_random: bool = False
    leaves: frozenset[int] = frozenset()  # For a constant: the state leaves that it is made from.


@dataclasses.dataclass(eq=False, repr=False)
class Equation:
    index: int
    inputs: tuple[Value, ...]
    original: core.JaxprEqn
    traceback: Any
    outputs: tuple[Value, ...] = ()
    body: Program | None = None

    @property
    def name(self) -> str:
        return self.original.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.original.params

    @property
    def plain_params(self) -> tuple[tuple[str, Any], ...]:
        """Without jaxprs and functions, which are new objects in every trace."""
        plain = int | float | str | tuple | np.integer | np.dtype
        return tuple((k, v) for k, v in sorted(self.params.items()) if isinstance(v, plain))

    @property
    def activations(self) -> list[Value]:
        return [value for value in self.inputs if value.is_activation]

    @property
    def has_own_gradient(self) -> bool:
        """Whether the user gave it a gradient other than that of its values."""
        if self.body is None:
            return self.name == "stop_gradient"
        return not source.is_library_function(self.params["call_jaxpr"].jaxpr)

    def bind(self, *arrays: Any) -> Sequence[jax.Array]:
        return nesting.bind(self.original, arrays)


@dataclasses.dataclass(eq=False, repr=False)
class Program:
    state: list[Value]
    inputs: list[Value]
    equations: list[Equation]
    result: Any  # What the function returned, with a Value for each array.


def trace(function: Callable[..., Any], state: Sequence[Any], inputs: Sequence[Any]) -> Program:
    """The program of `function(state, inputs)`, which takes two lists of arrays."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(list(state), list(inputs))
    arguments = [_value(var) for var in jaxpr.jaxpr.invars]
    for index, value in enumerate(arguments):
        value.is_activation = index >= len(state)
        value.leaves = frozenset(() if value.is_activation else (index,))
    equations: list[Equation] = []
    outputs = _flatten(jaxpr, arguments, equations, None, arguments[len(state) :][:1])
    result = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    return Program(arguments[: len(state)], arguments[len(state) :], equations, result)


def ancestry(values: Iterable[Value], stop: Callable[[Value], bool]) -> list[Equation]:
    """The equations that compute `values` from those for which `stop` is true, in order."""
    found: set[Equation] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.producer is not None and value.producer not in found and not stop(value):
            found.add(value.producer)
            pending.extend(value.producer.inputs)
    return sorted(found, key=lambda equation: equation.index)


class Evaluator:
    """Computes values on demand from those that are known, each once."""

    def __init__(self, known: Iterable[tuple[Value, Any]] = ()) -> None:
        self.known = dict(known)

    def __call__(self, value: Value) -> Any:
        for equation in ancestry([value], self.known.__contains__):
            results = self.bind(equation, *map(self._read, equation.inputs))
            for output, result in zip(equation.outputs, results, strict=True):
                self.known.setdefault(output, result)
        return self._read(value)

    def bind(self, equation: Equation, *arrays: Any) -> Sequence[jax.Array]:
        return equation.bind(*arrays)

    def _read(self, value: Value) -> Any:
        return self.known[value] if value.literal is None else value.literal


def _value(var: Any, **fields: Any) -> Value:
    return Value(getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None), **fields)


def _flatten(
    closed: Any,
    arguments: Sequence[Value],
    equations: list[Equation],
    call_site: Any,
    anchor: Sequence[Value] = (),
) -> list[Value]:
    """Appends the equations of a jaxpr and returns its outputs. `anchor` is the first input."""
    jaxpr, constants = nesting.opened(closed)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, constant in zip(jaxpr.constvars, constants, strict=True):
        values[var] = _value(var, literal=constant)

    def read(atoms: Iterable[Any]) -> Iterator[Value]:
        for atom in atoms:
            yield _value(atom, literal=atom.val) if isinstance(atom, core.Literal) else values[atom]

    for original in jaxpr.eqns:
        inputs = tuple(read(original.invars))
        traceback = call_site or original.source_info.traceback
        if anchor and original.primitive.name == "dot_general" and _is_first_state(*inputs):
            tied = _flatten(
                scans.tie(inputs[0], *anchor), [inputs[0], *anchor], equations, traceback
            )
            inputs = (*tied, inputs[1])
        if original.primitive.name in nesting.GROUPING:
            inner = original.params[nesting.GROUPING[original.primitive.name]]
            # JAX traces its own functions once, so their equations point at the first caller.
            cached = source.is_library_function(nesting.opened(inner)[0])
            outputs = _flatten(inner, inputs, equations, traceback if cached else call_site, anchor)
        elif nesting.is_softmax(original):
            outputs = _flatten(original.params["call_jaxpr"], inputs, equations, traceback)
        elif original.primitive.name == "scan" and any(v.is_activation for v in inputs):
            marks = [value.is_activation for value in inputs]
            copies = scans.unrolled(original, marks, _growing(original, marks))
            outputs = _flatten(copies, inputs, equations, call_site)
        else:
            equations.append(_equation(len(equations), inputs, original, traceback))
            outputs = list(equations[-1].outputs)
        values.update(zip(original.outvars, outputs, strict=True))
    return list(read(jaxpr.outvars))


def _is_first_state(x: Value, weights: Value) -> bool:
    """Whether zeros meet weights, as in the first call of a recurrent cell outside a scan."""
    while x.producer and x.producer.name in ("broadcast_in_dim", "convert_element_type"):
        x = x.producer.inputs[0]
    is_known = x.literal is not None and not isinstance(x.literal, jax.core.Tracer)
    return bool(weights.leaves) and is_known and not np.any(x.literal)


def _growing(scan: core.JaxprEqn, activations: list[bool]) -> list[bool]:
    """For each carry, whether it is a float array that becomes an activation on the way."""
    body = scan.params["jaxpr"]
    constants, first, rows = nesting.split_scan(scan, activations)
    if scans.size(body) > scans.MAX_EQUATIONS:
        return first
    carry, before = first, None
    while carry != before:
        marks = zip(nesting.opened(body)[0].invars, (*constants, *carry, *rows), strict=True)
        results = _flatten(body, [_value(var, is_activation=on) for var, on in marks], [], None)
        before, carry = (
            carry,
            [on or y.is_activation for on, y in zip(carry, results, strict=False)],
        )
    return [
        now and not at_first and bool(y.shape) and jnp.issubdtype(y.dtype, jnp.floating)
        for now, at_first, y in zip(carry, first, results, strict=False)
    ]


def _equation(
    index: int, inputs: tuple[Value, ...], original: core.JaxprEqn, traceback: Any
) -> Equation:
    equation = Equation(index, inputs, original, traceback)
    facts: dict[str, Any] = {"is_activation": True}
    if not equation.activations:
        facts = {
            "is_random": equation.name == "random_bits" or any(v.is_random for v in inputs),
            "leaves": frozenset().union(*(value.leaves for value in inputs)),
        }
    equation.outputs = tuple(_value(var, producer=equation, **facts) for var in original.outvars)
    if equation.name in nesting.CUSTOM:  # Inlining it would lose its gradient rule.
        arguments = [dataclasses.replace(v, producer=None, literal=None) for v in inputs]
        inner: list[Equation] = []
        outputs = _flatten(original.params["call_jaxpr"], arguments, inner, traceback)
        equation.body = Program([], arguments, inner, outputs)
    return equation
