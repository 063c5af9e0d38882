"""Parsing the text of `!quant.uniform` types."""

import re
import struct
from typing import NoReturn

import numpy as np

from qjax.interop.mlir_types import UniformType, storage_limits

MAX_CHARACTERS = 2**28
MAX_RANK = 32

_SPACE = re.compile(r"\s*+")
_NAME = re.compile(r"[A-Za-z]\w{0,31}")
_INTEGER = re.compile(r"-?[0-9]{1,18}(?![0-9])")
_DIMENSION = re.compile(r"(\?|[0-9]{1,18})\s*+x")
# MLIR wants a decimal point, or the bits of a float64 in hexadecimal.
_SCALE = re.compile(r"0x[0-9A-Fa-f]{1,16}|-?[0-9]++\.[0-9]*+(?:[eE][-+]?[0-9]++)?")


def parse_mlir_type(text: str) -> UniformType:
    """Parse `!quant.uniform<...>`, alone or as the element type of a `tensor<...>`.

    Within a tensor, the number of scales is checked against its shape. Text of more than 2^28
    characters, or with more than 32 axes, is refused.
    """
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"A type may have {MAX_CHARACTERS} characters; got {len(text)}.")
    return _Parser(text).whole_type()


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0
        self.scales: list[float] = []
        self.zero_points: list[int] = []

    def whole_type(self) -> UniformType:
        shape = self.tensor_shape() if self.accept("tensor") else None
        self.expect("!quant.uniform", "<")
        storage = self.read(_NAME, "a storage type")
        if self.accept("<"):
            limits = self.pair()
            self.expect(">")
        else:
            limits = storage_limits(storage)
        self.expect(":")
        expressed = self.read(_NAME, "an expressed type")
        axis, block_sizes = None, None
        if self.accept(":"):
            if self.accept("{"):
                block_sizes = self.block_sizes()
            else:
                axis = self.integer()
        self.expect(",")
        counts = self.parameters(depth=0)
        self.expect(*">" * (1 if shape is None else 2))
        if self.skip_space() < len(self.text):
            self.fail("the end of the type")
        scales, zero_points = np.reshape(self.scales, counts), np.reshape(self.zero_points, counts)
        return UniformType(
            storage, scales, zero_points, axis, block_sizes, limits, expressed, shape
        )

    def tensor_shape(self) -> tuple[int | None, ...]:
        self.expect("<")
        shape: list[int | None] = []
        while match := _DIMENSION.match(self.text, self.skip_space()):
            self.check_rank(len(shape))
            shape.append(None if match[1] == "?" else int(match[1]))
            self.position = match.end()
        return tuple(shape)

    def block_sizes(self) -> tuple[tuple[int, int], ...]:
        pairs: list[tuple[int, int]] = []
        while not self.accept("}"):
            self.check_rank(len(pairs))
            if pairs:
                self.expect(",")
            pairs.append(self.pair())
        return tuple(pairs)

    def parameters(self, depth: int) -> tuple[int, ...]:
        """Collect `scale[:zero_point]`, or nested lists of them, and return their shape."""
        if not self.accept("{"):
            scale = self.read(_SCALE, "a scale with a decimal point, such as 1.0e-3")
            as_bits = scale.startswith("0x")
            self.scales.append(
                struct.unpack(">d", int(scale, 16).to_bytes(8))[0] if as_bits else float(scale)
            )
            self.zero_points.append(self.integer() if self.accept(":") else 0)
            return ()
        self.check_rank(depth)
        count, inner = 1, self.parameters(depth + 1)
        while self.accept(","):
            count += 1
            if self.parameters(depth + 1) != inner:
                self.fail(f"the scales before this point to have shape {inner}, like the first")
        self.expect("}")
        return (count, *inner)

    def pair(self) -> tuple[int, int]:
        first = self.integer()
        self.expect(":")
        return first, self.integer()

    def integer(self) -> int:
        return int(self.read(_INTEGER, "an integer"))

    def read(self, pattern: re.Pattern[str], what: str) -> str:
        match = pattern.match(self.text, self.skip_space()) or self.fail(what)
        self.position = match.end()
        return match[0]

    def accept(self, word: str) -> bool:
        found = self.text.startswith(word, self.skip_space())
        self.position += len(word) * found
        return found

    def expect(self, *words: str) -> None:
        for word in words:
            if not self.accept(word):
                self.fail(repr(word))

    def skip_space(self) -> int:
        if space := _SPACE.match(self.text, self.position):
            self.position = space.end()
        return self.position

    def check_rank(self, axes_so_far: int) -> None:
        if axes_so_far >= MAX_RANK:
            self.fail(f"at most {MAX_RANK} axes")

    def fail(self, expected: str) -> NoReturn:
        found = self.text[self.position : self.position + 20]
        raise ValueError(
            f"Bad MLIR type at character {self.position}: expected {expected}, "
            f"found {repr(found) if found else 'the end'}."
        )
