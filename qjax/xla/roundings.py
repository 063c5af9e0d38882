"""How the operands of a site are quantized, and the ranges that are stored for them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qjax.kernels.sharding import gathered
from qjax.numerics import Spec, ranges, scale_and_zero_point
from qjax.recipe import Format, Rule
from qjax.xla.sites import Operand, Site

# The kinds of stored range. Each is also the suffix that its name has after its layer's.
STATIC, HISTORY, FITTED = "", ":history", ":weights"
# Room for a call whose values exceed the history's. It costs a float format almost nothing.
_HEADROOM = 2


class Rounding(NamedTuple):
    """How one operand is quantized."""

    position: int
    spec: Spec
    suffix: str | None = None  # Of its stored range. None if each call finds its own.
    features_per_range: int = 0  # How many features share a static range, 0 for all.
    history: int = 0

    def range_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.suffix == FITTED:
            return (*self.spec.scale_shape(shape), 2)
        if self.features_per_range:
            return (-(-shape[self.spec.axis] // self.features_per_range), 2)  # type: ignore[index]
        return (self.history, 2) if self.history else (2,)


def roundings_of(site: Site, rule: Rule) -> list[Rounding]:
    by_feature = bool(site.leaves)
    return [
        _rounding(format, operand, by_feature)
        for operand in site.operands
        if (format := rule.weights if operand.leaves else rule.activations)
    ]


def by_suffix(roundings: Sequence[Rounding]) -> dict[str, list[Rounding]]:
    """Those with a stored range. Two of one kind share an array, along its first axis."""
    suffixes = sorted({r.suffix for r in roundings if r.suffix is not None})
    return {suffix: [r for r in roundings if r.suffix == suffix] for suffix in suffixes}


def range_shape(site: Site, sharing: Sequence[Rounding]) -> tuple[int, ...]:
    shape = sharing[0].range_shape(site.operands[sharing[0].position].shape)
    return (len(sharing), *shape) if len(sharing) > 1 else shape


def observed_at(roundings: Sequence[Rounding], operands: Sequence[Any]) -> dict[str, jax.Array]:
    """The ranges of these operands, by suffix and in the shape of the stored ones."""
    seen = {
        suffix: [_observe(r, operands[r.position]) for r in sharing]
        for suffix, sharing in by_suffix(roundings).items()
        if suffix != FITTED
    }
    return {suffix: jnp.stack(x) if len(x) > 1 else x[0] for suffix, x in seen.items()}


def scales_at(
    roundings: Sequence[Rounding], rounding: Rounding, x: Any, stored: Mapping[str, jax.Array]
) -> dict[str, jax.Array]:
    """The `scale` and `zero_point` arguments of `fake_quant`, for one of a site's roundings."""
    if rounding.suffix is None:
        return {}
    known, sharing = stored[rounding.suffix], by_suffix(roundings)[rounding.suffix]
    known = known[sharing.index(rounding)] if len(sharing) > 1 else known
    if rounding.features_per_range:
        known = known.repeat(rounding.features_per_range, 0)[: x.shape[rounding.spec.axis]]  # type: ignore[index]
    low, high = known[..., 0], known[..., 1]
    if rounding.history:
        low, high = low.min() * _HEADROOM, high.max() * _HEADROOM
    scale, zero_point = scale_and_zero_point(low, high, rounding.spec)
    return {"scale": scale} | ({} if rounding.spec.symmetric else {"zero_point": zero_point})


def _rounding(format: Format, operand: Operand, by_feature: bool) -> Rounding:
    """A static range can vary only `by_feature`, since other axes change from call to call."""
    if history := getattr(format, "history", None):
        return Rounding(operand.position, format.spec(), HISTORY, history=history)
    if not getattr(format, "static", False):
        axes = {"tensor": None, "channel": operand.channel_axes, "block": operand.summed_axis}
        suffix = FITTED if getattr(format, "method", None) == "gptq" else None
        return Rounding(operand.position, format.spec(axes[format.by], format.block_size), suffix)
    if format.by == "tensor" or not by_feature:
        return Rounding(operand.position, format.spec(), STATIC)
    spec = format.spec(operand.summed_axis)
    return Rounding(operand.position, spec, STATIC, format.block_size or 1)


@functools.partial(jax.jit, static_argnums=0)
def _observe(rounding: Rounding, x: jax.Array) -> jax.Array:
    if not (size := rounding.features_per_range):
        return jnp.broadcast_to(jnp.stack(ranges.min_max(x)), rounding.range_shape(x.shape))
    low, high = ranges.min_max(x, tuple(a for a in range(x.ndim) if a != rounding.spec.axis))
    ends = gathered(jnp.stack([-low, high], -1))
    ends = jnp.pad(ends, [(0, -len(ends) % size), (0, 0)], mode="edge").reshape(-1, size, 2).max(1)
    return ranges.flipped(ends)
