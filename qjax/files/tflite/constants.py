"""The constants of any .tflite file, whether or not its operators can run."""

import dataclasses
import math
import pathlib
from typing import Any

import ml_dtypes
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import FileFormatError
from qjax.files.constant import StoredConstant
from qjax.files.tflite.parsing import File, Tensor, reporting_damage, vector

_NARROW = {"INT4": (4, np.int8), "UINT4": (4, np.uint8), "INT2": (2, np.int8)}
_NOT_NUMBERS = ("STRING", "RESOURCE", "VARIANT")


def read_constants(path: pathlib.Path) -> dict[str, StoredConstant]:
    with reporting_damage():
        file = File(path)
        found: dict[str, StoredConstant] = {}
        for tensors in file.tensors:
            for tensor in tensors:
                if tensor.data is not None and tensor.type not in _NOT_NUMBERS:
                    name = tensor.name or "constant"
                    while name in found:
                        name += f"#{len(found)}"
                    found[name] = read_constant(file, tensor, tensors)
        return found


def read_constant(file: File, tensor: Tensor, siblings: list[Tensor]) -> StoredConstant:
    constant, table = StoredConstant(read_values(file, tensor)), tensor.quantization
    rank = len(tensor.shape)
    if (
        table is not None
        and table.DetailsType() == schema.QuantizationDetails.BlockwiseQuantization
    ):
        details = schema.QuantizationDetailsCreator(table.DetailsType(), table.Details())
        stated = vector(details.blockShape if details.blockShape is not None else 0)[: rank + 1]
        block = tuple(stated.tolist()) or (*[1] * (rank - 1), details.blockSize)
        counts = [-(-size // length) for size, length in zip(tensor.shape, block, strict=True)]
        scale = read_values(file, siblings[details.scales]).reshape(counts)
        zero = 0 if details.zeroPoints < 0 else read_values(file, siblings[details.zeroPoints])
        zero_point = np.reshape(zero, counts if np.size(zero) > 1 else [1] * rank)
        return StoredConstant(constant.values, scale.astype(np.float32), zero_point, block)
    if table is not None and table.DetailsType():
        raise FileFormatError(f"{tensor.name!r} has a kind of quantization that qjax cannot read.")
    if table is None or not table.ScaleLength():
        return constant

    scale, zero_point = table.ScaleAsNumpy(), vector(table.ZeroPointAsNumpy())
    file.spend(scale.nbytes + zero_point.nbytes)
    shape = [1] * rank
    if len(scale) > 1:
        # Old converters left the weights' axis on a depthwise convolution's bias.
        axis = table.QuantizedDimension() if rank > 1 else 0
        if not 0 <= axis < rank or len(scale) != tensor.shape[axis]:
            raise ValueError(
                f"{tensor.name!r} has {len(scale)} scales for the shape {tensor.shape}"
            )
        shape[axis] = len(scale)
    zero_point = np.broadcast_to(zero_point if zero_point.size else 0, scale.shape)
    return dataclasses.replace(
        constant, scale=scale.reshape(shape), zero_point=zero_point.reshape(shape)
    )


def read_values(file: File, tensor: Tensor) -> np.ndarray:
    if tensor.data is None:
        raise ValueError(f"{tensor.name!r} has no data")
    count = math.prod(tensor.shape)
    file.spend(max(count, len(tensor.data)))
    if tensor.type in _NARROW:
        bits, dtype = _NARROW[tensor.type]
        raised = tensor.data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        values = (raised.view(dtype) >> (8 - bits)).ravel()
        values = values[:count] if len(values) - count < 8 // bits else values
    else:
        name = tensor.type.lower()
        values = tensor.data.view(np.dtype(getattr(ml_dtypes, name, name)))
    if tensor.sparsity is not None:
        return _densify(values, tensor.shape, tensor.sparsity)
    if len(values) != count:
        raise ValueError(f"{tensor.name!r} holds {len(values)} values for the shape {tensor.shape}")
    return values.reshape(tensor.shape)


def _densify(values: np.ndarray, shape: tuple[int, ...], sparsity: Any) -> np.ndarray:
    """Each level of the traversal is dense or compressed. Levels past the rank are in a block."""
    order, blocked = (
        vector(v) for v in (sparsity.TraversalOrderAsNumpy(), sparsity.BlockMapAsNumpy())
    )
    if len(order) != len(shape) + len(blocked) or len(blocked) > len(shape):
        raise ValueError("a sparse tensor's traversal does not fit its shape")
    indices, sizes = np.zeros((0, 1), np.int64), []
    for position in range(len(order)):
        level = schema.DimensionMetadataT.InitFromObj(sparsity.DimMetadata(position))
        if level.format == schema.DimensionType.DENSE:
            if not 0 < level.denseSize * indices.shape[1] <= math.prod(shape):
                raise ValueError("a sparse tensor's traversal does not fit its shape")
            counts, new = level.denseSize, np.tile(np.arange(level.denseSize), indices.shape[1])
        else:
            counts, new = (
                np.diff(level.arraySegments.values.astype(np.int64)),
                level.arrayIndices.values,
            )
            if counts.sum() != len(new):
                raise ValueError("a sparse tensor's segments do not fit its indices")
        indices = np.vstack([np.repeat(indices, counts, 1), new])
        sizes.append(level.denseSize)
    levels = np.argsort(order)
    coordinates = indices[levels[: len(shape)]]
    for axis, level_index in zip(blocked, levels[len(shape) :], strict=True):
        coordinates[axis] = coordinates[axis] * sizes[level_index] + indices[level_index]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(coordinates)] = values
    return dense
