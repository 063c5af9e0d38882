"""A Mosaic GPU kernel for Hopper: a few rows of bfloat16 times int4 weights.

The weights are the matrix unit's register operand, so they widen to bfloat16 only in registers,
and the rows can be as few as eight. Each block takes a tile of outputs and a share of the inputs.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qjax.kernels.weights.matrix import Matrix

_INPUTS, _OUTPUTS, _ROWS = 128, 64, 8  # Of one step.
_MOST_ROWS = 64  # Beyond this, dequantizing for XLA's matmul is as fast.
_SHARES, _STAGES = (4, 2, 1), 6


def takes(x: Any, m: Matrix) -> bool:
    return (
        x.dtype == jnp.bfloat16
        and x.shape[0] <= _MOST_ROWS
        and m.format == "int4"
        and m.by_output
        and (m.data.dtype == jnp.int4 or m.per_word == 2)
        and m.inputs % _INPUTS == m.group % _INPUTS == m.outputs % _OUTPUTS == 0
    )


def matmul(x: jax.Array, m: Matrix) -> jax.Array:
    """[rows, K] by a widened matrix, in float32."""
    count, tiles = len(x), m.outputs // _OUTPUTS
    x = jnp.pad(x, ((0, -count % _ROWS), (0, 0)))
    shares = next(n for n in _SHARES if m.inputs // _INPUTS % n == 0)
    steps, tile = m.inputs // _INPUTS // shares, (_OUTPUTS, len(x))
    codes = m.data
    if m.per_word == 2:
        codes = lax.bitcast_convert_type(codes, jnp.int4).reshape(m.outputs, m.inputs)
    per_step = [
        jnp.broadcast_to(m.by_run(part, _INPUTS), (steps * shares, m.outputs))
        .astype(jnp.float32)
        .ravel()
        for part in (m.scale, m.zero_point)
        if part is not None
    ]

    def add_step(_: Any, rows: Any, weights: Any, scale: Any, *rest: Any) -> jax.Array:
        *zero_point, total = rest

        def product(sums: Any) -> jax.Array:
            loaded = plgpu.layout_cast(weights[...], plgpu.Layout.WGMMA_UPCAST_4X)
            widened = plgpu.layout_cast(loaded, plgpu.Layout.WGMMA).astype(jnp.bfloat16)
            if zero_point:  # The difference is a small integer, which bfloat16 holds.
                widened -= _by_output(zero_point[0], widened.shape, jnp.bfloat16)
            plgpu.wgmma(sums, widened, rows.transpose((1, 0)))
            return sums[...]

        sums = pl.run_scoped(product, plgpu.ACC(tile, jnp.float32))
        return total + sums * _by_output(scale, tile, jnp.float32)

    def int4_matmul(*refs: Any) -> None:
        *operands, out = refs
        column, share = lax.axis_index("outputs"), lax.axis_index("inputs")
        first = share * steps
        blocks = [
            _swizzled((len(x), _INPUTS), lambda k: (0, first + k), 64, 128),
            _swizzled((_OUTPUTS, _INPUTS), lambda k: (column, first + k), _INPUTS, 64),
            *[plgpu.BlockSpec((_OUTPUTS,), lambda k: ((first + k) * tiles + column,))]
            * len(per_step),
        ]
        out[share, pl.ds(column * _OUTPUTS, _OUTPUTS)] = plgpu.emit_pipeline(
            add_step,
            grid=(steps,),
            in_specs=blocks,
            max_concurrent_steps=_STAGES,
            init_carry=plgpu.layout_cast(jnp.zeros(tile, jnp.float32), plgpu.Layout.WGMMA),
        )(*operands)

    partial_sums = plgpu.kernel(
        int4_matmul,
        out_type=jax.ShapeDtypeStruct((shares, m.outputs, len(x)), jnp.float32),
        grid=(tiles, shares),
        grid_names=("outputs", "inputs"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(x, codes, *per_step)
    return partial_sums.sum(0).T[:count]


def _by_output(ref: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    column = plgpu.layout_cast(ref[...], plgpu.Layout.WGMMA.reduce(1)).astype(dtype)
    return lax.broadcast_in_dim(column, shape, (0,))


def _swizzled(shape: tuple[int, int], index: Any, elements: int, width_bytes: int) -> Any:
    transforms = (plgpu.TilingTransform((8, elements)), plgpu.SwizzleTransform(width_bytes))
    return plgpu.BlockSpec(shape, index, transforms=transforms)
