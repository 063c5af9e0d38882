"""Which of a model's variables a file holds, and under which names."""

import functools
from typing import Any

import jax
from flax import linen, nnx

from qjax.serving.weight import is_packed

# What a model notes down about its inputs is no part of its file.
RECORDS = (nnx.Cache, nnx.Intermediate)


def named(tree: Any, at: tuple[Any, ...] = ()) -> list[tuple[str, Any]]:
    """The leaves, under the same names whether or not Linen has boxed them."""
    keystr = functools.partial(jax.tree_util.keystr, simple=True)

    def is_leaf(x: Any) -> bool:
        return is_packed(x) or isinstance(x, linen.meta.AxisMetadata)

    return [
        (name_of((*at, *(keystr((key,)) for key in keys))), leaf)
        for keys, x in jax.tree.leaves_with_path(tree, is_leaf)
        for leaf in jax.tree.leaves(x, is_packed)
    ]


def name_of(at: tuple[Any, ...]) -> str:
    return "/".join(map(str, at)) or "params"
