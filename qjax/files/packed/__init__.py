"""qjax's own format for packed weights: safetensors, with a description in the metadata."""

from qjax.files.packed.description import KEY
from qjax.files.packed.reading import PackedFile, holds_packed_weights
from qjax.files.packed.writing import write

__all__ = ["KEY", "PackedFile", "holds_packed_weights", "write"]
