"""The arguments of a call, split into arrays and a hashable rest."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.wrapping.settings import snapshot


class Arguments:
    """A batch or an example that has keyword arguments: `Arguments(tokens, mask=mask)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    @classmethod
    def of(cls, batch: Any, **options: Any) -> "Arguments":
        """A plain tuple stands for several arguments."""
        if isinstance(batch, Arguments):
            return cls(*batch.args, **options | batch.kwargs)
        return cls(*batch, **options) if type(batch) is tuple else cls(batch, **options)


def each_batch(batches: Iterable[Any], batch_rank: int | None = None) -> Iterator[Any]:
    """The batches that a user gave. One array will do only if it is a stack of such batches."""
    is_one_array = hasattr(batches, "ndim") and batches.ndim - 1 != batch_rank
    if is_one_array or isinstance(batches, Mapping):
        raise TypeError("Expected an iterable of batches. For one batch x, pass [x].")
    rest = iter(batches)
    if not (first := list(itertools.islice(rest, 1))):
        raise ValueError("Got no batches. Was the iterator used up already?")
    return itertools.chain(iter(first), rest)


class _Slot(enum.Enum):
    INPUT = enum.auto()
    KEY = enum.auto()
    NODE = enum.auto()  # An object with state of its own, such as nnx.Rngs.


@dataclasses.dataclass(frozen=True)
class Signature:
    """The structure of (args, kwargs), with a slot for each leaf that is not a plain option."""

    tree: Any
    leaves: tuple[Any, ...] = dataclasses.field(hash=False)
    settings: list[Any] = dataclasses.field(hash=False)  # A snapshot of the options.

    def fill(self, inputs: Iterable[Any], keys: Iterator[Any], nodes: Iterator[Any]) -> Arguments:
        sources = {_Slot.INPUT: iter(inputs), _Slot.KEY: keys, _Slot.NODE: nodes}
        args, kwargs = self.tree.unflatten(
            next(sources[leaf]) if isinstance(leaf, _Slot) else leaf for leaf in self.leaves
        )
        return Arguments(*args, **kwargs)

    def completing(
        self, given: Arguments, make_node: Callable[[], Any] = lambda: None
    ) -> Arguments:
        """`given`, with those options and random streams of this signature that it lacks."""
        nodes = (make_node() for _ in itertools.count())
        own = self.fill(
            itertools.repeat(_Slot.INPUT), map(jax.random.key, itertools.count()), nodes
        )
        args = itertools.takewhile(lambda arg: not _has_inputs(arg), own.args[len(given.args) :])
        kwargs = {name: value for name, value in own.kwargs.items() if not _has_inputs(value)}
        return Arguments(*given.args, *args, **kwargs | given.kwargs)

    def starts_with_list(self) -> bool:
        args, _ = self.tree.unflatten(self.leaves)
        return bool(args) and isinstance(args[0], list | Iterator)

    def input_tree(self) -> Any:
        """The structure of the arguments that an integer model takes."""
        args, kwargs = self.tree.unflatten(self.leaves)
        for name, value in kwargs.items():
            if _has_inputs(value):
                raise TypeError(
                    f"The keyword argument {name!r} holds an array. An integer model takes its "
                    "inputs by position."
                )
        holding = tuple(filter(_has_inputs, args))
        if not holding or any(leaf is not _Slot.INPUT for leaf in jax.tree.leaves(holding)):
            raise TypeError(
                "An integer model's inputs must be arrays, or containers of arrays only."
            )
        return jax.tree.structure(holding)


class Split(NamedTuple):
    signature: Signature
    inputs: list[Any]
    keys: list[jax.Array]
    nodes: list[Any]

    def shapes(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        canonical = jax.dtypes.canonicalize_dtype
        return tuple(jax.ShapeDtypeStruct(x.shape, canonical(x.dtype)) for x in self.inputs)


def split(arguments: Arguments, is_node: Callable[[Any], bool] = lambda leaf: False) -> Split:
    def slot(leaf: Any) -> Any:
        if is_node(leaf):
            return _Slot.NODE
        if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.number):
            return leaf
        return _Slot.KEY if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else _Slot.INPUT

    leaves, tree = jax.tree.flatten((arguments.args, arguments.kwargs), is_node)
    slots = tuple(map(slot, leaves))
    inputs, keys, nodes = (
        [leaf for leaf, its in zip(leaves, slots, strict=True) if its is kind] for kind in _Slot
    )
    return Split(Signature(tree, slots, snapshot(slots)), inputs, keys, nodes)


def _has_inputs(tree: Any) -> bool:
    return any(leaf is _Slot.INPUT for leaf in jax.tree.leaves(tree))
