"""Tensors, buffers and operators, collected and packed into a .tflite flatbuffer."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from qjax.files.sharing import fingerprint

_ALIGNMENT = 16
_MAX_BYTES = 2**31 - 2**24  # A flatbuffer's offsets are signed 32-bit numbers.
# The versions in which operators came to take int16.
_INT16_VERSIONS = {
    **dict.fromkeys(
        ("ADD", "SUB", "BATCH_MATMUL", "CONCATENATION", "MAX_POOL_2D", "PAD", "PADV2"), 3
    ),
    **dict.fromkeys(("CONV_2D", "MUL", "MAXIMUM", "MINIMUM"), 4),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "TRANSPOSE"), 5),
}


@dataclasses.dataclass(frozen=True)
class Scales:
    scale: ArrayLike
    zero_point: ArrayLike = 0
    axis: int = 0


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        # Kernels read constants in place, so they must be aligned for vector loads.
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class _SharingBuilder(flatbuffers.Builder):
    """Writes equal shapes, scales and zero points once. They can outweigh a small model."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._vectors: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype == np.uint8:  # A buffer, which is aligned and shared already.
            return super().CreateNumpyVector(x)
        if (key := (x.dtype.str, x.tobytes())) not in self._vectors:
            self._vectors[key] = super().CreateNumpyVector(x)
        return self._vectors[key]


class Writer:
    def __init__(self) -> None:
        self._tensors: list[schema.TensorT] = []
        self._operators: list[schema.OperatorT] = []
        self._buffers = [schema.BufferT()]
        self._filled: dict[Hashable, int] = {}
        self._numbers: dict[int, int] = {}
        self._codes: dict[tuple[str, int], int] = {}

    def tensor(
        self,
        name: str,
        shape: Sequence[int],
        scales: Scales | None,
        dtype: str = "int8",
        signature: Sequence[int] | None = None,
    ) -> int:
        """Adds a tensor. `signature` is its shape with -1 for the sizes that follow the batch."""
        tensor = schema.TensorT()
        tensor.name, tensor.shape = name, np.array(shape, np.int32)
        tensor.type = getattr(schema.TensorType, dtype.upper())
        tensor.hasRank = True
        if signature and -1 in signature:
            tensor.shapeSignature = np.array(signature, np.int32)
        if scales is not None:
            tensor.quantization = fields = schema.QuantizationParametersT()
            fields.scale = np.asarray(scales.scale, np.float32).ravel()
            fields.zeroPoint = np.full(fields.scale.shape, scales.zero_point, np.int64)
            fields.quantizedDimension = scales.axis
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def constant(
        self, name: str, array: ArrayLike, scales: Scales | None = None, wide: bool = False
    ) -> int:
        """Adds int8 and int16 as they are, and any other array as int32, or int64 if `wide`."""
        array = np.asarray(array)
        array = array if array.itemsize <= 2 else array.astype("<i8" if wide else "<i4")
        index = self.tensor(name, array.shape, scales, array.dtype.name)
        self.fill(index, array)
        return index

    def number(self, value: int) -> int:
        """An int32 scalar."""
        if value not in self._numbers:
            self._numbers[value] = self.constant(str(value), value)
        return self._numbers[value]

    def fill(self, index: int, array: np.ndarray) -> None:
        """Equal contents share a buffer, as the weights of a scan's steps do."""
        data = array.ravel().view(np.uint8)
        buffer = self._filled.setdefault(fingerprint(data), len(self._buffers))
        self._tensors[index].buffer = buffer
        if buffer == len(self._buffers):
            self._buffers.append(_AlignedBuffer(data=data))

    def operator(
        self,
        code: str,
        version: int,
        inputs: Sequence[int],
        output: int,
        options: str | None = None,
        **fields: Any,
    ) -> int:
        """Adds the built-in operator `code`, with the options table of the given name."""
        operator = schema.OperatorT()
        if self._tensors[output].type == schema.TensorType.INT16:
            version = max(version, _INT16_VERSIONS.get(code, 1))
        operator.opcodeIndex = self._codes.setdefault((code, version), len(self._codes))
        operator.inputs, operator.outputs = list(inputs), [output]
        if options is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self._operators.append(operator)
        return output

    def pack(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> bytearray:
        size = sum(len(buffer.data) for buffer in self._buffers[1:])
        if size > _MAX_BYTES:
            raise ValueError(f"The constants take {size} bytes, but a .tflite file holds 2 GiB.")
        graph = schema.SubGraphT(
            tensors=self._tensors,
            inputs=list(inputs.values()),
            outputs=list(outputs.values()),
            operators=self._operators,
            name="main",
        )
        signature = schema.SignatureDefT(
            inputs=[schema.TensorMapT(name, index) for name, index in inputs.items()],
            outputs=[schema.TensorMapT(name, index) for name, index in outputs.items()],
            signatureKey="serving_default",
        )
        model = schema.ModelT(
            version=3,
            operatorCodes=[_operator_code(*code) for code in self._codes],
            subgraphs=[graph],
            description="qjax",
            buffers=self._buffers,
            signatureDefs=[signature],
        )
        builder = _SharingBuilder(size + 2**20)
        builder.Finish(model.Pack(builder), b"TFL3")
        return builder.Output()


def _operator_code(name: str, version: int) -> schema.OperatorCodeT:
    code = getattr(schema.BuiltinOperator, name)
    return schema.OperatorCodeT(
        builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=version
    )
