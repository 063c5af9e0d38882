"""Rows times a `Matrix`, as a primitive that chooses its formulation when it is lowered.

Only then are the platform, the partitioning and the count of rows under `vmap` known. Being linear
in the rows, it transposes to itself, so a backward pass keeps the codes and no float weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from qjax.kernels.weights import formulations
from qjax.kernels.weights.matrix import Matrix
from qjax.numerics import one_pass

# `unrolled` decodes once for each row, and the other formulations once for all.
_UNROLLED_ROWS, _UNROLLED_ROWS_WITHOUT_LOOPS, _GROUPED_ROWS = 6, 16, 64
_SHORTEST_GROUP = 32


def matmul(x: jax.Array, m: Matrix) -> jax.Array:
    """[*stack, rows, K] by a stack of matrices, in float32."""
    # Inside a shard_map, the result varies over the devices that the weights vary over.
    x *= jnp.ones_like(m.data, x.dtype, ())
    leaves, tree = jax.tree.flatten(m)
    return _matmul.bind(x, *leaves, tree=tree, transposed=False)


def _on_cpu(x: jax.Array, m: Matrix, transposed: bool, whole: bool) -> jax.Array:
    # A loop over tiles would gather a sharded matrix.
    most = _UNROLLED_ROWS if m.element.is_integer else _UNROLLED_ROWS // 2
    most = most if whole else _UNROLLED_ROWS_WITHOUT_LOOPS
    if not transposed and len(x) <= most and (run := formulations.run_length(m)):
        return formulations.unrolled(x, m, run)
    return (formulations.by_tiles if whole else formulations.dot)(x, m, transposed)


def _on_cuda(x: jax.Array, m: Matrix, transposed: bool, whole: bool) -> jax.Array:
    if whole and not transposed and one_pass.on_hopper():
        from qjax.kernels.weights import wgmma  # Pallas is slow to import.

        if wgmma.takes(x, m):
            return wgmma.matmul(x, m)
    if len(x) == 1 and not transposed:
        return formulations.reduced(x, m)
    return _elsewhere(x, m, transposed, whole)


def _elsewhere(x: jax.Array, m: Matrix, transposed: bool, whole: bool) -> jax.Array:
    # Its sums by group must be fewer than the weights, and the codes exact in the rows' dtype.
    few = len(x) <= min(_GROUPED_ROWS, m.group // 4) and m.group >= _SHORTEST_GROUP
    if few and not transposed and m.inputs % m.group == 0 and m.element.bits <= 8:
        return formulations.by_groups(x, m)
    return formulations.dot(x, m, transposed)


def _apply(formulation: Callable[..., jax.Array], x: jax.Array, m: Matrix) -> jax.Array:
    for _ in m.stack:
        formulation = jax.vmap(formulation)
    return formulation(x, m.widened())


def _plain(x: jax.Array, *leaves: jax.Array, tree: Any, transposed: bool) -> jax.Array:
    dot = functools.partial(formulations.dot, transposed=transposed)
    return _apply(dot, x, tree.unflatten(leaves))


def _lowering(choose: Callable[..., jax.Array]) -> Callable[..., Any]:
    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, tree: Any, transposed: bool) -> Any:
        whole, array = one_pass.runs_here_whole(ctx.module_context), ctx.avals_in[0]

        def run(x: jax.Array, *leaves: jax.Array) -> jax.Array:
            if not all(isinstance(size, int) for size in array.shape):  # type: ignore[attr-defined]
                return _plain(x, *leaves, tree=tree, transposed=transposed)
            formulation = functools.partial(choose, transposed=transposed, whole=whole)
            return _apply(formulation, x, tree.unflatten(leaves))

        return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)

    return lower


def _abstract(x: Any, *leaves: Any, tree: Any, transposed: bool) -> Any:
    m = tree.unflatten(leaves)
    shape = (*x.shape[:-1], m.inputs if transposed else m.outputs)
    return x.update(shape=shape, dtype=jnp.dtype(jnp.float32), weak_type=False)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (x, *leaves), (dx, *dleaves) = primals, tangents
    terms = [] if type(dx) is ad.Zero else [_matmul.bind(dx, *leaves, **params)]
    if any(type(tangent) is not ad.Zero for tangent in dleaves):  # Scales that are being learned.
        of_weights = functools.partial(_plain, x, **params)
        terms.append(jax.jvp(of_weights, leaves, [*map(ad.instantiate_zeros, dleaves)])[1])
    return _matmul.bind(*primals, **params), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, x: Any, *leaves: Any, tree: Any, transposed: bool) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent).astype(x.aval.dtype)
    dx = _matmul.bind(cotangent, *leaves, tree=tree, transposed=not transposed)
    return [dx.astype(x.aval.dtype), *[None] * len(leaves)]


def _batch(arrays: Sequence[Any], axes: Sequence[Any], **params: Any) -> tuple[jax.Array, int]:
    if all(axis is None for axis in axes[1:]):  # Only more rows.
        x = jnp.moveaxis(arrays[0], axes[0], -3)
        y = _matmul.bind(jax.lax.collapse(x, x.ndim - 3, x.ndim - 1), *arrays[1:], **params)
        return y.reshape(*x.shape[:-1], y.shape[-1]), x.ndim - 3
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    stacked = [
        jax.lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    return _matmul.bind(*stacked, **params), 0


@functools.partial(jax.jit, static_argnames=("tree", "transposed"))
def _compiled(*arrays: jax.Array, **params: Any) -> jax.Array:
    return _matmul.bind(*arrays, **params)


def _eager(*arrays: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*arrays, **params)


_matmul = Primitive("qjax_quantized_matmul")
_matmul.def_impl(_eager)
_matmul.def_abstract_eval(_abstract)
ad.primitive_jvps[_matmul] = _jvp
ad.primitive_transposes[_matmul] = _transpose
batching.primitive_batchers[_matmul] = _batch
mlir.register_lowering(_matmul, _lowering(_elsewhere))
mlir.register_lowering(_matmul, _lowering(_on_cpu), platform="cpu")
mlir.register_lowering(_matmul, _lowering(_on_cuda), platform="cuda")
