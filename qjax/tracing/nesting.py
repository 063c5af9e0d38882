"""How JAX's higher-order primitives hold their bodies. This differs between JAX's versions."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from qjax.tracing import source

# Calls that only group equations, with the parameter that holds them.
GROUPING = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
# Calls that carry a gradient rule. Their body is the parameter "call_jaxpr".
CUSTOM = ("custom_jvp_call", "custom_vjp_call")


def opened(closed: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def is_softmax(equation: core.JaxprEqn) -> bool:
    """Whether it is JAX's own softmax, which later versions wrap in a rule for its gradient."""
    if equation.primitive.name not in CUSTOM:
        return False
    body = opened(equation.params["call_jaxpr"])[0]
    return source.is_library_function(body) and body.debug_info.func_name == "_softmax"


def bind(equation: core.JaxprEqn, arrays: Sequence[Any], **changed: Any) -> list[jax.Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changed))
    return list(result) if primitive.multiple_results else [result]


def split_scan(equation: core.JaxprEqn, operands: Sequence[Any]) -> tuple[list, list, list]:
    """The constants, the carry and the scanned operands."""
    if "ft_in" in equation.params:
        constants, carry, _ = map(len, equation.params["ft_in"].unpack())
    else:
        constants, carry = equation.params["num_consts"], equation.params["num_carry"]
    return _split(operands, constants, carry)


def split_while(equation: core.JaxprEqn, operands: Sequence[Any]) -> tuple[list, list, list]:
    """The constants of the condition, those of the body, and the carry."""
    return _split(operands, equation.params["cond_nconsts"], equation.params["body_nconsts"])


def manual_axes(equation: core.JaxprEqn) -> frozenset[str]:
    """The mesh axes over which a `shard_map` maps."""
    return equation.params["newly_manual_axes"]


def _split(operands: Sequence[Any], first: int, second: int) -> tuple[list, list, list]:
    items = list(operands)
    return items[:first], items[first : first + second], items[first + second :]
