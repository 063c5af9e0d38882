"""`dot_general` and `conv_general_dilated`, for quantized arrays and for quantizing float ones."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax.errors import RecipeError
from qjax.kernels import weights
from qjax.kernels.contraction import Contraction
from qjax.kernels.scaled import runs_on_codes, scaled_dot
from qjax.numerics import PackedQArray, QArray
from qjax.recipe import Recipe
from qjax.xla.engine import XlaEngine

Factor = ArrayLike | QArray | PackedQArray
RecipeLike = str | os.PathLike[str] | Recipe


def dot_general(
    lhs: Factor,
    rhs: Factor,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    recipe: RecipeLike | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """`lax.dot_general`, with an array, a `QArray` or a packed one on either side.

    Args:
      recipe: for two arrays, how to quantize them, as `wrap` would a dense layer with the input
        `lhs` and the weights `rhs`. With "fp8" or "int8-training", gradients are quantized too.
      key: varies the stochastic rounding of gradients, which otherwise depends on the data alone.
    """
    if not _has_codes(recipe, lhs, rhs):
        arguments = dimension_numbers, precision, preferred_element_type
        return _on_floats(
            lambda a, b: lax.dot_general(a, b, *arguments, out_sharding=out_sharding),
            lhs,
            rhs,
            recipe,
            key,
        )
    if isinstance(lhs, QArray) and isinstance(rhs, QArray):
        check = functools.partial(
            lax.dot_general, dimension_numbers=dimension_numbers, out_sharding=out_sharding
        )
        jax.eval_shape(lambda: check(*(q.spec.element.decode(q.codes) for q in (lhs, rhs))))
        if runs_on_codes(lhs.spec, rhs.spec, Contraction.of(dimension_numbers, lhs, rhs)):
            dtype = preferred_element_type or jnp.promote_types(lhs.dtype, rhs.dtype)
            return scaled_dot(lhs, rhs, dimension_numbers, dtype, out_sharding)
    return weights.product(
        lhs, rhs, dimension_numbers, preferred_element_type, out_sharding=out_sharding
    )


def conv_general_dilated(
    lhs: Factor,
    rhs: Factor,
    *args: Any,
    recipe: RecipeLike | None = None,
    key: jax.Array | None = None,
    **kwargs: Any,
) -> jax.Array:
    """`lax.conv_general_dilated`, with the operands and the further arguments of `dot_general`."""
    if _has_codes(recipe, lhs, rhs):
        return weights.convolution(lhs, rhs, *args, **kwargs)
    return _on_floats(
        lambda a, b: lax.conv_general_dilated(a, b, *args, **kwargs), lhs, rhs, recipe, key
    )


def _has_codes(recipe: RecipeLike | None, *factors: Factor) -> bool:
    found = any(isinstance(x, QArray | PackedQArray) for x in factors)
    if found and recipe is not None:
        raise TypeError("A recipe quantizes float operands, and one of these is quantized already.")
    return found


def _on_floats(
    multiply: Callable[..., jax.Array], lhs: Any, rhs: Any, source: RecipeLike | None, key: Any
) -> jax.Array:
    if source is None:
        return multiply(lhs, rhs)
    if (recipe := Recipe.load(source)).target != "xla":
        raise RecipeError("One product takes a recipe with target: xla. This one is for integers.")
    arguments = [jnp.asarray(rhs)], [jnp.asarray(lhs)]
    engine = XlaEngine(
        lambda state, inputs: multiply(*inputs, *state), *arguments, ["rhs"], frozenset([0]), recipe
    )
    if engine.range_shapes or recipe.start_step:
        raise RecipeError("This recipe needs state, which one product has not. Use wrap.")
    if not any(engine.roundings.values()):
        reason = engine.sites[0].obstacle or "no rule gives it a format"
        raise RecipeError(f"The recipe cannot quantize this product: {reason}.")
    seed = None if key is None else jax.random.bits(key, (), jnp.uint32)
    return engine.run(*arguments, {}, seed=seed)[0]
