"""The two ways to run a call through quantization, behind one interface."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from qjax.errors import RecipeError
from qjax.integer.learned import Learned
from qjax.integer.lifting.widths import kind_of
from qjax.integer.ops import Lookup, Weighted
from qjax.integer.schedule import check_outputs, schedule
from qjax.integer.simulation import Simulation
from qjax.tracing.program import trace
from qjax.wrapping.integer import lift_call
from qjax.wrapping.subject import Call
from qjax.xla.engine import XlaEngine
from qjax.xla.roundings import FITTED, STATIC
from qjax.xla.survey import ACTIVATION, survey

Ranges = dict[str, jax.Array]


class ForXla:
    needs_all_ranges = False
    has_live_layers = False
    learned = Learned()
    fitted = "fitted weights"  # What an error calls its ranges of that kind.

    def __init__(self, call: Call, state: Sequence[Any], inputs: Sequence[Any]) -> None:
        leaves = call.subject.leaves()
        self.engine = XlaEngine(
            call.in_float,
            state,
            inputs,
            [str(leaf.path) for leaf in leaves],
            frozenset(index for index, leaf in enumerate(leaves) if leaf.is_weight),
            call.recipe,
        )
        self.range_shapes, self.range_kinds = self.engine.range_shapes, self.engine.range_kinds
        self.layers = {site.name: site.kind for site in self.engine.sites}
        self.quantizes = any(self.engine.roundings.values())
        self.with_weights = {s.name for s, own in self.engine.roundings.items() if own and s.leaves}
        for site in self.engine.sites:
            if site.kind == "unreachable":
                warnings.warn(f"{site.name!r} stays float: {site.obstacle}.", stacklevel=2)

    def run(
        self,
        state: Sequence[Any],
        inputs: Sequence[Any],
        known: Ranges | None,
        complete: bool = True,
        started: jax.Array | None = None,
    ) -> tuple[Any, Ranges]:
        sites = self.engine.sites
        gates = (
            None if started is None else {s.name: lax.broadcast(started, s.stack) for s in sites}
        )
        return self.engine.run(state, inputs, known, complete=complete, gates=gates)[:2]

    def check_ships(self) -> None:
        pass


class ForIntegers:
    needs_all_ranges = True
    quantizes = True
    fitted = "statistics for gptq"

    def __init__(self, call: Call, state: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.lifted = lift_call(call, state, inputs)
        self.program = trace(call.in_float, state, inputs)
        trained = frozenset(i for i, leaf in enumerate(call.subject.leaves()) if leaf.is_trained)
        self.steps = schedule(self.lifted, self.program, trained)
        self.has_live_layers = any(step.is_live for step in self.steps)
        graph, self.learned = self.lifted.graph, self.lifted.learned
        self.range_shapes = dict.fromkeys(graph.range_names, (2,)) | self.learned.range_shapes
        self.range_kinds = dict.fromkeys(self.range_shapes, STATIC)
        self.range_kinds |= dict.fromkeys(self.learned.feedback_shapes, FITTED)
        self.range_shapes |= self.learned.feedback_shapes
        self.layers = {n.name: kind_of(n.op) for n in graph.nodes if not n.op.keeps_grid}
        self.layers.setdefault("output", "output")
        self.with_weights = {n.name for n in graph.nodes if isinstance(n.op, Weighted | Lookup)}

    def run(
        self,
        state: Sequence[Any],
        inputs: Sequence[Any],
        known: Ranges | None,
        complete: bool = True,
        started: jax.Array | None = None,
    ) -> tuple[Any, Ranges]:
        if started is not None:
            quantized, in_float = (
                functools.partial(self.run, state, inputs, r) for r in (known, None)
            )
            return lax.cond(started, quantized, in_float)
        run = Simulation(self.lifted, self.program, self.steps, state, inputs, known)
        return run.result, run.observed

    def check_ships(self) -> None:
        check_outputs(self.lifted, self.program, self.steps)


Engine = ForXla | ForIntegers


def engine_for(call: Call, state: Sequence[Any], inputs: Sequence[Any]) -> Engine:
    return (ForXla if call.recipe.target == "xla" else ForIntegers)(call, state, inputs)


def computes_products(call: Call, state: Sequence[Any]) -> bool:
    """For a method that takes no arrays: whether it runs layers, as a sampler does."""
    return _has_sites(call, tuple(map(jax.typeof, state)))


@functools.lru_cache(256)
def _has_sites(call: Call, types: tuple[Any, ...]) -> bool:
    def run(state: Sequence[Any]) -> None:
        call.in_float(state, [])

    try:
        closed = jax.make_jaxpr(run)(types)
    except Exception:  # It is host code, such as saving a file, and can fail in any way.
        return False
    return any(survey(closed, [ACTIVATION] * len(types), []).all_sites())


def check_recipe_fits(call: Call, engines: Sequence[Engine]) -> None:
    call.recipe.check_all_rules_apply({k: v for e in engines for k, v in e.layers.items()})
    if not any(engine.quantizes for engine in engines):
        raise RecipeError("The recipe quantizes nothing in this model.")
