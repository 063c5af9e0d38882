"""The products that a recipe can quantize, and how the axes of their operands are used."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

PRODUCTS = {"dot_general": "dense", "conv_general_dilated": "conv", "ragged_dot_general": "experts"}


class Operand(NamedTuple):
    position: int
    shape: tuple[int, ...]
    dtype: Any
    leaves: frozenset[int]  # The state that it is made from, if it is a weight.
    channel_axes: tuple[int, ...]  # A scale for each of their indices factors out of the sum.
    summed_axis: int  # Blocks run along it.


@dataclasses.dataclass(eq=False)
class Site:
    """One product in the program. Sites with one name use the same weights, and share a range."""

    name: str
    kind: str
    operands: tuple[Operand, ...]
    stack: tuple[int, ...]  # The lengths of the scans over layers that it is in.
    obstacle: str | None = None  # Why it cannot be quantized.

    @property
    def leaves(self) -> frozenset[int]:
        """The state that its weights are made from."""
        return frozenset().union(*(operand.leaves for operand in self.operands))


def operands_of(equation: core.JaxprEqn, leaves: list[frozenset[int]]) -> tuple[Operand, ...]:
    """The operands of a product or of an embedding lookup. None, if it sums nothing."""
    name, params = equation.primitive.name, equation.params
    avals: list[Any] = [atom.aval for atom in equation.invars]
    axes: list[tuple[tuple[int, ...], int]]
    if name == "gather":
        axes = [((0,), 1)]
    elif name == "conv_general_dilated":
        axes = [((spec[0],), spec[1]) for spec in params["dimension_numbers"][:2]]
    else:
        numbers = params.get("dimension_numbers") or (
            params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        )
        axes = [
            (tuple(axis for axis in range(aval.ndim) if axis not in summed), max(summed))
            for aval, summed in zip(avals, numbers[0], strict=False)
            if summed
        ]
    return tuple(
        Operand(position, avals[position].shape, avals[position].dtype, leaves[position], *pair)
        for position, pair in enumerate(axes)
    )


def obstacle(operands: tuple[Operand, ...]) -> str | None:
    if not operands:
        return "it is an outer product, which sums nothing"
    if not all(jnp.issubdtype(operand.dtype, jnp.floating) for operand in operands):
        return "its operands are not real floats"
    return None


def is_embedding_lookup(equation: core.JaxprEqn) -> bool:
    """Whether it takes whole rows from a matrix."""
    shape: Any = getattr(equation.invars[0].aval, "shape", ()) if equation.invars else ()
    return (
        equation.primitive.name == "gather"
        and len(shape) == 2
        and tuple(equation.params["slice_sizes"]) == (1, shape[1])
    )
