"""A Mosaic GPU kernel that finds ranges and fake-quantizes in one pass over memory.

It moves the data, and leaves the arithmetic to the functions that XLA's route calls.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qjax.numerics.exact import divide_by_power_of_two, refined_divide
from qjax.numerics.formats import MX_FORMATS, Codebook
from qjax.numerics.grid import snap
from qjax.numerics.qarray import rescale
from qjax.numerics.ranges import abs_max
from qjax.numerics.scales import by_magnitude, cover, tensor_scale_of
from qjax.numerics.spec import Spec

Reach = tuple[jax.Array, ...]  # How far values lie from zero: either way, or (above, below).
Parameters = tuple[jax.Array, jax.Array | None]  # Scales and zero points.

_THREADS, _WARP = 128, 32
_LOAD_BYTES = 16
# Elements that a thread holds at once: fewer leave memory idle, and more crowd out other threads.
_PER_THREAD, _MOST_PER_THREAD = 32, 64
# A long run has a block of threads to itself. It must keep them busy, and stay in the cache.
_FEWEST_RUN_BYTES, _MOST_RUN_BYTES = 5 * 2**10, 2**16
_FEWEST_RUNS = 512  # To fill a GPU.


def takes(x: jax.Array, length: int) -> bool:
    """Whether the kernel is the faster way for runs of `length` elements."""
    width = _width(x)
    if length % width or x.size // length < _FEWEST_RUNS:
        return False
    if _is_short(length, width):
        return True
    return _FEWEST_RUN_BYTES <= length * x.dtype.itemsize <= _MOST_RUN_BYTES


def fake_quant(x: jax.Array, spec: Spec, length: int) -> jax.Array:
    """Fake-quantize each run of `length` neighbours in its own range."""
    runs = x.reshape(-1, length)
    operands = [runs]
    if spec.has_tensor_scale:
        low, high = abs_max(x, where=jnp.isfinite(x))
        operands.append(tensor_scale_of(low, high, spec).reshape(1))
    plan = _short_runs if _is_short(length, _width(x)) else _long_runs
    body, steps = plan(runs, spec)
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(runs.shape, x.dtype),
        grid=(steps,),
        grid_names=("step",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*operands).reshape(x.shape)


def _short_runs(runs: jax.Array, spec: Spec) -> tuple[Callable, int]:
    """Each step holds many runs in registers. A few threads of one warp share a run."""
    (count, length), width = runs.shape, _width(runs)
    lanes = _lanes(length, width)
    rows = _THREADS // lanes * max(1, _PER_THREAD * lanes // length)
    tile = (_THREADS // lanes, lanes * width)
    if lanes == _WARP:
        tiles, warp_dims, lane_dims = [tile, (width,)], [-3], [-2]
    else:
        tiles, warp_dims, lane_dims = [tile, (_WARP // lanes, tile[1]), (width,)], [-5], [-3, -2]
    layout = plgpu.Layout.TILED(plgpu.Tiling(tuple(tiles)), tuple(warp_dims), tuple(lane_dims), -1)

    def spread(per_run: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_run, (rows, length), (0,)), layout)

    def fake_quant_short_runs(source: Any, *others: Any) -> None:
        *tensor, target = others
        part = _piece(lax.axis_index("step"), rows, count)
        x = _load(source.at[part], layout)
        found = _parameters(_reach(x, spec), tensor[0][0] if tensor else None, spec)
        target[part] = _round(x, jax.tree.map(spread, found), spec)

    return fake_quant_short_runs, pl.cdiv(count, rows)


def _long_runs(runs: jax.Array, spec: Spec) -> tuple[Callable, int]:
    """Each step goes through one run twice, piece by piece: the second time, in the cache."""
    (count, length), width = runs.shape, _width(runs)
    unit = _THREADS * width
    even_share = pl.cdiv(length, pl.cdiv(length, _THREADS * _PER_THREAD))
    size = unit * min(pl.cdiv(even_share, unit), length // unit)
    pieces = pl.cdiv(length, size)
    layout = plgpu.Layout.WG_STRIDED((size,), vec_size=width)

    def fake_quant_long_runs(source: Any, target: Any) -> None:
        run = lax.axis_index("step")

        def load(i: Any) -> jax.Array:
            return _load(source.at[run, _piece(i, size, length)], layout)

        def widen(i: jax.Array, reach: Reach) -> Reach:
            return tuple(map(jnp.maximum, reach, _reach(load(i), spec)))

        def store(i: jax.Array, _: None) -> None:
            target[run, _piece(i, size, length)] = _round(load(i), found, spec)

        first, end = np.int32(0), np.int32(pieces)
        reach = lax.fori_loop(first + 1, end, widen, _reach(load(first), spec))
        found = _parameters(reach, None, spec)
        lax.fori_loop(first, end, store, None)

    return fake_quant_long_runs, count


def _reach(x: jax.Array, spec: Spec) -> Reach:
    x = x.astype(jnp.float32)
    finite = jnp.abs(x) < np.inf
    if by_magnitude(spec):
        return (jnp.where(finite, jnp.abs(x), 0),)
    x = jnp.where(finite, x, 0)
    return x, -x


def _parameters(reach: Reach, tensor: jax.Array | None, spec: Spec) -> Parameters:
    farthest = [jnp.maximum(side.max(-1), 0) for side in reach]
    scale, zero_point = cover(-farthest[-1], farthest[0], tensor, spec, refined_divide)
    return scale, None if spec.symmetric else zero_point.astype(jnp.float32)


def _round(x: jax.Array, parameters: Parameters, spec: Spec) -> jax.Array:
    scale, zero_point = parameters
    divide = divide_by_power_of_two if spec.format in MX_FORMATS else refined_divide
    element = spec.element
    if isinstance(element, Codebook):
        element = dataclasses.replace(element, by_sums=True)
    return rescale(snap(divide(x, scale), spec, zero_point, element=element), scale, x.dtype)


def _piece(index: Any, size: int, total: int) -> Any:
    """A last piece that would overhang overlaps its neighbour, and writes the same values again."""
    return pl.ds(jnp.minimum(index * size, total - size), size)


def _load(ref: Any, layout: Any) -> jax.Array:
    load: Any = plgpu.load
    index = inspect.signature(load).parameters.get("idx")  # Older JAX needs it; newer has none.
    whole = [()] if index and index.default is index.empty else []
    return load(ref, *whole, layout=layout, optimized=False)


def _width(x: jax.Array) -> int:
    """The elements in one load of one thread."""
    return _LOAD_BYTES // x.dtype.itemsize


def _lanes(length: int, width: int) -> int:
    return math.gcd(length // width, _WARP)


def _is_short(length: int, width: int) -> bool:
    lanes = _lanes(length, width)
    return lanes > 1 and length <= lanes * _MOST_PER_THREAD
