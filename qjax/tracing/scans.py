"""A scan as the copies of its body."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from qjax.errors import UnsupportedOpError
from qjax.tracing import nesting, source

MAX_EQUATIONS = 100_000


def unrolled(scan: core.JaxprEqn, activations: list[bool], grows: list[bool]) -> Any:
    """A jaxpr with the scan's operands and results.

    Args:
      activations: for each operand, whether it depends on the model's inputs.
      grows: for each carry, whether it starts as a constant and later depends on them. Such a one
        is tied to an activation from the start, so that the first step is like all others.
    """
    length, body = scan.params["length"], scan.params["jaxpr"]
    if not 0 < length * size(body) <= MAX_EQUATIONS:
        raise UnsupportedOpError(
            f"`scan`{source.describe(scan.source_info.traceback)}\nhas {length:,} steps of "
            f"{size(body):,} equations. An integer model holds a copy of each step, and at most "
            f"{MAX_EQUATIONS:,} equations for one scan. Ship fewer steps, with the carry as an "
            "input and an output."
        )
    step = core.jaxpr_as_fun(body)

    def run(*operands: jax.Array) -> list[jax.Array]:
        constants, carry, stacked = nesting.split_scan(scan, operands)
        outputs: list[Any] = []
        for index in range(length)[:: -1 if scan.params["reverse"] else 1]:
            rows = [lax.index_in_dim(x, index, keepdims=False) for x in stacked]
            if not outputs and any(grows):
                *_, anchor = (
                    x for x, on in zip((*constants, *carry, *rows), activations, strict=True) if on
                )
                carry = [
                    _tied(x, anchor) if grown else x for x, grown in zip(carry, grows, strict=True)
                ]
            results = step(*constants, *carry, *rows)
            carry = results[: len(carry)]
            outputs.append(results[len(carry) :])
        outputs = outputs[:: -1 if scan.params["reverse"] else 1]
        return [*carry, *map(jnp.stack, zip(*outputs, strict=True))]

    return jax.make_jaxpr(run)(*(var.aval for var in scan.invars))


def tie(constant: Any, anchor: Any) -> Any:
    """A jaxpr that makes an activation of a constant, so that it can follow the batch size."""
    return jax.make_jaxpr(_tied)(
        *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (constant, anchor))
    )


def _tied(constant: jax.Array, anchor: jax.Array) -> jax.Array:
    return lax.optimization_barrier((constant, anchor))[0]


def size(closed: Any) -> int:
    """How many equations a jaxpr has, with its own scans unrolled."""
    return max(1, sum(map(_size, nesting.opened(closed)[0].eqns)))


def _size(equation: core.JaxprEqn) -> int:
    if equation.primitive.name == "scan":
        return equation.params["length"] * size(equation.params["jaxpr"])
    key = nesting.GROUPING.get(equation.primitive.name)
    return size(equation.params[key]) if key else 1
