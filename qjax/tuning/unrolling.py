"""A call as one flat program, in which each layer of a scanned stack has equations of its own."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from qjax.errors import RecipeError
from qjax.tracing import nesting
from qjax.tracing.program import Equation, Program, trace
from qjax.xla.sites import Site
from qjax.xla.survey import Body

_LONGEST_SCAN = 1024
_MARK = "qjax.tuning"


class Visit(NamedTuple):
    site: Site
    place: tuple[int, ...]  # In the site's stack.
    equation: Equation


def refusal(site: Site, reason: str) -> RecipeError:
    return RecipeError(
        f"GPTQ cannot round {site.name!r}: {reason}. Put a rule for it first in the recipe, with "
        "method: nearest or without weights."
    )


def unroll(
    body: Body, wanted: Collection[Site], state: Sequence[Any], inputs: Sequence[Any]
) -> tuple[Program, list[Visit], list[Any]]:
    """The program, its visits to the `wanted` sites, and the arrays that follow `state` in it.

    Those are the steps of the scans. As arguments, they let all layers share compiled code.
    """
    counters = [np.int32(step) for step in range(max(_scan_lengths(body, wanted), default=0))]
    places: list[tuple[Site, tuple[int, ...]]] = []

    def run(extended: list[Any], inputs: list[Any]) -> list[Any]:
        unroller = _Unroller(wanted, extended[len(state) :], places)
        return unroller.run(body, [*extended[: len(state)], *inputs], ())

    program = trace(run, [*state, *counters], inputs)
    marks = (e for e in program.equations if e.name == "name" and e.params["name"] == _MARK)
    products: list[Any] = [mark.inputs[0].producer for mark in marks]
    visits = [Visit(*place, product) for place, product in zip(places, products, strict=True)]
    return program, visits, counters


def _first_wanted(bodies: Sequence[Body], wanted: Collection[Site]) -> Site | None:
    return next((site for body in bodies for site in body.all_sites() if site in wanted), None)


def _scan_lengths(body: Body, wanted: Collection[Site]) -> Iterator[int]:
    """Of the scans to unroll. It refuses what cannot be."""
    for position, bodies in body.inner.items():
        if site := _first_wanted(bodies, wanted):
            equation = nesting.opened(body.closed)[0].eqns[position]
            name = equation.primitive.name
            if name == "scan":
                if not 0 < equation.params["length"] <= _LONGEST_SCAN:
                    raise refusal(site, f"it is in a scan that has not 1 to {_LONGEST_SCAN} steps")
                yield equation.params["length"]
            elif name not in (*nesting.GROUPING, *nesting.CUSTOM):
                raise refusal(site, f"it is inside `{name}`")
            yield from _scan_lengths(bodies[0], wanted)


@dataclasses.dataclass
class _Unroller:
    wanted: Collection[Site]
    counters: list[Any]
    places: list[tuple[Site, tuple[int, ...]]]

    def run(self, body: Body, arguments: Sequence[Any], index: tuple[int, ...]) -> list[Any]:
        jaxpr, constants = nesting.opened(body.closed)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        for position, equation in enumerate(jaxpr.eqns):
            operands, bodies = read(equation.invars), body.inner.get(position, [])
            if not _first_wanted(bodies, self.wanted):
                results = nesting.bind(equation, operands)
            elif equation.primitive.name == "scan":
                results = self._scan(equation, bodies[0], operands, index)
            else:
                results = self.run(bodies[0], operands, index)
            if (site := body.sites.get(position)) and site in self.wanted:
                self.places.append((site, index))
                results = [checkpoint_name(results[0], _MARK)]
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _scan(
        self, equation: core.JaxprEqn, body: Body, operands: list[Any], index: tuple[int, ...]
    ) -> list[Any]:
        constants, carry, scanned = nesting.split_scan(equation, operands)
        direction, rows = -1 if equation.params["reverse"] else 1, []
        for step in range(equation.params["length"])[::direction]:
            own = [
                lax.dynamic_index_in_dim(x, self.counters[step], keepdims=False) for x in scanned
            ]
            results = self.run(body, [*constants, *carry, *own], index + (step,) * body.is_stacked)
            carry, ys = results[: len(carry)], results[len(carry) :]
            rows.append(ys)
        return [*carry, *map(jnp.stack, zip(*rows[::direction], strict=True))]
