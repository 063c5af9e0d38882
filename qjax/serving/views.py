"""Where the elements of an array lie in the parameter that it was moved out of."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

# One axis of a moved array, as nested loops over the flat parameter: (length, stride), outermost
# first. Transposes and reshapes that come to the same thing give the same loops.
Walk = tuple[tuple[int, int], ...]
Axis = Walk | int  # A number stands for that axis of the indices of a gather.


class Scanned(NamedTuple):
    depth: int  # How many scans over layers lie outside this one.


class Pick(NamedTuple):
    """An axis that was indexed away: by a number, by a scan, or by the equation at a site."""

    walk: Walk
    index: Any


@dataclasses.dataclass(frozen=True)
class View:
    """Attributes:
    leaf: the parameter's place in the state.
    axes: those of the moved array.
    picks: in order. Only the last can be a gather.
    casts: the dtypes that have rounded it on the way.
    """

    leaf: int
    axes: tuple[Axis, ...]
    picks: tuple[Pick, ...] = ()
    casts: tuple[str, ...] = ()

    @property
    def gathered(self) -> list[int]:
        """Where each axis of the gather's indices is."""
        return [self.axes.index(i) for i in sorted(a for a in self.axes if isinstance(a, int))]

    def transposed(self, order: Sequence[int]) -> "View":
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None if an axis would end in the middle of a loop."""
        if self.gathered:
            return None
        loops, axes = list(joined(self.axes)), []
        for size in shape:
            taken = []
            while size > 1:
                length, stride = loops.pop(0)
                if max(size, length) % min(size, length):
                    return None
                if length > size:
                    loops.insert(0, (length // size, stride))
                    length, stride = size, stride * (length // size)
                taken.append((length, stride))
                size //= length
            axes.append(tuple(taken))
        return dataclasses.replace(self, axes=tuple(axes))

    def picked(self, axis: int, index: Any, in_its_place: Sequence[Axis]) -> "View | None":
        if self.gathered:
            return None
        axes = (*self.axes[:axis], *in_its_place, *self.axes[axis + 1 :])
        pick = Pick(joined([self.axes[axis]]), index)
        return dataclasses.replace(self, axes=axes, picks=(*self.picks, pick))


def whole(shape: Sequence[int]) -> tuple[Walk, ...]:
    """The axes of a parameter itself."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(joined([(loop,)]) for loop in zip(shape, strides, strict=True))


def joined(axes: Iterable[Axis]) -> Walk:
    """The axis that a reshape makes of these. Those of a gather count as 1 long."""
    loops: list[tuple[int, int]] = []
    for length, stride in _loops(axes)[0]:
        if loops and loops[-1][1] == length * stride:
            loops[-1] = (loops[-1][0] * length, stride)
        elif length > 1:
            loops.append((length, stride))
    return tuple(loops)


def length(walk: Axis) -> int:
    return math.prod(count for count, _ in joined([walk]))


@functools.partial(jax.jit, static_argnums=1)
def arranged(parameter: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """The array with these axes, which must cover the parameter."""
    loops, in_memory = _loops(axes)
    split = parameter.reshape([count for count, _ in in_memory])
    return split.transpose([in_memory.index(loop) for loop in loops]).reshape([*map(length, axes)])


def restored(x: jax.Array, axes: Sequence[Walk], shape: Sequence[int]) -> jax.Array:
    """The inverse of `arranged`."""
    loops, in_memory = _loops(axes)
    split = x.reshape([count for count, _ in loops])
    return split.transpose([loops.index(loop) for loop in in_memory]).reshape(shape)


def _loops(axes: Iterable[Axis]) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    loops = [loop for walk in axes if isinstance(walk, tuple) for loop in walk]
    return loops, sorted(loops, key=lambda loop: -loop[1])
