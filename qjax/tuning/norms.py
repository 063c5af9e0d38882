"""Norms whose parameters can absorb a factor for each input of the layers that they feed.

A weight's rows for large inputs are then stored larger, and so rounded more finely, as in AWQ
(Lin et al., 2023). The model's function stays the same.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qjax.tracing.program import Equation, Evaluator, Value, ancestry
from qjax.tuning.plans import Plan, Use, weight_of
from qjax.tuning.views import KEEP, View, only_moves, view_of


class Norm(NamedTuple):
    parameters: list[View]  # Its result is proportional to these, channel by channel.
    uses: list[int]


def foldable_norms(plan: Plan, weights: Sequence[Sequence[int]]) -> list[Norm]:
    """Only those that open a residual branch. Other methods may well return the others' results."""
    search, fed = _Search(plan), collections.defaultdict(list)
    for number, *others in weights:
        if not others and _sums_last_axis(use := plan.uses[number]):
            fed[use.operands[0]].append(number)
    residuals = {use.residual: number for number, use in enumerate(plan.uses) if use.residual}
    results = {use.result for use in plan.uses}
    norms = []
    for x, numbers in fed.items():
        if not (path := search.proportional(x)):
            continue
        made = ancestry([x], lambda value: value in residuals or value in results)
        opens_branch = any(residuals.get(v, -1) >= numbers[0] for e in made for v in e.inputs)
        allowed = {plan.uses[n].result.producer for n in numbers} | {v.producer for v in path}
        is_private = all(
            value not in plan.outputs and allowed.issuperset(search.readers[value])
            for value in path
        )
        if opens_branch and is_private:
            norms.append(Norm([view for view in path.values() if view], numbers))
    return norms


def _sums_last_axis(use: Use) -> bool:
    product = use.result.producer
    if product is None or product.name != "dot_general":
        return False
    summed, batch = product.params["dimension_numbers"]
    last = len(use.operands[0].shape) - 1
    return not batch[0] and tuple(summed[1 - weight_of(use.site).position]) == (last,)


class _Search:
    def __init__(self, plan: Plan) -> None:
        self._state, self._evaluate = list(plan.state), Evaluator(plan.state.items())
        self.readers: dict[Value, list[Equation]] = collections.defaultdict(list)
        for equation in ancestry([*plan.outputs, *(u.result for u in plan.uses)], lambda v: False):
            for value in equation.inputs:
                self.readers[value].append(equation)
        self._counts: dict[int, np.ndarray] = {}

    def proportional(self, value: Value, depth: int = 8) -> dict[Value, View | None]:
        """The values that must scale along their last axis for `value` to, with the parameters
        among them. Empty if there is no way."""
        if value.leaves and np.prod(value.shape) == value.shape[-1:]:
            view = view_of(value, self._state, self._evaluate)
            if isinstance(view, View):
                return {value: view} if (view.read(self._reads(view.leaf)) == 1).all() else {}
        if not (depth and (equation := value.producer)):
            return {}
        parts = [
            self.proportional(v, depth - 1) if v.shape[-1:] == value.shape[-1:] else {}
            for v in equation.inputs
        ]
        found: dict[Value, View | None] = {}
        if equation.name == "mul" and equation.inputs[0] is not equation.inputs[1]:
            found = parts[1] or parts[0]
        elif equation.name in ("add", "sub") and all(parts):
            found = parts[0] | parts[1]
        elif equation.name in (*KEEP, "div", "reshape") or (
            equation.name == "broadcast_in_dim"
            and len(value.shape) - 1 in equation.params["broadcast_dimensions"]
        ):
            found = parts[0]
        # Each of them has one reader, so that none can count twice, as in x * f(x).
        is_tree = all(len(self.readers[v]) == 1 for v in found)
        return found | {value: None} if found and is_tree else {}

    def _reads(self, leaf: int) -> np.ndarray:
        """How often each element of a leaf is used."""
        if leaf not in self._counts:
            counts, pending = np.zeros(self._state[leaf].shape, np.int32), [self._state[leaf]]
            while pending:
                for reader in self.readers[value := pending.pop()]:
                    if only_moves(reader) and reader.inputs[0] is value:
                        pending += reader.outputs
                    elif isinstance(view := view_of(value, self._state, self._evaluate), View):
                        view.write(counts, view.read(counts) + 1)
            self._counts[leaf] = counts
        return self._counts[leaf]
