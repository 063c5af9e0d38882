"""Norms and softmax.

Each divides a row by a statistic of that row. A table of 1 / x or 1 / sqrt(x) is precise only over
a narrow range, and rows differ widely. But the result does not depend on a row's gain, so rough
divisions first bring each row near to the size at which the last one is precise.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from qjax.integer.ops.base import Params, Site
from qjax.integer.ops.composite import ROUGH, UNIT, Composite, Part, Steps, power_of_two
from qjax.integer.ops.moving import Concat, Pad, Slice
from qjax.integer.ops.stored import Constant
from qjax.integer.ops.wide import Add16, Mul16

_REACH = 12  # exp(-12) rounds to 0.


@dataclasses.dataclass(frozen=True)
class Normalize(Composite):
    """`d / sqrt(sum(d^2) + epsilon)`, where d is the row, less its mean if it is `centred`."""

    centred: bool
    epsilon: float

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        d = xs[0] - xs[0].mean(-1, keepdims=True) if self.centred else xs[0]
        return d * jax.lax.rsqrt(jnp.square(d).sum(-1, keepdims=True) + max(self.epsilon, 1e-24))

    def build(self, steps: Steps, *inputs: Part) -> None:
        x, length, extra = steps.rows(inputs[0], self.length), self.length, math.sqrt(self.epsilon)
        least = power_of_two(extra / 32767) if extra else 0
        if self.centred:
            mean, scale = steps.sum(x, length, 1 / length), jnp.maximum(2 * x.grid.scale, least)
            x = steps.add(Add16(subtract=True), x, mean, scale=scale)
        elif extra:
            x = steps.rescaled(x, jnp.maximum(x.grid.scale, least))
        if extra:  # As one more element of the row, epsilon follows each change of its gain.
            x, length = steps.add(Pad(((0, 0), (0, 0), (0, 1), (0, 0)), extra), x), length + 1

        ends = steps.largest(x, length), steps.largest(steps.sum(x, 1, -1), length)
        gain = steps.table(
            steps.largest(steps.add(Concat(2), *ends), 2),
            lambda share: ROUGH / np.maximum(256 * share, 1),
            2.0**-7 * UNIT / x.grid.scale,
        )
        x = steps.add(Mul16(), x, gain, scale=UNIT)
        x = steps.roughly_divided(x, length, 2)
        x = steps.divided(x, length, 2, 1 / 128)
        if extra:
            whole = (None, None, 1)
            steps.add(Slice((whole, whole, (None, self.length, 1), whole)), x)


@dataclasses.dataclass(frozen=True)
class MaskedSoftmax(Composite):
    """Of `beta` times the first input. Each further input hides the positions where it is 1.

    As in Flax, a row that is hidden whole comes out even.
    """

    beta: float = 1.0

    def real(self, params: Params, *xs: jax.Array) -> jax.Array:
        def hide(logits: jax.Array, hidden: jax.Array) -> jax.Array:
            return jnp.where(hidden > 0.5, np.finfo(np.float32).min, logits)

        return jax.nn.softmax(functools.reduce(hide, xs[1:], xs[0] * self.beta))

    def check(self, name: str, site: Site) -> None:
        if (step := float(site.inputs[0].scale) * self.beta) > 1:
            raise ValueError(
                f"The inputs of {name!r} reach about {step * 2**14:.0e}, too far for 16 bits to "
                "tell them apart. If they hold a mask, apply it with jnp.where."
            )

    def build(self, steps: Steps, *inputs: Part) -> None:
        (x, *masks), fine = inputs, power_of_two(_REACH / self.beta) * UNIT
        # On this grid, the lowest code is out of the reach of any that is not hidden.
        roomy = 2 * jnp.maximum(x.grid.scale, fine)
        for hidden in masks:
            lowest = {"codes": np.array([-32768], np.int16)}
            big = steps.add(Constant(), scale=roomy / hidden.grid.scale / 2**10, constants=lowest)
            penalty = steps.add(Mul16(), hidden, big, scale=4 * roomy)
            x = steps.add(Add16(), x, penalty, scale=roomy)

        x = steps.rows(x, self.length)
        x = steps.add(Add16(subtract=True), x, steps.largest(x, self.length), scale=fine)
        x = steps.table(x, lambda share: np.exp(share.clip(max=0) * fine / UNIT * self.beta), UNIT)
        x = steps.roughly_divided(x, self.length, 1)
        steps.divided(x, self.length, 1, 1 / 4)
