"""The constants and the kernel calls of a source file, and the kernels that they need."""

import dataclasses
import functools
import importlib.resources
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.files.c import text
from qjax.files.sharing import fingerprint
from qjax.integer import ops
from qjax.integer.graph import Shape

_TEMPLATES = ("kernels.c", "products.c", "windows.c", "walks.c")


@dataclasses.dataclass(frozen=True)
class Step:
    """A node: its numbers, and the pointers and shapes of its inputs and then of its output."""

    name: str
    site: ops.Site
    pointers: Sequence[str]
    shapes: Sequence[Shape]

    @property
    def constants(self) -> ops.Constants:
        return self.site.constants

    @property
    def bits(self) -> int:
        """In which its output is stored."""
        return max(self.site.output.bits, 8)

    @property
    def codes(self) -> tuple[int, ...]:
        return (int(self.site.output.zero_point), *self.constants["clamp"])

    @property
    def factor(self) -> tuple[int, int]:
        return self.constants["multiplier"].item(), self.constants["shift"].item()


class Program:
    def __init__(self) -> None:
        self.constants: list[Any] = []  # Buffers of text.
        self.statements: list[str] = []
        self._kernels: set[str] = set()
        self._arrays: dict[Any, str] = {}
        self._count = 0

    def begin(self, title: str) -> None:
        self.constants.append(f"\n{text.comment(title)}\n".encode())
        self.statements.append(text.comment(title))

    def array(self, kind: str, role: str, values: np.ndarray) -> str:
        """Adds a constant array, unless it has an equal one, and returns a pointer to it."""
        values = np.asarray(values, order="C")
        if (key := (kind, fingerprint(values))) not in self._arrays:
            definition, self._arrays[key] = text.array(kind, self._name(role), values)
            self.constants += definition
        return self._arrays[key]

    def pointer(self, offset: int, bits: int) -> str:
        """To codes in the arena."""
        if bits <= 8:
            return f"arena + {offset}"
        self._kernels.add(f"code{bits}")
        return f"(Code{bits} *)(arena + {offset})"

    def call(self, kernel: str, *tensors: str, **fields: Any) -> None:
        """Calls a kernel on a struct of these fields, whose type is named after it."""
        name, kind = self._name(kernel), kernel.title().replace("_", "")
        lines = "".join(f"  .{key} = {text.initializer(v)},\n" for key, v in fields.items())
        self.constants.append(f"static const {kind} {name} = {{\n{lines}}};\n".encode())
        self.statements.append(f"{kernel}(&{name}, {', '.join(tensors)});")
        self._kernels.add(kernel)

    def kernels(self) -> str:
        needed = set(self._kernels)
        for name, (needs, _) in reversed(_parts().items()):
            needed.update(needs if name in needed else ())
        return "".join(code for name, (_, code) in _parts().items() if name in needed)

    def _name(self, role: str) -> str:
        self._count += 1
        return f"{role}_{self._count}"


@functools.cache
def _parts() -> dict[str, tuple[list[str], str]]:
    """By name, what each part of the templates needs, and its code."""
    parts = {}
    for template in _TEMPLATES:
        source = (importlib.resources.files(__package__) / template).read_text("ascii")
        _, *pieces = re.split(r"^/\* part ([\w$]+):(.*)\*/\n", source, flags=re.MULTILINE)
        for name, needs, code in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            for bits in ("8", "16", "32") if "$" in name else ("",):
                its_name, its_needs, its_code = (s.replace("$", bits) for s in (name, needs, code))
                parts[its_name] = (its_needs.split(), its_code.rstrip() + "\n\n")
    return parts
