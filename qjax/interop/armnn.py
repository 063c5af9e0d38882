"""Reading raw quantized buffers as Arm NN does."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from qjax.numerics import Spec
from qjax.numerics.checks import check_choice
from qjax.numerics.formats import format_name

_DTYPES = {
    **{name: name for name in ("int8", "uint8", "int32", "int64")},
    "QSymmS8": "int8",
    "QAsymmS8": "int8",
    "QAsymmU8": "uint8",
    "Signed32": "int32",
    "Signed64": "int64",
}


def dequantize_buffer(
    data: bytes | bytearray | memoryview,
    dtype: DTypeLike,
    shape: Sequence[int],
    scales: np.typing.ArrayLike,
    zero_point: int = 0,
    axis: int | None = None,
) -> jax.Array:
    """`(codes - zero_point) * scale` in float32, from little-endian row-major bytes.

    Args:
      dtype: int8, uint8, int32 or int64, or Arm NN's name for one, such as "QAsymmU8".
      scales: one, or one for each index of `axis`.
      zero_point: one for all channels.
    """
    check_choice("buffer type", format_name(dtype), _DTYPES)
    stored, shape = np.dtype(_DTYPES[format_name(dtype)]).newbyteorder("<"), tuple(shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"shape must not be negative; got {shape}.")
    size, needed = memoryview(data).nbytes, math.prod(shape) * stored.itemsize
    if size != needed:
        raise ValueError(f"{stored.name} of shape {shape} takes {needed} bytes; got {size}.")
    scales, scale_shape = np.asarray(scales, np.float32), Spec("int8", axis).scale_shape(shape)
    if scales.size != math.prod(scale_shape):
        raise ValueError(
            f"axis={axis} of {shape} needs {math.prod(scale_shape)} scales; got {scales.size}."
        )
    if np.ndim(zero_point) or zero_point != int(zero_point):
        raise ValueError(f"zero_point must be one whole number for all channels; got {zero_point}.")
    # On the host, since JAX has no int64 by default.
    steps = np.frombuffer(data, stored).reshape(shape).astype(np.int64) - int(zero_point)
    return jnp.asarray(steps.astype(np.float32) * scales.reshape(scale_shape))
