"""The new weights and ranges. They stay on the host until all are done."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.tuning.plans import Use, weight_of
from qjax.tuning.views import View
from qjax.xla.roundings import FITTED


class Results:
    def __init__(self, state: Sequence[Any]) -> None:
        self._state = state
        self._leaves: dict[int, np.ndarray] = {}
        self._ranges: dict[str, np.ndarray] = {}

    def original(self, view: View) -> np.ndarray:
        return view.read(np.asarray(self._state[view.leaf])).astype(np.float32)

    def trial(self, view: View, values: np.ndarray) -> jax.Array:
        """The original leaf with these values in it."""
        view.write(leaf := np.array(self._state[view.leaf]), values)
        return self._placed(view.leaf, leaf)

    def write(self, view: View, values: np.ndarray) -> None:
        if view.leaf not in self._leaves:
            self._leaves[view.leaf] = np.array(self._state[view.leaf])
        view.write(self._leaves[view.leaf], values)

    def set_ranges(self, use: Use, ranges: np.ndarray) -> None:
        """From (batch, out, groups, 2)."""
        assert use.spec
        shape, order = use.spec.scale_shape(weight_of(use.site).shape), use.layout.order
        ranges = ranges.reshape(*(shape[axis] for axis in order), 2)
        if (name := use.site.name + FITTED) not in self._ranges:
            self._ranges[name] = np.empty((*use.site.stack, *shape, 2), np.float32)
        self._ranges[name][use.index] = ranges.transpose(*np.argsort(order), len(order))

    def finished(self) -> tuple[dict[int, jax.Array], dict[str, jax.Array]]:
        leaves = {n: self._placed(n, self._leaves.pop(n)) for n in list(self._leaves)}
        return leaves, {name: jnp.asarray(x) for name, x in self._ranges.items()}

    def _placed(self, number: int, leaf: np.ndarray) -> jax.Array:
        old = self._state[number]
        is_placed = isinstance(old, jax.Array) and old.committed
        return jax.device_put(leaf, old.sharding if is_placed else None)
