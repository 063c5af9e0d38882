"""A model as pure functions of flat lists of arrays. Each framework's adapter provides one."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from qjax.recipe import Recipe
from qjax.wrapping.arguments import Arguments, Signature, split


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Path:
    """Where a variable is: in which collection or argument, then under which names."""

    parts: tuple[Any, ...]

    def __str__(self) -> str:
        return "/".join(map(str, self.parts[1:]))


class Leaf(NamedTuple):
    path: Path
    is_trained: bool
    is_weight: bool  # Trained or frozen, but no record of the inputs, and not the quantizer's.
    step_of: str | None = None  # For the parameter of a learned step size, its name.


Changes = list[tuple[Path, Any]]


class Subject(Protocol):
    """Hashable, and free of arrays. Two are equal only if their models' settings are."""

    def leaves(self) -> list[Leaf]:
        """One for each array of the state, which PRNG keys among the arguments may follow."""

    def call(
        self,
        method: str,
        signature: Signature,
        state: Sequence[Any],
        inputs: Sequence[Any],
        *,
        as_shipped: bool = False,
    ) -> tuple[Any, Changes]:
        """The float model's output, and the variables that it changed.

        `as_shipped` puts it in eval mode first, and makes up any random streams.
        """


@dataclasses.dataclass(frozen=True)
class Example:
    method: str
    signature: Signature
    inputs: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(
        cls, method: str, example: tuple[Any, ...], options: Mapping[str, Any]
    ) -> "Example | None":
        """From the arguments of a `wrap`, if they hold an example."""
        given = split(Arguments.of(example[0] if len(example) == 1 else example, **options))
        return cls(method, given.signature, given.shapes()) if example else None


def required(example: Example | None) -> Example:
    if example is None:
        raise TypeError("To convert a model, give an example of its inputs when you wrap it.")
    return example


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything about one call but its arrays."""

    subject: Subject
    recipe: Recipe
    method: str
    signature: Signature
    # The call that an integer model ships. Without one, it is this call itself.
    example: Example | None

    def in_float(self, state: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, Changes]:
        return self.subject.call(self.method, self.signature, state, inputs)


Prepared = tuple[Call, list[Any], list[Any]]  # A call, with its state and its inputs.
