"""Small .tflite files with arbitrary scales, as other tools write them."""

import numpy as np

from qjax.files.tflite.flatbuffer import Scales, Writer


class Network:
    """Each method adds one operator. A tensor is (index, shape, scale, zero point)."""

    def __init__(self, shape, seed=0, dtype="int8"):
        self.writer, self.rng, self.dtype = Writer(), np.random.default_rng(seed), dtype
        self.offset = 128 if dtype == "uint8" else 0
        self.input = self.tensor(shape)

    def tensor(self, shape, scale=None, zero_point=None, dtype=None):
        scale = np.float32(scale or self.rng.uniform(0.02, 0.06))
        if zero_point is None:
            zero_point = int(self.rng.integers(-40, 40)) + self.offset
        index = self.writer.tensor("t", shape, Scales(scale, zero_point), dtype or self.dtype)
        return index, shape, scale, zero_point

    def constant(self, shape, scales, dtype=None):
        index = self.writer.tensor("c", shape, scales, dtype or self.dtype)
        self.writer.fill(
            index, (self.rng.integers(-127, 128, shape) + self.offset).astype(self.dtype)
        )
        return index

    def op(self, code, inputs, y, options=None, **fields):
        """`inputs` are tensors, indices of tensors, or lists that become int32 constants."""
        indices = [
            x[0]
            if isinstance(x, tuple)
            else x
            if isinstance(x, int)
            else self.writer.constant("i", x)
            for x in inputs
        ]
        self.writer.operator(code, 1, indices, y[0], options, **fields)
        return y

    def weights_and_bias(self, x, shape, axis, per_channel=True):
        per_channel = per_channel and self.dtype == "int8"
        terms = np.prod(shape) / shape[axis]
        scale = self.rng.uniform(0.5, 1, shape[axis] if per_channel else 1) / (127 * terms**0.5)
        scale = scale.astype(np.float32)
        weights = self.constant(shape, Scales(scale, self.offset and 101, axis))
        bias = self.rng.integers(-3000, 3000, shape[axis])
        return weights, self.writer.constant("b", bias, Scales(scale * x[2]))

    def like(self, x, shape):
        return self.tensor(shape, *x[2:])

    def save(self, path, *outputs):
        named = {f"y{position}": y[0] for position, y in enumerate(outputs)}
        path.write_bytes(self.writer.pack({"x": self.input[0]}, named))
        return path
