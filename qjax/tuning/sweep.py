"""Taking all batches through the float and the quantized model together, layer by layer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.tracing.program import Value
from qjax.tuning import fitting
from qjax.tuning.norms import foldable_norms
from qjax.tuning.plans import Plan, is_lookup
from qjax.tuning.results import Results
from qjax.tuning.sensitivity import Sensitivity
from qjax.tuning.stages import Stage


class Batch(NamedTuple):
    plan: Plan
    in_float: dict[Value, Any]
    quantized: dict[Value, Any]

    def advance(self, stage: Stage, rounded: Mapping[int, jax.Array]) -> None:
        state, values = self.plan.state, list(self.plan.state)
        stage.advance(state, self.in_float)
        stage.advance(state | {values[leaf]: x for leaf, x in rounded.items()}, self.quantized)
        jax.block_until_ready(list(self.quantized.values()))


class Sweep:
    def __init__(
        self,
        batches: Sequence[Batch],
        weights: Sequence[Sequence[int]],
        sensitivities: Sequence[Sensitivity],
    ) -> None:
        plan = batches[0].plan
        self.results = Results(list(plan.state.values()))
        self._batches, self._sensitivities, self._uses = batches, sensitivities, plan.uses
        self._sharing = {number: weight for weight in weights for number in weight}
        self._norms = {norm.uses[0]: norm for norm in foldable_norms(plan, weights)}
        self._factors: dict[int, np.ndarray] = {}
        self._statistics: dict[int, fitting.Statistics] = {}
        self._short_of_data: dict[str, None] = {}

    def visit(self, number: int) -> None:
        """Passes one use. A weight is rounded at its last, by the statistics of all."""
        use, sharing, weight = self._uses[number], self._sharing[number], self._weight(number)
        total = self._statistics.pop(sharing[0], None) or fitting.no_statistics(use.layout)
        mean, rounded = np.float32(self._mean_importance(sharing)), {}
        for batch, rows in zip(self._batches, self._sensitivities[number].rows, strict=True):
            own, streams = batch.plan.uses[number], (batch.in_float, batch.quantized)
            batch.advance(batch.plan.stages[number][0], {})
            if not is_lookup(use):
                operands = [[arrays[value] for value in own.operands] for arrays in streams]
                residuals = [arrays[own.residual] for arrays in streams if own.residual in arrays]
                rows = None if rows is None or not mean else rows / mean
                total = fitting.add_batch(own.layout, total, weight, rows, operands, residuals)
        if number == sharing[-1]:
            rounded[use.view.leaf] = self.results.trial(
                use.view, self._round(number, weight, total)
            )
        else:
            self._statistics[sharing[0]] = total
        if number < len(self._uses) - 1:
            for batch in self._batches:
                batch.advance(batch.plan.stages[number][1], rounded)

    def warn_of_little_data(self) -> None:
        if names := list(self._short_of_data):
            others = f" and {len(names) - 1} more layers" if len(names) > 1 else ""
            warnings.warn(
                f"Calibration gave {names[0]!r}{others} fewer rows than inputs, so GPTQ gains "
                "little there over rounding to nearest. Pass more data.",
                stacklevel=2,
            )

    def _weight(self, number: int) -> jax.Array:
        return jnp.asarray(self.results.original(self._uses[number].view))

    def _mean_importance(self, sharing: Sequence[int]) -> float:
        """Over the rows of all products with a weight. 0 if no gradient reached it."""
        products = (self._sensitivities[n] for n in sharing if not is_lookup(self._uses[n]))
        rows = [rows.ravel() for own in products for rows in own.rows if rows is not None]
        return float(np.concatenate(rows).mean(dtype=np.float64)) if rows else 0

    def _round(self, number: int, weight: jax.Array, total: fitting.Statistics) -> np.ndarray:
        """Stores the result. Returns the weight that does the same behind the original norm."""
        sharing = self._sharing[number]
        fitted = [self._uses[n] for n in sharing if self._uses[n].spec]
        name, (total, of_outputs) = fitted[0].site.name, self._with_gradients(sharing, total)
        if not _are_finite(weight, total, of_outputs):
            raise ValueError(
                f"Calibration saw NaN or infinity in {name!r}. Check data and weights."
            )
        if np.min(np.asarray(total.rows)) < weight.shape[2]:
            self._short_of_data[name] = None
        if norm := self._norms.get(number):
            factors = np.asarray(fitting.input_factors([*map(self._weight, norm.uses)], total))
            self._factors.update(dict.fromkeys(norm.uses, factors))
            for view in norm.parameters:
                self.results.write(view, self.results.original(view) / factors)
        factors = self._factors.pop(number, np.ones(weight.shape[2], np.float32))
        values, ranges = fitting.fit(fitted[0].grid, weight, total, of_outputs, factors)
        if not _are_finite(values, ranges):
            raise ValueError(f"The statistics of {name!r} are too ill-conditioned for float32.")
        self.results.write(fitted[0].view, np.asarray(values))
        for use in fitted:
            self.results.set_ranges(use, np.asarray(ranges))
        return np.asarray(values) / factors

    def _with_gradients(
        self, sharing: Sequence[int], total: fitting.Statistics
    ) -> tuple[fitting.Statistics, jax.Array | None]:
        """The statistics with those of lookups, and the covariance of the outputs."""
        of_outputs = None
        for number in sharing:
            own = self._sensitivities[number]
            found, own.covariance = own.covariance, None
            if found is not None and is_lookup(self._uses[number]):
                # An error in a table's row costs what the gradient of that row says.
                found = found[:, 0] / (self._mean_importance(sharing) or 1)
                rows = sum(rows.size for rows in own.rows if rows is not None)
                total = fitting.Statistics(
                    total.weighted + found, total.plain + found, total.missing, total.rows + rows
                )
            elif found is not None:
                of_outputs = found if of_outputs is None else of_outputs + found
        return total, of_outputs


def _are_finite(*arrays: Any) -> bool:
    return all(np.isfinite(x).all() for x in jax.tree.leaves(arrays))
