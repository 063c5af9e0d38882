"""Ops that train as one, and ship as several int16 ops on grids of their own choosing."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.integer.grid import Grid
from qjax.integer.ops.base import Constants, Op, Params, Site
from qjax.integer.ops.moving import MaxPool, Reshape
from qjax.integer.ops.wide import Mul16, Rescale, Table16
from qjax.integer.ops.wide_linear import ScaledSum16
from qjax.kernels.fusion import materialized
from qjax.kernels.sharding import reshaped
from qjax.kernels.windows import Window

UNIT = 2.0**-15  # The scale on which 1 is the end of the range.
# Between its first entries a table of 1 / x is up to 1/8 too high, and that must not saturate.
ROUGH = 0.85
MAX_LENGTH = 2**14 - 1  # With one more for a norm's epsilon.


class Part(NamedTuple):
    """A tensor inside a composite op. The op's own inputs come first."""

    position: int
    grid: Grid


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    op: Op = dataclasses.field(metadata={"static": True})
    inputs: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    site: Site


class Steps:
    """Collects the ops. Most act on rows, laid out as images of one channel: [A, B, length, 1]."""

    def __init__(self, site: Site, leading: tuple[int, int]) -> None:
        self.inputs = [Part(*each) for each in enumerate(site.inputs)]
        self._output = site.output
        self.steps: list[Step] = []
        self._leading = leading

    def add(
        self,
        op: Op,
        *inputs: Part,
        scale: Any = None,
        params: Params | None = None,
        constants: Constants | None = None,
    ) -> Part:
        """By default the op keeps the grid of its first input, and derives its own constants."""
        grid = inputs[0].grid if scale is None else Grid(jnp.float32(scale), jnp.int32(0), 16)
        site = Site(tuple(x.grid for x in inputs), grid)
        site = dataclasses.replace(site, constants=constants or op.derive(params or {}, site))
        self.steps.append(Step(op, tuple(x.position for x in inputs), site))
        return Part(len(self.inputs) + len(self.steps) - 1, grid)

    def rows(self, x: Part, length: int) -> Part:
        return self.add(Reshape((*self._leading, length, 1)), x)

    def rescaled(self, x: Part, scale: Any) -> Part:
        return self.add(Rescale(), x, scale=scale)

    def largest(self, x: Part, length: int) -> Part:
        return self.add(MaxPool(Window((1, length))), x)

    def sum(self, x: Part, length: int, gain: float) -> Part:
        """`gain` times the sum of the codes of each row, on the same grid."""
        return self._sum(x, length, gain, x.grid.scale)

    def table(self, x: Part, function: Callable[[np.ndarray], np.ndarray], scale: Any) -> Part:
        """`function` takes and gives shares of the range, from -1 to 1."""
        entries = np.rint(function(np.linspace(-1, 1, 513)) / UNIT).clip(-32767, 32767)
        return self.add(Table16(), x, scale=scale, constants={"entries": entries.astype(np.int16)})

    def roughly_divided(self, x: Part, length: int, degree: int) -> Part:
        """`x`, with the sum of each row's `x^degree` brought to under 1, but not far under.

        A table spans sums that differ 256-fold. A first round only tames the fullest of long rows.
        """
        most = int(power_of_two(length))
        rounds = [(most, most / 256), (most // 256, 1)] if most > 512 else [(most, 1)]
        for before, after in rounds:
            gain = ROUGH * after ** (1 / degree)
            factor = self._inverse(x, length, degree, gain, before / 256, before)
            x = self.add(Mul16(), x, factor, scale=UNIT)
        return x

    def divided(self, x: Part, length: int, degree: int, least: float) -> Part:
        """`x / sum(x^degree)^(1 / degree)` on the output's grid, for a sum from `least` to 1."""
        factor = self._inverse(x, length, degree, 1, least, 1)
        return self.add(Mul16(), x, factor, scale=self._output.scale)

    def _inverse(
        self, x: Part, length: int, degree: int, gain: float, least: float, most: int
    ) -> Part:
        terms, power = x if degree == 1 else self.add(Mul16(), x, x, scale=UNIT), 1 / degree
        ceiling = power_of_two(gain / least**power)
        return self.table(
            self._sum(terms, length, 1 / most, most * UNIT),
            lambda share: gain / np.maximum(most * share, least) ** power / ceiling,
            ceiling * UNIT,
        )

    def _sum(self, x: Part, length: int, gain: float, scale: Any) -> Part:
        fraction, exponent = np.frexp(abs(gain))
        weight = int(np.sign(gain))
        numbers = {
            "bias": 0,
            "offset": 0,
            "numerator": min(round(fraction * 2**15), 2**15 - 1),
            "divisor": 2 ** (15 - int(exponent)),
        }
        constants: Constants = {
            key: np.array([number], np.int32) for key, number in numbers.items()
        }
        constants |= {
            "weights": np.array([weight], np.int8),
            "clamp": np.array([-32768, 32767], np.int16),
        }
        return self.add(ScaledSum16(Window((1, length))), x, scale=scale, constants=constants)


@dataclasses.dataclass(frozen=True)
class Composite(Op):
    """Along the last axis, which has this `length`, with results from -1 to 1.

    A Reshape to its own shape must follow it, because its steps leave the result in rows.
    """

    has_range = False
    length: int

    def least_wide_scale(self, *inputs: Grid) -> jax.Array:
        return jnp.float32(UNIT)

    def build(self, steps: Steps, *inputs: Part) -> None:
        raise NotImplementedError

    def check(self, name: str, site: Site) -> None:
        """Raises, on the host, if the steps cannot serve these grids."""

    def expand(self, site: Site, leading: tuple[int, int] = (1, -1)) -> list[Step]:
        """NPUs want one image. `integer` keeps the first axis instead, which may be sharded."""
        steps = Steps(site, leading)
        self.build(steps, *steps.inputs)
        return steps.steps

    def integer(self, site: Site, *codes: jax.Array) -> jax.Array:
        tensors = [*map(materialized, codes)]
        for step in self.expand(site, (-1, 1)):
            inputs = (tensors[i] for i in step.inputs)
            tensors.append(materialized(step.op.integer(step.site, *inputs)))
        return reshaped(tensors[-1], codes[0].shape)


def power_of_two(least: float) -> float:
    return 2.0 ** np.ceil(np.log2(least))
