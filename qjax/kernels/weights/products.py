"""`dot_general` and convolution for operands that may be quantized."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax.kernels.contraction import Axes
from qjax.kernels.weights.layouts import as_matrix, nibble_planes, shape_of
from qjax.kernels.weights.matmul import matmul
from qjax.kernels.weights.matrix import Matrix
from qjax.numerics import PackedQArray, QArray, dequantize

Operand = ArrayLike | QArray | PackedQArray
Multiply = Callable[[jax.Array, Matrix], jax.Array]
Numbers = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]


def product(
    lhs: Operand,
    rhs: Operand,
    dimension_numbers: Any,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general` of the operands' real values, summed in float32."""
    numbers = tuple(tuple(tuple(map(int, axes)) for axes in pair) for pair in dimension_numbers)
    dtype = _result_dtype(lhs, rhs, preferred_element_type)
    return _product(lhs, rhs, numbers, dtype, out_sharding)


def convolution(
    lhs: Operand,
    rhs: Operand,
    *args: Any,
    preferred_element_type: DTypeLike | None = None,
    **options: Any,
) -> jax.Array:
    """`lax.conv_general_dilated` of the operands' real values.

    Each weight is used at every position, so dequantizing it first costs next to nothing.
    """
    common = _result_dtype(lhs, rhs, None)
    result = _result_dtype(lhs, rhs, preferred_element_type)
    options["preferred_element_type"] = result
    return lax.conv_general_dilated(real(lhs, common), real(rhs, common), *args, **options)


def real(x: Operand, dtype: DTypeLike) -> jax.Array:
    x = x.unpack() if isinstance(x, PackedQArray) else x
    return dequantize(x, dtype) if isinstance(x, QArray) else jnp.asarray(x).astype(dtype)


def times_matrix(
    x: jax.Array,
    m: Matrix,
    summed: Sequence[int],
    batch: Sequence[int],
    multiply: Multiply = matmul,
) -> jax.Array:
    """The product, with the axes [*batch, *the free ones of x, outputs]."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    rows = [x.shape[axis] for axis in free]
    x = x.transpose(*batch, *free, *summed).reshape(*m.stack, math.prod(rows), m.inputs)
    return multiply(x, m).reshape(*m.stack, *rows, m.outputs)


def partitioned_by_xla(function: Callable[..., Any], out_sharding: Any) -> Callable[..., Any]:
    """Under explicit sharding, `function` with the steps inside it left to the compiler."""
    mesh = getattr(out_sharding, "mesh", None) or jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return function
    spec = getattr(out_sharding, "spec", out_sharding)

    def run(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(getattr(mesh, "abstract_mesh", mesh)):
            return jax.sharding.auto_axes(function, out_sharding=spec)(*args)

    return run


def in_memory_order(numbers: Numbers, side: int) -> tuple[Axes, Axes]:
    """The summed axes of both operands, in the order that operand `side` has them."""
    pairs = sorted(zip(*numbers[0], strict=True), key=lambda pair: pair[side])
    return tuple(a for a, _ in pairs), tuple(b for _, b in pairs)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _product(lhs: Any, rhs: Any, numbers: Numbers, dtype: Any, out_sharding: Any) -> jax.Array:
    operands = (lhs, rhs)
    shapes = [shape_of(x) for x in operands]
    stand_ins = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    jax.eval_shape(functools.partial(lax.dot_general, dimension_numbers=numbers), *stand_ins)
    sizes = [math.prod(shape) * _is_quantized(x) for shape, x in zip(shapes, operands, strict=True)]
    side = int(sizes[1] >= sizes[0])  # The larger one stays quantized.
    common = _result_dtype(lhs, rhs, None)

    def multiply(*operands: Any) -> jax.Array:
        if not (sizes[side] and numbers[0][0] and all(map(math.prod, shapes))):
            a, b = (real(x, common) for x in operands)
            return lax.dot_general(a, b, numbers, None, dtype)
        summed, batch = in_memory_order(numbers, side), numbers[1]
        weights, x = operands[side], real(operands[1 - side], common)
        columns = np.delete(shapes[side], [*batch[side], *summed[side]]).tolist()
        last_is_free = len(shapes[side]) - 1 not in (*batch[side], *summed[side])
        results = [
            times_matrix(
                x, as_matrix(q, batch[side], summed[side]), summed[1 - side], batch[1 - side]
            )
            for q in (nibble_planes(weights) if last_is_free else []) or [weights]
        ]
        y = jnp.stack(results, -1).reshape(*results[0].shape[:-1], -1)
        place = y.ndim - 1 if side else len(batch[0])
        y = jnp.moveaxis(y, -1, place).astype(dtype)
        return y.reshape(*y.shape[:place], *columns, *y.shape[place + 1 :])

    return partitioned_by_xla(multiply, out_sharding or _result_sharding(operands, numbers))(
        *operands
    )


def _result_sharding(operands: Sequence[Any], numbers: Numbers) -> jax.NamedSharding:
    """Each axis keeps its sharding, unless an earlier axis has taken those devices."""
    types = [jax.typeof(jax.tree.leaves(x)[0]).sharding for x in operands]
    names = [types[0].spec[a] or types[1].spec[b] for a, b in zip(*numbers[1], strict=True)]
    for x, sharding, summed, batch in zip(operands, types, *numbers, strict=True):
        axes = range(len(shape_of(x)))
        names += [sharding.spec[axis] for axis in axes if axis not in (*summed, *batch)]
    parts = [set(name if isinstance(name, tuple) else [name]) for name in names]
    spec = (None if own & set().union(*parts[:i]) else names[i] for i, own in enumerate(parts))
    return types[types[0].mesh.empty].update(spec=jax.P(*spec))


def _is_quantized(x: Any) -> bool:
    return isinstance(x, QArray | PackedQArray)


def _result_dtype(lhs: Any, rhs: Any, preferred: DTypeLike | None) -> np.dtype:
    if preferred is None:
        with jax.numpy_dtype_promotion("standard"):
            preferred = jnp.result_type(*(x.dtype if _is_quantized(x) else x for x in (lhs, rhs)))
    if not jnp.issubdtype(preferred, jnp.floating):
        raise TypeError(f"A product with a quantized operand gives floats; got {preferred}.")
    return np.dtype(jax.dtypes.canonicalize_dtype(preferred))
