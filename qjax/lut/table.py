"""Building a table, and looking codes up in it."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax.lut import litert
from qjax.numerics.checks import as_array, as_scale, as_zero_point, check_choice
from qjax.numerics.exact import divide
from qjax.numerics.formats import format_name
from qjax.numerics.grid import snap
from qjax.numerics.host import on_host
from qjax.numerics.spec import Spec

Function = Callable[[jax.Array], jax.Array]
# An elementwise function, the name of a LiteRT table, or one real value per entry.
Source = Function | str | jax.Array | np.ndarray

# The codes from one entry to the next.
STRIDES = {"int8": 1, "uint8": 1, "int16": 128}
_SPECS = {name: Spec(name, symmetric=False) for name in STRIDES}

FUNCTIONS: dict[str, Function] = {
    # The table is flat from zero down, and one such input must not turn the gradient to NaN.
    "rsqrt": lambda x: jnp.where(x > 0, lax.rsqrt(jnp.where(x > 0, x, 1)), jnp.inf),
    "logistic": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "exp": jnp.exp,
    "hard_swish": jax.nn.hard_swish,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Output codes by input code, as a pytree.

    Attributes:
      entries: 256 for int8 and uint8, from the lowest input code up. For int16 there are 513,
        128 codes apart, and lookups interpolate between them.
    """

    entries: jax.Array

    def __call__(self, codes: ArrayLike) -> jax.Array:
        """The output codes. Integers beyond the table's dtype saturate."""
        codes = as_array(codes)
        if not jnp.issubdtype(codes.dtype, jnp.integer):
            raise TypeError(f"A table takes codes, not {codes.dtype}: see qjax.lut.activation.")
        return _look_up(self.entries, codes)

    def slope_base_words(self) -> np.ndarray:
        """An int16 table as Ethos-U's 512 uint32 words: slope in the top half, base below."""
        entries = np.asarray(self.entries)
        if entries.dtype != np.int16:
            raise ValueError(f"Only int16 tables have slopes; this one is {entries.dtype}.")
        slopes = np.diff(entries.astype(np.int32))
        if (steep := np.flatnonzero(slopes != slopes.astype(np.int16))).size:
            raise ValueError(
                f"The slope after entry {steep[0]} is {slopes[steep[0]]}, which does not fit "
                "16 bits: raise out_scale."
            )
        return (slopes.astype(np.uint32) << 16) | entries[:-1].astype(np.uint16)


def build(
    fn: Source,
    in_scale: ArrayLike,
    in_zero_point: ArrayLike,
    out_scale: ArrayLike,
    out_zero_point: ArrayLike,
    dtype: DTypeLike = "int8",
) -> Table:
    """Tabulate `fn`. Ties round away from zero, infinities saturate and NaN gives the zero point.

    Args:
      fn: an elementwise JAX function; or "rsqrt", "logistic", "tanh", "gelu", "gelu_tanh", "exp"
        or "hard_swish" for LiteRT's own table; or the real value of each entry, as from `sample`.
      in_scale, in_zero_point, out_scale, out_zero_point: scalars, which may be traced.
      dtype: "int8", "uint8" or "int16", for inputs and outputs alike.
    """
    spec = table_spec(dtype)
    inputs = _check_grid("in", in_scale, in_zero_point, spec)
    outputs = _check_grid("out", out_scale, out_zero_point, spec)
    if isinstance(fn, str) and litert.has_table(fn, spec.format):
        # These take float64 and the host's exp and tanh.
        result = jax.ShapeDtypeStruct(_entry_codes(spec).shape, spec.element.dtype)
        entries = functools.partial(litert.entries, fn, spec.format)
        return Table(on_host(entries, result, *inputs, *outputs))
    codes, fn = _entry_codes(spec), function(fn)
    values = jnp.asarray(fn(_real_values(codes, *inputs)) if callable(fn) else fn)
    if values.shape != codes.shape:
        raise ValueError(
            f"A table of {spec.format} needs {codes.size} values, but fn gave shape "
            f"{values.shape}. A function must be elementwise."
        )
    return Table(_round_samples(values, *outputs, spec))


def sample(
    fn: Source,
    in_scale: ArrayLike,
    in_zero_point: ArrayLike,
    out_scale: ArrayLike,
    out_zero_point: ArrayLike,
    dtype: DTypeLike = "int8",
) -> jax.Array:
    """The float32 value of each entry of `build(...)`: where trainable entries start."""
    entries = build(fn, in_scale, in_zero_point, out_scale, out_zero_point, dtype).entries
    return _real_values(entries, jnp.asarray(out_scale), jnp.asarray(out_zero_point))


def function(fn: Source) -> Function | jax.Array | np.ndarray:
    """`fn`, with a name replaced by its real function."""
    if not isinstance(fn, str):
        return fn
    check_choice("table", fn, FUNCTIONS)
    return FUNCTIONS[fn]


def table_spec(dtype: DTypeLike) -> Spec:
    """The codes on both sides of a table."""
    check_choice("table dtype", format_name(dtype), STRIDES)
    return _SPECS[format_name(dtype)]


def _check_grid(side: str, scale: ArrayLike, zero_point: ArrayLike, spec: Spec) -> tuple:
    grid = (
        as_scale(scale, f"{side}_scale"),
        as_zero_point(zero_point, spec.element, f"{side}_zero_point"),
    )
    if any(np.ndim(part) for part in grid):
        raise ValueError(f"{side}_scale and {side}_zero_point must be scalars; use vmap for more.")
    return grid


def _entry_codes(spec: Spec) -> np.ndarray:
    # The last int16 entry stands at 32768, one past the top code, to give the last slope.
    stride = STRIDES[spec.format]
    return np.arange(spec.qmin, spec.qmax + stride, stride, dtype=np.float32)


@jax.jit
def _real_values(codes: jax.Array, scale: jax.Array, zero_point: jax.Array) -> jax.Array:
    return (codes.astype(jnp.float32) - zero_point.astype(jnp.float32)) * scale.astype(jnp.float32)


@jax.jit
def _round_samples(
    values: jax.Array, scale: jax.Array, zero_point: jax.Array, spec: Spec
) -> jax.Array:
    offset = zero_point.astype(jnp.float32)
    y = lax.stop_gradient(divide(values, scale))
    return spec.element.encode(snap(y, dataclasses.replace(spec, rounding="away"), offset) + offset)


@jax.jit
def _look_up(entries: jax.Array, codes: jax.Array) -> jax.Array:
    limits = jnp.iinfo(entries.dtype)
    if codes.dtype != entries.dtype:
        codes = jnp.minimum(codes, min(limits.max, jnp.iinfo(codes.dtype).max))
    # A gather would keep the CPU from vectorizing whatever computes the codes.
    codes = lax.platform_dependent(codes, cpu=lax.optimization_barrier, default=lambda same: same)
    index = jnp.maximum(codes.astype(jnp.int32), limits.min) - limits.min
    if limits.bits == 8:
        return take(entries, index)
    wide = entries.astype(jnp.int32)
    both = take((wide[1:] << 16) | (wide[:-1] & 0xFFFF), index >> 7)  # One gather, not two.
    base = (both << 16) >> 16
    slope = (both >> 16) - base
    return (base + ((slope * (index & 127) + 64) >> 7)).astype(entries.dtype)


def take(values: jax.Array, index: jax.Array) -> jax.Array:
    """`values[index]` for indices known to be in bounds, sharded as `index` is."""
    sharding = jax.typeof(index).sharding
    return values.at[index].get(
        mode="promise_in_bounds",
        wrap_negative_indices=False,
        out_sharding=sharding if any(sharding.spec) else None,
    )
