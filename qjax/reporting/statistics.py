"""Statistics that add up over the repeats of a layer, and the figures that follow from them."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.numerics import Spec, ranges
from qjax.numerics.formats import Codebook, Format, Minifloat
from qjax.numerics.groups import Groups
from qjax.reporting.records import BINS_INSIDE, BINS_OUTSIDE, Figures

_BINS = BINS_INSIDE + 2 * BINS_OUTSIDE
_NON_FINITE, _MASKED = _BINS, _BINS + 1
Gates = Mapping[str, jax.Array]  # By layer, in the shape of its stack: whether it is quantized.


class TensorSums(NamedTuple):
    energies: Any
    counts: Any  # The histogram, then the non-finite values, then the mask values.
    ends: Any  # (low, high, 1) if there is one range, so that repeats can be divided out.


class LayerSums(NamedTuple):
    energies: Any
    tensors: dict[str, TensorSums]  # By role.


@jax.jit
def energies(reference: jax.Array, result: jax.Array) -> jax.Array:
    """The sums of squares of signal and noise, where `reference` holds data."""
    usable, signal = ranges.usable(reference), reference.astype(jnp.float32)
    noise = result.astype(jnp.float32) - signal
    noise = jnp.where(jnp.isnan(noise), jnp.inf, noise)
    return jnp.stack([jnp.sum(jnp.where(usable, x, 0) ** 2) for x in (signal, noise)])


@jax.jit
def compare(reference: list[jax.Array], outputs: list[jax.Array]) -> tuple[Any, Any]:
    """The `energies` of all outputs together, and how many of their values are not finite."""
    total = sum(map(energies, reference, outputs), jnp.zeros(2, jnp.float32))
    return total, sum(jnp.sum(~jnp.isfinite(y)) for y in outputs)


def decibels(energies: np.ndarray) -> float | None:
    signal, noise = np.asarray(energies, np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = float(10 * np.log10(signal / noise))
    return None if math.isnan(ratio) else ratio


@jax.jit
def tensor_sums(
    x: jax.Array, rounded: jax.Array, spec: Spec, scale: jax.Array, zero_point: jax.Array
) -> TensorSums:
    groups, zero_point = Groups(spec, x.shape), zero_point.astype(jnp.float32)
    steps = groups.split(x.astype(jnp.float32)) / groups.spread(scale) + groups.spread(zero_point)
    # A value within half a step of an end code rounds to it, and is not clipped.
    span = float(spec.qmax - spec.qmin)
    margin = _last_step(spec.element) / 2 + span * 2.0**-20
    position = (groups.merge(steps) - (spec.qmin - margin)) / (span + 2 * margin)
    bins = jnp.clip(jnp.floor(position * BINS_INSIDE) + BINS_OUTSIDE, 0, _BINS - 1)
    bins = jnp.where(ranges.usable(x), bins, jnp.where(jnp.isfinite(x), _MASKED, _NON_FINITE))
    sharding = jax.typeof(bins).sharding
    replicated = sharding.update(spec=jax.P()) if any(sharding.spec) else None
    counts = (
        jnp.zeros(_MASKED + 1, jnp.uint32)
        .at[bins.astype(jnp.int32)]
        .add(1, out_sharding=replicated)
    )
    ends = jnp.zeros(3, jnp.float32)
    if spec.axis is None:
        ends = jnp.stack([*((float(q) - zero_point) * scale for q in (spec.qmin, spec.qmax)), 1.0])
    return TensorSums(energies(x, rounded), counts, ends)


def _last_step(element: Format) -> float:
    """The distance between the two highest values of a format."""
    if isinstance(element, Minifloat):
        return 2.0 ** (math.floor(math.log2(element.max)) - jnp.finfo(element.dtype).nmant)
    return element.max - element.levels[-2] if isinstance(element, Codebook) else 1


def figures(sums: TensorSums, static: bool) -> Figures:
    histogram = tuple(map(int, sums.counts[:_BINS]))
    total, inside = sum(histogram), sum(histogram[BINS_OUTSIDE:-BINS_OUTSIDE])
    low, high, repeats = map(float, sums.ends)
    return Figures(
        decibels(sums.energies),
        (total - inside) / total if total else None,
        int(sums.counts[_NON_FINITE]),
        histogram,
        (low / repeats, high / repeats) if static and repeats else None,
    )


def only_if(wanted: jax.Array, measure: Callable[..., LayerSums], *operands: Any) -> LayerSums:
    """`measure(*operands)`, or zeros at no cost. Most runs of a report need only the output."""
    # In a shard_map both branches must vary over the same devices, as zeros_like its operands do.
    zero = sum(jnp.zeros_like(x, jnp.int8, shape=()) for x in jax.tree.leaves(operands))

    def branch(compute: Callable[[], LayerSums]) -> LayerSums:
        return jax.tree.map(lambda x: x + jnp.astype(zero, x.dtype), compute())

    def skip() -> LayerSums:
        shapes = jax.eval_shape(measure, *operands)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    branches = functools.partial(measure, *operands), skip
    return lax.cond(wanted, *(functools.partial(branch, compute) for compute in branches))
