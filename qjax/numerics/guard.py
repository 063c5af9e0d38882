"""Raising `NotCalibratedError` from a compiled program.

That takes a call back to Python, which `jax.export` cannot store. Only lowering knows whether a
program is exported, so the check is a primitive.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from qjax.errors import NotCalibratedError


def if_calibrated(is_calibrated: jax.Array, arrays: Any, missing: str) -> Any:
    """`arrays`, or else an error when the program runs. An exported one gets NaN instead."""
    passed = _check.bind(is_calibrated, missing=missing)
    return jax.tree.map(lambda x: jnp.where(passed, x, np.nan), arrays)


def _check_now(passed: Any, *, missing: str) -> Any:
    if not passed:
        raise NotCalibratedError(missing)
    return passed


def _lower(ctx: mlir.LoweringRuleContext, passed: Any, *, missing: str) -> Any:
    def check(passed: jax.Array) -> jax.Array:
        fail = functools.partial(_check_now, False, missing=missing)
        result = jax.ShapeDtypeStruct((), bool)
        return lax.cond(passed, lambda: np.True_, lambda: jax.pure_callback(fail, result))

    if ctx.module_context.lowering_parameters.for_export:
        return [passed]
    return mlir.lower_fun(check, multiple_results=False)(ctx, passed)


_check = Primitive("qjax_calibrated")
_check.def_impl(_check_now)
_check.def_abstract_eval(lambda passed, **_: passed)
batching.primitive_batchers[_check] = lambda xs, _, **kw: (_check.bind(xs[0].all(), **kw), None)
mlir.register_lowering(_check, _lower)
