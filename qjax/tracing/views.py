"""Looking through the equations that only transpose, broadcast or cast a value."""

from typing import NamedTuple

from qjax.tracing.pointwise import is_identity
from qjax.tracing.program import Equation, Value


class View(NamedTuple):
    """A value as part of a larger array: for each of its axes, which axis of that array it is."""

    value: Value
    axes: tuple[int, ...]  # Meaningless where the value's axis has length 1.

    @classmethod
    def of(cls, value: Value) -> "View":
        return cls(value, tuple(range(len(value.shape))))

    @property
    def sizes(self) -> dict[int, int]:
        """The length along each axis of the larger array along which it varies."""
        return {a: size for a, size in zip(self.axes, self.value.shape, strict=True) if size != 1}

    def shape_within(self, rank: int) -> tuple[int, ...]:
        return tuple(self.sizes.get(axis, 1) for axis in range(rank))

    def operand(self, value: Value) -> "View":
        """An operand of the elementwise equation that makes this value."""
        return View(value, self.axes[: len(value.shape)])

    def source(self) -> "View":
        """The earliest value with the same elements."""
        view = self
        while (equation := view.value.producer) is not None:
            if (axes := _axes_before(equation, view)) is None:
                break
            view = View(equation.inputs[0], axes)
        return view

    def made_by(self, *names: str) -> Equation | None:
        equation = self.value.producer
        return equation if equation is not None and equation.name in names else None


def _axes_before(equation: Equation, view: View) -> tuple[int, ...] | None:
    if is_identity(equation):
        return view.axes
    if equation.name == "broadcast_in_dim":
        return tuple(view.axes[axis] for axis in equation.params["broadcast_dimensions"])
    if equation.name == "tile":
        pairs = zip(equation.inputs[0].shape, view.value.shape, strict=True)
        return view.axes if all(before in (1, after) for before, after in pairs) else None
    if equation.name == "transpose":
        order = list(equation.params["permutation"])
        return tuple(view.axes[order.index(axis)] for axis in range(len(order)))
    if equation.name == "squeeze" or (
        equation.name == "reshape" and not equation.params["dimensions"]
    ):
        shape, long = equation.inputs[0].shape, iter(view.sizes)
        if [size for size in shape if size != 1] == list(view.sizes.values()):
            return tuple(0 if size == 1 else next(long) for size in shape)
    return None
