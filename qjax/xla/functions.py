"""`dot_general` and `conv_general_dilated`, for quantized arrays and for quantizing float ones."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax.errors import RecipeError
from qjax.kernels import weights
from qjax.kernels.contraction import Contraction
from qjax.kernels.scaled import runs_on_codes, scaled_dot
from qjax.numerics import PackedQArray, QArray
from qjax.numerics.checks import as_array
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
        options = {"out_sharding": out_sharding}
        return _on_floats(lax.dot_general, lhs, rhs, arguments, options, recipe, key)
    if isinstance(lhs, QArray) and isinstance(rhs, QArray):
        axes = Contraction.of(dimension_numbers, lhs, rhs)
        return _on_codes(lhs, rhs, axes, preferred_element_type, out_sharding)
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
    return _on_floats(lax.conv_general_dilated, lhs, rhs, args, kwargs, recipe, key)


def _has_codes(recipe: RecipeLike | None, *factors: Factor) -> bool:
    found = any(isinstance(x, QArray | PackedQArray) for x in factors)
    if found and recipe is not None:
        raise TypeError("A recipe quantizes float operands, and one of these is quantized already.")
    return found


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _on_codes(lhs: QArray, rhs: QArray, axes: Contraction, dtype: Any, sharding: Any) -> jax.Array:
    a, b = (q.spec.element.decode(q.codes) for q in (lhs, rhs))
    lax.dot_general(a, b, axes.numbers, out_sharding=sharding)  # For its checks alone.
    if not runs_on_codes(lhs.spec, rhs.spec, axes):
        return weights.product(lhs, rhs, axes.numbers, dtype, out_sharding=sharding)
    dtype = dtype or jnp.promote_types(lhs.dtype, rhs.dtype)
    return scaled_dot(lhs, rhs, axes.numbers, dtype, sharding)


def _on_floats(
    op: Callable[..., jax.Array],
    lhs: Any,
    rhs: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    source: RecipeLike | None,
    key: jax.Array | None,
) -> jax.Array:
    if source is None:
        return op(lhs, rhs, *args, **kwargs)
    if (recipe := Recipe.load(source)).target != "xla":
        raise RecipeError("One product takes a recipe with target: xla. This one is for integers.")
    options = tuple((name, _hashable(value)) for name, value in kwargs.items())
    return _with_recipe(op, _hashable(args), options, recipe, as_array(lhs), as_array(rhs), key)


def _hashable(x: Any) -> Any:
    """`lax` takes axes, strides and padding in any kind of sequence."""
    x = x.tolist() if isinstance(x, np.ndarray | jax.Array) else x
    return tuple(map(_hashable, x)) if type(x) in (list, tuple) else x


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _with_recipe(
    op: Callable[..., jax.Array],
    args: tuple[Any, ...],
    options: tuple[tuple[str, Any], ...],
    recipe: Recipe,
    lhs: jax.Array,
    rhs: jax.Array,
    key: jax.Array | None,
) -> jax.Array:
    def multiply(state: list[jax.Array], inputs: list[jax.Array]) -> jax.Array:
        return op(*inputs, *state, *args, **dict(options))

    engine = XlaEngine(multiply, [rhs], [lhs], ["rhs"], frozenset([0]), recipe)
    if engine.range_shapes or recipe.start_step:
        raise RecipeError("This recipe needs state, which one product has not. Use wrap.")
    if not any(engine.roundings.values()):
        reason = engine.sites[0].obstacle or "no rule gives it a format"
        raise RecipeError(f"The recipe cannot quantize this product: {reason}.")
    seed = None if key is None else jax.random.bits(key, (), jnp.uint32)
    return engine.run([rhs], [lhs], {}, seed=seed)[0]
