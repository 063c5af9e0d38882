"""Giving a layer other params, by changing the state from which the model computes them.

The model may transpose a kernel, or fold a batch norm in any way. So a change goes back through
the derivative, and counts only if the params then come out as wanted.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.integer.lifting import Lifted
from qjax.integer.lifting.builder import MakeParams
from qjax.integer.ops import Params
from qjax.tracing.constants import RepeatableEvaluator
from qjax.tracing.program import Value

Leaves = dict[int, Any]  # Some of the state's arrays, by their number in it.
_TOLERANCE = 2.0**-6  # The state may be bfloat16.


class Editor:
    """Holds the state as it has been changed so far."""

    def __init__(self, lifted: Lifted, state: Sequence[Any], trained: frozenset[int]) -> None:
        self.state, self._original = list(state), state
        reads = {name: _leaves_read(make) for name, make in lifted.params.items()}
        leaves = {name: {leaf for read in own for leaf in read} for name, own in reads.items()}
        readers = collections.Counter(leaf for own in leaves.values() for leaf in own)
        self.layers = {
            name: Layer(functools.partial(_params, lifted, name), own, trained)
            for name, own in reads.items()
            if name in lifted.learned.weights
            and all(readers[leaf] == 1 for leaf in leaves[name])
            and all(jnp.issubdtype(state[leaf].dtype, jnp.floating) for leaf in leaves[name])
        }

    def leaves_of(self, name: str) -> Leaves:
        return {leaf: np.asarray(self.state[leaf]) for leaf in self.layers[name].leaves}

    def keep(self, leaves: Leaves) -> None:
        for number, x in leaves.items():
            old = self._original[number]
            self.state[number] = jax.device_put(x, old.sharding if _is_placed(old) else None)

    @property
    def changed(self) -> Leaves:
        pairs = enumerate(zip(self.state, self._original, strict=True))
        return {number: new for number, (new, old) in pairs if new is not old}


class Layer:
    """A layer that shares no state with another. Each change gives None if it cannot be made."""

    def __init__(
        self, params: Callable[[Leaves], Params], reads: list[list[int]], trained: frozenset[int]
    ) -> None:
        self._params, self._trained = jax.jit(params), trained
        self._pull = jax.jit(lambda leaves, change: jax.vjp(params, leaves)[1](change)[0])
        self._kernel, self._epilogue = reads[0], [leaf for read in reads[1:] for leaf in read]
        self.leaves = {*self._kernel, *self._epilogue}

    def params(self, leaves: Leaves) -> Params:
        return jax.device_get(self._params(leaves))

    def with_weights(self, leaves: Leaves, weights: np.ndarray) -> Leaves | None:
        return self._assign(leaves, "weights", weights, self._kernel)

    def with_bias(self, leaves: Leaves, bias: np.ndarray) -> Leaves | None:
        """As early as can be: a live batch norm corrects the mean itself, and must not again."""
        return self._assign(leaves, "bias", bias, self._epilogue)

    def scaled(self, leaves: Leaves, factors: np.ndarray) -> Leaves | None:
        """With each output channel multiplied. As late as can be, or a batch norm would undo it."""
        params, late = self.params(leaves), [n for n in self._epilogue[::-1] if n in self._trained]
        if "gain" not in params or len(late) == len(self._epilogue):
            new = self.with_weights(leaves, params["weights"] * factors)
        else:
            new = self._assign(leaves, "gain", params["gain"] * factors, late)
        return new and self._assign(new, "bias", params["bias"] * factors, late)

    def _assign(
        self, leaves: Leaves, key: str, wanted: np.ndarray, candidates: Iterable[int]
    ) -> Leaves | None:
        params = self.params(leaves)
        if np.allclose(params[key], wanted, rtol=1e-6, atol=0):
            return leaves
        zeros = jax.tree.map(np.zeros_like, params)
        slopes, moves = (
            jax.device_get(self._pull(leaves, zeros | {key: np.float32(change)}))
            for change in (np.ones_like(wanted), wanted - params[key])
        )
        # A gain multiplies the bias before it, so that one is set afterwards.
        goal = {k: x for k, x in (params | {key: wanted}).items() if (key, k) != ("gain", "bias")}
        for leaf in candidates:
            squares = np.square(slopes[leaf], dtype=np.float64)
            move = np.float64(moves[leaf]) / np.where(squares > 0, squares, np.inf)
            new = leaves | {leaf: (leaves[leaf] + move).astype(leaves[leaf].dtype)}
            found = self.params(new)
            if squares.any() and all(_is_near(found[k], x) for k, x in goal.items()):
                return new
        return None


def _leaves_read(make: MakeParams) -> list[list[int]]:
    """The leaves of each constant that the params are made from. A kernel is read first."""
    reads = []

    def resolve(value: Value) -> jax.Array:
        reads.append(sorted(value.leaves))
        return jnp.zeros(value.shape, value.dtype)

    jax.eval_shape(lambda: make(resolve))
    return reads


def _params(lifted: Lifted, name: str, leaves: Leaves) -> Params:
    known = ((lifted.program.state[number], x) for number, x in leaves.items())
    return lifted.params[name](RepeatableEvaluator(known))


def _is_near(found: np.ndarray, wanted: np.ndarray) -> bool:
    return bool(np.abs(found - wanted).max() <= _TOLERANCE * np.abs(wanted).max())


def _is_placed(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.committed
