"""The graph's activations as tensors of the file."""

import dataclasses
from collections.abc import Sequence

from qjax.errors import UnsupportedOpError
from qjax.files.tflite.flatbuffer import Scales, Writer
from qjax.integer.graph import Shape
from qjax.integer.grid import Grid

MAX_RANK = 5


@dataclasses.dataclass(frozen=True)
class Activation:
    """A tensor, which is in the file once it has an index."""

    name: str
    shape: Shape
    signature: Shape  # The shape, with -1 for the sizes that follow the batch.
    grid: Grid
    index: int = -1

    @property
    def scales(self) -> Scales | None:
        return None if self.grid.bits == 32 else Scales(*self.grid)

    def declare(self, writer: Writer, suffix: str = "", dtype: str | None = None) -> "Activation":
        """Adds the tensor; or with a suffix, one like it for a step on the way to it."""
        if len(self.shape) > MAX_RANK:
            raise UnsupportedOpError(
                f"{self.name!r} has {len(self.shape)} axes; LiteRT's kernels take up to {MAX_RANK}."
            )
        name, scales = self.name + suffix, None if dtype else self.scales
        index = writer.tensor(name, self.shape, scales, dtype or self.grid.dtype, self.signature)
        return dataclasses.replace(self, name=name, index=index)

    def reshaped(self, shape: Shape, signature: Shape) -> "Activation":
        return dataclasses.replace(self, shape=shape, signature=signature)

    def resized(self, sizes: dict[int, int]) -> "Activation":
        def replaced(shape: Sequence[int]) -> Shape:
            return tuple(sizes.get(a, size) if size != -1 else -1 for a, size in enumerate(shape))

        return dataclasses.replace(
            self, shape=replaced(self.shape), signature=replaced(self.signature)
        )
