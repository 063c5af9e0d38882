"""A call with a switch on each layer, so that one program runs any choice of them quantized."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.reporting.integer import GatedIntegers
from qjax.reporting.sizes import Parameters
from qjax.reporting.statistics import LayerSums
from qjax.reporting.xla import GatedXla
from qjax.wrapping import calls
from qjax.wrapping.engines import ForXla, Ranges, engine_for
from qjax.wrapping.subject import Call


class Gated:
    """Attributes:
    findings: what is known without running it. A stack of layers is a single one here.
    stacks: for each layer that rounds, the lengths of the scans over layers that it is in.
    switches: the layer that each switch belongs to. A stack has one for each of its members.
    """

    def __init__(self, call: Call, state: list[Any], inputs: list[Any], stored: Ranges) -> None:
        self.engine = engine = engine_for(call, state, inputs)
        ranges, parameters = calls.ranges_for(engine, stored, True), Parameters(call, state)
        mode = calls.in_eval_mode(ranges)
        self.ranges = calls.checked(engine, ranges, mode)
        self._model = (
            GatedXla(engine.engine, call.recipe, parameters, mode.complete)
            if isinstance(engine, ForXla)
            else GatedIntegers(engine.lifted, state, ranges, parameters)
        )
        self.findings, self.stacks = self._model.findings, self._model.stacks
        self._sizes = [math.prod(stack) for stack in self.stacks.values()]
        self.switches = np.repeat(np.array([*self.stacks], object), self._sizes)

    def run(
        self, arrays: tuple[list[Any], list[Any], Ranges], switches: jax.Array, probe: Any
    ) -> tuple[list[jax.Array], dict[str, LayerSums]]:
        """The float outputs, and the sums by layer, which are zeros unless `probe` is true."""
        parts = jax.lax.split(switches, self._sizes) if self._sizes else []
        gates = {k: x.reshape(self.stacks[k]) for k, x in zip(self.stacks, parts, strict=True)}
        output, sums = self._model.run(*arrays, gates, probe)
        return [y for y in jax.tree.leaves(output) if jnp.issubdtype(y.dtype, jnp.floating)], sums
