"""The arguments of a call, split into arrays and a hashable rest."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx


class _Slot(enum.Enum):
    INPUT = enum.auto()
    KEY = enum.auto()
    RNGS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Signature:
    """The structure of (args, kwargs), with a slot for each leaf that is not a plain option."""

    tree: Any
    leaves: tuple[Any, ...] = dataclasses.field(hash=False)
    input_tree: Any  # Of the positional arguments that hold inputs.

    def fill(
        self, inputs: Sequence[Any], keys: Iterator[jax.Array], rngs: Iterator[nnx.Rngs]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        sources = {_Slot.INPUT: iter(inputs), _Slot.KEY: keys, _Slot.RNGS: rngs}
        return self.tree.unflatten(
            next(sources[leaf]) if isinstance(leaf, _Slot) else leaf for leaf in self.leaves
        )


class Arguments(NamedTuple):
    signature: Signature
    inputs: list[Any]
    keys: list[jax.Array]
    rngs: list[nnx.Rngs]


def split(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    for name, value in kwargs.items():
        if _Slot.INPUT in _slots(value):
            raise TypeError(
                f"The keyword argument {name!r} holds an array. Pass inputs by position."
            )
    holding = tuple(arg for arg in args if _Slot.INPUT in _slots(arg))
    if not holding or any(slot is not _Slot.INPUT for slot in _slots(holding)):
        raise TypeError(
            "A model's inputs must be arrays, or containers of arrays only; got "
            f"({', '.join(type(arg).__name__ for arg in args)})."
        )
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)), _is_rngs)
    slots = tuple(map(_slot, leaves))
    inputs, keys, rngs = (
        [leaf for leaf, slot in zip(leaves, slots, strict=True) if slot is kind] for kind in _Slot
    )
    return Arguments(Signature(tree, slots, jax.tree.structure(holding)), inputs, keys, rngs)


def _slots(tree: Any) -> list[Any]:
    return [_slot(leaf) for leaf in jax.tree.leaves(tree, _is_rngs)]


def _slot(leaf: Any) -> Any:
    if _is_rngs(leaf):
        return _Slot.RNGS
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")) or isinstance(leaf, type):
        return leaf
    return _Slot.KEY if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else _Slot.INPUT


def _is_rngs(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Rngs)
