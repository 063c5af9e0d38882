"""Running a surveyed jaxpr with its sites replaced, through calls and control flow."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from qjax.numerics.exact import straight_through
from qjax.tracing import nesting
from qjax.xla.observations import Observations, combined
from qjax.xla.sites import Site
from qjax.xla.survey import Body

Results = tuple[list[Any], Observations]
Given = Mapping[str, Any]  # A pytree for some layers. A scan over layers slices their first axis.
Replace = Callable[[Site, core.JaxprEqn, list[Any], Any], Results]


@dataclasses.dataclass(frozen=True)
class Rewriter:
    replace: Replace
    mapped_axes: frozenset[str] = frozenset()

    def run(self, body: Body, given: Given, *arguments: Any) -> Results:
        jaxpr, constants = nesting.opened(body.closed)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))
        seen = []

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        for index, equation in enumerate(jaxpr.eqns):
            operands = read(equation.invars)
            if site := body.sites.get(index):
                results, observed = self.replace(site, equation, operands, given.get(site.name))
                seen.append(
                    observed.over_devices(self.mapped_axes) if self.mapped_axes else observed
                )
            elif bodies := body.inner.get(index):
                # Only what is needed is passed on, so that time stays linear in the layers.
                names = {site.name for inner in bodies for site in inner.all_sites()}
                needed = {name: given[name] for name in sorted(names) if name in given}
                rule = _RULES.get(equation.primitive.name, _call)
                with equation.ctx.manager:
                    results, observed = rule(self, equation, bodies, needed, operands)
                seen.append(observed)
            else:
                results = nesting.bind(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars), combined(seen)


def _call(
    r: Rewriter, equation: core.JaxprEqn, bodies: list[Body], given: Given, xs: list
) -> Results:
    def placed(arrays: list[Any], key: str) -> list[Any]:
        shardings = equation.params.get(key, [None] * len(arrays))
        return [
            lax.with_sharding_constraint(x, to) if isinstance(to, jax.NamedSharding) else x
            for x, to in zip(arrays, shardings, strict=True)
        ]

    results, observed = r.run(bodies[0], given, *placed(xs, "in_shardings"))
    return placed(results, "out_shardings"), observed


def _checkpoint(
    r: Rewriter, equation: core.JaxprEqn, bodies: list[Body], given: Given, xs: list
) -> Results:
    prevent_cse, policy = bool(equation.params["prevent_cse"]), equation.params["policy"]
    run = functools.partial(r.run, bodies[0])
    return jax.checkpoint(run, prevent_cse=prevent_cse, policy=policy)(given, *xs)


def _custom(
    r: Rewriter, equation: core.JaxprEqn, bodies: list[Body], given: Given, xs: list
) -> Results:
    """The quantized values, with the user's own gradient rule."""
    values, observed = r.run(bodies[0], given, *lax.stop_gradient(xs))
    results = [
        straight_through(value, own) if jnp.issubdtype(own.dtype, jnp.inexact) else value
        for own, value in zip(nesting.bind(equation, xs), values, strict=True)
    ]
    return results, observed


def _scan(
    r: Rewriter, equation: core.JaxprEqn, bodies: list[Body], given: Given, xs: list
) -> Results:
    (body,), (constants, carry, scanned) = bodies, nesting.split_scan(equation, xs)

    def step(carry: list[Any], sliced: Any) -> tuple[list[Any], Any]:
        own = sliced[1] if body.is_stacked else given
        results, observed = r.run(body, own, *constants, *carry, *sliced[0])
        return results[: len(carry)], (results[len(carry) :], observed)

    options = {key: equation.params[key] for key in ("length", "reverse", "unroll")}
    carry, (ys, observed) = lax.scan(
        step, carry, (scanned, given if body.is_stacked else {}), **options
    )
    return [*carry, *ys], observed if body.is_stacked else observed.over_steps()


def _while(
    r: Rewriter, equation: core.JaxprEqn, bodies: list[Body], given: Given, xs: list
) -> Results:
    (test, body), (for_test, for_body, carry) = bodies, nesting.split_while(equation, xs)

    @jax.jit  # It is traced once for its shapes and once for the loop.
    def advance(carry: list[Any]) -> Results:
        results, observed = r.run(body, given, *for_body, *carry)
        return results, combined([observed, r.run(test, given, *for_test, *carry)[1]])

    def step(state: Results) -> Results:
        results, observed = advance(state[0])
        return results, combined([state[1], observed])

    start = (carry, jax.eval_shape(advance, carry)[1].neutral())
    return lax.while_loop(lambda state: r.run(test, given, *for_test, *state[0])[0][0], step, start)


def _cond(
    r: Rewriter, equation: core.JaxprEqn, bodies: list[Body], given: Given, xs: list
) -> Results:
    runs = [jax.jit(functools.partial(r.run, body)) for body in bodies]
    shapes = [jax.eval_shape(run, given, *xs[1:])[1] for run in runs]

    def branch(run: Callable[..., Results]) -> Results:
        results, observed = run(given, *xs[1:])
        return results, combined([observed, *(each.neutral() for each in shapes)])

    return lax.switch(xs[0], [functools.partial(branch, run) for run in runs])


def _shard_map(
    r: Rewriter, equation: core.JaxprEqn, bodies: list[Body], given: Given, xs: list
) -> Results:
    params, axes = equation.params, nesting.manual_axes(equation)
    return jax.shard_map(
        functools.partial(Rewriter(r.replace, r.mapped_axes | axes).run, bodies[0]),
        mesh=params["mesh"],
        in_specs=(jax.P(), *params["in_specs"]),
        out_specs=(list(params["out_specs"]), jax.P()),
        axis_names=axes,
        check_vma=params["check_vma"],
    )(given, *xs)


_RULES = {
    "remat2": _checkpoint,
    **dict.fromkeys(nesting.CUSTOM, _custom),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
