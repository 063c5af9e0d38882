"""Which weights a call has for GPTQ, where it uses them, and the stages between those uses."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax.numerics import Spec
from qjax.tracing.program import Equation, Evaluator, Value, ancestry
from qjax.tuning.layouts import Layout, Lookup, layout_of
from qjax.tuning.rounding import Grid
from qjax.tuning.stages import Stage, cut
from qjax.tuning.unrolling import Visit, refusal, unroll
from qjax.tuning.views import View, only_moves, view_of
from qjax.xla.engine import XlaEngine
from qjax.xla.roundings import FITTED
from qjax.xla.sites import Operand, Site

_SHIFTS = ("add", "convert_element_type", "name", "reshard", "sharding_constraint")


@dataclasses.dataclass(eq=False)
class Use:
    """One product with a weight. Its `spec` is None if it only looks up rows of a tied table."""

    site: Site
    index: tuple[int, ...]
    spec: Spec | None
    layout: Layout
    view: View  # From the leaf to the layout's shape.
    operands: list[Value]  # All but the weight.
    result: Value
    residual: Value | None = None  # The activation that the result is added to.

    @property
    def grid(self) -> Grid:
        assert self.spec
        inputs, run = self.layout.shape[2], weight_of(self.site).shape[self.layout.order[-1]]
        size: Any = self.spec.block_size
        return Grid(self.spec, run, min(size, run)) if size else Grid(self.spec, inputs, inputs)


class Plan(NamedTuple):
    state: dict[Value, Any]
    inputs: list[Value]
    uses: list[Use]
    stages: list[tuple[Stage, Stage]]  # For each use, up to its operands and then its result.
    outputs: list[Value]
    last: Stage
    vocabularies: frozenset[int]  # The sizes of the tables that it looks rows up in.


def weight_of(site: Site) -> Operand:
    return next(operand for operand in site.operands if operand.leaves)


def plan(engine: XlaEngine, state: Sequence[Any], inputs: Sequence[Any], compiled: dict) -> Plan:
    specs = {s: r.spec for s in engine.sites for r in engine.roundings[s] if r.suffix == FITTED}
    leaves = {leaf for site in specs for leaf in weight_of(site).leaves}
    lookups = [site for site in engine.sites if site.kind == "embedding"]
    wanted = {*specs, *(site for site in lookups if weight_of(site).leaves & leaves)}
    program, visits, counters = unroll(engine.body, wanted, state, inputs)
    arrays = dict(zip(program.state, [*state, *counters], strict=True))
    uses = [_use(visit, specs.get(visit.site), program.state, arrays) for visit in visits]
    output, _ = jax.tree.unflatten(engine.tree, program.result)
    outputs = list(dict.fromkeys(jax.tree.leaves(output)))
    needed = ancestry([*outputs, *(use.result for use in uses)], lambda value: False)
    _check_no_other_reader(needed, uses, program.state)
    _find_residuals(needed, uses, outputs)
    goals = [goal for use in uses for goal in (use.operands, [use.result])]
    *stages, last = cut(program, [*goals, outputs], {v.equation for v in visits}, compiled)
    pairs = list(zip(stages[::2], stages[1::2], strict=True))
    sizes = frozenset(weight_of(site).shape[0] for site in lookups)
    return Plan(arrays, program.inputs, uses, pairs, outputs, last, sizes)


def _use(visit: Visit, spec: Spec | None, state: list[Value], arrays: dict[Value, Any]) -> Use:
    site, index, equation = visit
    position = weight_of(site).position
    if spec and spec.axis is None:
        raise refusal(site, "its format has a scale for the whole tensor")
    if not (layout := layout_of(equation, position)):
        raise refusal(site, f"this form of `{equation.name}` is not supported")
    view = view_of(equation.inputs[position], state, Evaluator(arrays.items()))
    if isinstance(view, Equation):
        raise refusal(site, f"its weight is computed by `{view.name}`, and is not stored as it is")
    moves = (*view.moves, lambda x: x.transpose(layout.order), lambda x: x.reshape(layout.shape))
    operands = [value for at, value in enumerate(equation.inputs) if at != position]
    return Use(site, index, spec, layout, View(view.leaf, moves), operands, equation.outputs[0])


def _check_no_other_reader(equations: list[Equation], uses: list[Use], state: list[Value]) -> None:
    """It would see the rounded weight, and nothing would account for that."""
    owners = {state[use.view.leaf]: use.site for use in uses}
    positions = {use.result.producer: weight_of(use.site).position for use in uses}
    for equation in equations:
        for position, value in enumerate(equation.inputs):
            if value in owners and position != positions.get(equation):
                if not only_moves(equation):
                    raise refusal(owners[value], f"a `{equation.name}` reads the same parameter")
                owners.update(dict.fromkeys(equation.outputs, owners[value]))


def _find_residuals(equations: list[Equation], uses: list[Use], outputs: list[Value]) -> None:
    readers = collections.defaultdict(list)
    for equation in equations:
        for value in equation.inputs:
            readers[value].append(equation)
    for use in uses:
        value = use.result
        while not use.residual and len(readers[value]) == 1 and value not in outputs:
            (reader,) = readers[value]
            if reader.name not in _SHIFTS or reader.outputs[0].shape != value.shape:
                break
            others = (v for v in reader.activations if v is not value and v.shape == value.shape)
            use.residual, value = next(others, None), reader.outputs[0]


def shared_weights(plan: Plan) -> list[list[int]]:
    """For each weight, the numbers of its uses. Those must agree on its elements and its grid."""
    by_leaf, weights = collections.defaultdict(list), []
    for number, use in enumerate(plan.uses):
        by_leaf[use.view.leaf].append(number)
    for leaf, numbers in by_leaf.items():
        if len(numbers) == 1:
            weights.append(numbers)
            continue
        shape = list(plan.state)[leaf].shape
        # Each weight writes numbers of its own in the leaf, for its later uses to recognize.
        marks, known = np.zeros(shape, np.min_scalar_type(np.prod(shape))), {}
        count = 0
        for number in numbers:
            use = plan.uses[number]
            found = use.view.read(marks)
            first = int(found.flat[0]) or count + 1
            own = np.arange(first, first + found.size, dtype=marks.dtype).reshape(found.shape)
            if not found.any():
                use.view.write(marks, own)
                known[first], count = [number], count + found.size
            elif first in known and np.array_equal(found, own):
                known[first].append(number)
            else:
                raise refusal(use.site, "another layer uses its weight along other axes")
        weights += known.values()
    owners: dict[Any, list[int]] = {}
    for numbers in weights:
        uses = [plan.uses[number] for number in numbers]
        for use in uses:
            if use.spec and owners.setdefault((use.site.name, use.index), numbers) is not numbers:
                raise refusal(use.site, "several weights have this name, and would share a grid")
        # The axis is left out: it counts in each use's own operand.
        forms = {(u.layout.shape, u.grid[1:], _without_axis(u.spec)) for u in uses if u.spec}
        if len(forms) != 1 or len({use.layout.shape for use in uses}) != 1:
            raise refusal(uses[-1].site, "the layers that share its weight have different grids")
    return sorted(weights, key=max)


def is_lookup(use: Use) -> bool:
    return isinstance(use.layout, Lookup)


def _without_axis(spec: Spec) -> Spec:
    return dataclasses.replace(spec, axis=0)
