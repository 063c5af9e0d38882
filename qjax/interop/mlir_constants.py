"""Quantizing dense and sparse constants as MLIR's converter does, in float64."""

import functools
from typing import Any

import jax
import numpy as np

from qjax.interop.mlir_parser import parse_mlir_type
from qjax.interop.mlir_types import UniformType
from qjax.numerics import Spec
from qjax.numerics.host import on_host, round_away


def quantize_constant(x: Any, type: UniformType | str) -> Any:
    """The integer codes of an array, a `BCOO` or a `BCSR`, with ties away from zero.

    A sparse `x` stays sparse, with the same indices, if every zero point is 0, and is then never
    made dense. Otherwise the result is dense, and an absent element gets its zero point.
    """
    from jax.experimental import sparse  # Slow to import, and needed nowhere else.

    type = parse_mlir_type(type) if isinstance(type, str) else type
    if type.storage.startswith("f"):
        raise ValueError(f"Constants need integer storage; for {type.storage} use qjax.quantize.")
    if isinstance(x, sparse.JAXSparse) and not isinstance(x, sparse.BCOO | sparse.BCSR):
        raise TypeError(f"A sparse constant must be BCOO or BCSR; got {x.__class__.__name__}.")
    x = x if hasattr(x, "shape") else np.asarray(x)
    type.block_shape(x.shape)
    if type.shape is not None and not _matches(type.shape, x.shape):
        raise ValueError(f"The type is for shape {type.shape}; the constant has {x.shape}.")
    # A zero point of 0 is not the code of an absent element if the limits leave it out.
    stays_sparse = not type.zero_points.any() and type.limits[0] <= 0 <= type.limits[1]
    dtype = Spec(type.format()).element.dtype
    if not (isinstance(x, sparse.BCOO | sparse.BCSR) and stays_sparse):
        x = x.todense() if isinstance(x, sparse.JAXSparse) else x
        return on_host(
            functools.partial(_dense_codes, type), jax.ShapeDtypeStruct(x.shape, dtype), x
        )
    coo = x.to_bcoo() if isinstance(x, sparse.BCSR) else x
    codes = on_host(
        functools.partial(_sparse_codes, type, x.shape),
        jax.ShapeDtypeStruct(coo.data.shape, dtype),
        coo.data,
        coo.indices,
    )
    parts: Any = (codes, x.indices, x.indptr) if isinstance(x, sparse.BCSR) else (codes, x.indices)
    flags = {"indices_sorted": x.indices_sorted, "unique_indices": x.unique_indices}
    return x.__class__(parts, shape=x.shape, **flags)


def _matches(pattern: tuple[int | None, ...], shape: tuple[int, ...]) -> bool:
    return len(pattern) == len(shape) and all(
        p in (None, n) for p, n in zip(pattern, shape, strict=True)
    )


def _dense_codes(type: UniformType, values: np.ndarray) -> np.ndarray:
    return _codes(type, values.shape, values, np.indices(values.shape, sparse=True))


def _sparse_codes(
    type: UniformType, shape: tuple[int, ...], data: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """`data` has the axes (batch..., stored, dense...); `indices` (batch..., stored, sparse)."""
    batch_rank = indices.ndim - 2
    if data.shape[:batch_rank] != shape[:batch_rank]:
        raise ValueError("The constant shares its data across a batch axis: broadcast it first.")
    grid = np.indices(data.shape, sparse=True)
    dense_axes = tuple(range(batch_rank + 1, data.ndim))
    stored = [np.expand_dims(column, dense_axes) for column in np.moveaxis(indices, -1, 0)]
    places = np.array(
        [
            np.broadcast_to(axis, data.shape)
            for axis in (*grid[:batch_rank], *stored, *grid[batch_rank + 1 :])
        ]
    ).reshape(len(shape), data.size)
    # Indices past the end are padding.
    real = np.flatnonzero(np.all(places < np.array(shape)[:, None], axis=0))
    # Repeated indices add up, and codes do not: the first of them takes the code of their sum.
    order = real[np.lexsort(places[:, real])] if shape else real
    starts = np.flatnonzero(
        np.diff(places[:, order], prepend=-1).any(axis=0) | (order == order[:1])
    )
    sums = np.add.reduceat(data.ravel()[order].astype(np.float64), starts).astype(data.dtype)
    found = _codes(type, shape, sums, tuple(places[:, order[starts]]))
    codes = np.zeros(data.size, found.dtype)
    codes[order[starts]] = found
    return codes.reshape(data.shape)


def _codes(
    type: UniformType, shape: tuple[int, ...], values: np.ndarray, places: tuple[np.ndarray, ...]
) -> np.ndarray:
    """The codes of `values`, which stand at the indices `places` of a tensor of `shape`."""
    blocks = zip(places, type.block_shape(shape), strict=True)
    which = [0 if size is None else place // size for place, size in blocks]
    if type.block_sizes is None:
        which = [] if type.axis is None else [which[type.axis]]
    scale, zero_point = type.scales[tuple(which)], type.zero_points[tuple(which)]
    with np.errstate(over="ignore"):
        steps = np.nan_to_num(values.astype(np.float64) / scale)
    # MLIR's fast path adds the zero point before it rounds, which moves some ties.
    if type.expressed == "f32" and type.format() in ("int8", "uint8"):
        codes = round_away(steps + zero_point)
    else:
        codes = round_away(steps) + zero_point
    return np.clip(codes, *type.limits).astype(Spec(type.format()).element.dtype)
