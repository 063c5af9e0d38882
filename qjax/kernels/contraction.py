"""The axes of a `dot_general`, and those of the two products that give its gradients."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

Axes = tuple[int, ...]


class Contraction(NamedTuple):
    """Each field has an entry for either side."""

    summed: tuple[Axes, Axes]
    batch: tuple[Axes, Axes]
    ranks: tuple[int, int]

    @classmethod
    def of(cls, numbers: Any, lhs: Any, rhs: Any) -> "Contraction":
        summed, batch = (tuple(tuple(map(int, axes)) for axes in pair) for pair in numbers)
        return cls(summed, batch, (lhs.ndim, rhs.ndim))  # type: ignore[arg-type]

    @property
    def numbers(self) -> Any:
        return self.summed, self.batch

    def free(self, side: int) -> Axes:
        taken = self.summed[side] + self.batch[side]
        return tuple(axis for axis in range(self.ranks[side]) if axis not in taken)

    def in_result(self, side: int) -> Axes:
        """Where the free axes of a side end up."""
        first = len(self.batch[0]) + side * len(self.free(0))
        return tuple(range(first, first + len(self.free(side))))

    def arranged(self, side: int, x: jax.Array) -> jax.Array:
        """An operand with its batch axes first, and its summed ones last."""
        return x.transpose(*self.batch[side], *self.free(side), *self.summed[side])

    def after_arranging(self, side: int) -> "Contraction":
        summed, batch = list(self.summed), list(self.batch)
        summed[side] = tuple(range(self.ranks[side] - len(summed[side]), self.ranks[side]))
        batch[side] = tuple(range(len(batch[side])))
        return Contraction((summed[0], summed[1]), (batch[0], batch[1]), self.ranks)

    def along_result(self, side: int, scale: jax.Array) -> jax.Array:
        """Scales that are constant along the sum, shaped to broadcast against the result."""
        if not scale.ndim:
            return scale
        kept = lax.squeeze(self.arranged(side, scale), range(-len(self.summed[side]), 0))
        return lax.expand_dims(kept, self.in_result(1 - side))

    def backward(self, side: int) -> tuple["Contraction", Axes]:
        """The product that gives this side's gradient, with the result's gradient in its place.

        Also which axis of the operand each axis of that product is.
        """
        other, shared = 1 - side, tuple(range(len(self.batch[0])))
        of_result = self.in_result(other), shared, len(shared + self.free(0) + self.free(1))
        of_other = self.free(other), self.batch[other], self.ranks[other]
        summed = tuple(self.summed[side][i] for i in np.argsort(self.summed[other]))
        order = summed + self.free(side) if side else self.free(side) + summed
        sides: Any = (of_other, of_result) if side else (of_result, of_other)
        return Contraction(*zip(*sides, strict=True)), self.batch[side] + order
