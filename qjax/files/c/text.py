"""Names and numbers as C text."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

# Compilers read a string far faster than a list of numbers.
_MAX_LISTED_BYTES = 2**14
_STRING_BYTES = 128
_ITEMS_PER_LINE = {"int8_t": 16, "int16_t": 12, "int32_t": 8}
_MAX_COMMENT = 200
_OCTAL = np.frombuffer(b"".join(b"\\%03o" % byte for byte in range(256)), np.uint32)


def identifier(name: str) -> str:
    """Letters beyond ASCII become their code points, so that names stay apart."""
    spelled = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):x}", name)
    word = re.sub(r"[^A-Za-z0-9]+", "_", spelled).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def comment(text: str) -> str:
    """Whatever could end the comment, or begin a trigraph or a line, is shown as its code point."""
    safe = re.sub(r"[^ -~]|[*?\\]", lambda match: f"<U+{ord(match[0]):04X}>", text[:_MAX_COMMENT])
    return f"/* {safe} */"


def initializer(value: Any) -> str:
    """Mappings name their fields, sequences do not, and a string is an expression."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return "{" + ", ".join(f".{key} = {initializer(v)}" for key, v in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "{" + ", ".join(map(initializer, value)) + "}"
    return str(int(value))


def array(kind: str, name: str, values: np.ndarray) -> tuple[list[Any], str]:
    """The buffers that define an array, and an expression for its first element.

    If `kind` is a struct, each row of `values` is one.
    """
    if kind == "int8_t" and values.size > _MAX_LISTED_BYTES:
        return _strings(name, values), f"((const int8_t *)&{name})"
    is_number, step = kind in _ITEMS_PER_LINE, _ITEMS_PER_LINE.get(kind, 3)
    items = [
        *(map(str, values.ravel().tolist()) if is_number else map(initializer, values.tolist()))
    ]
    items = items or ["0"]  # C has no empty arrays.
    lines = "".join(f"  {', '.join(items[i : i + step])},\n" for i in range(0, len(items), step))
    return [f"static const {kind} {name}[{len(items)}] = {{\n{lines}}};\n".encode()], name


def _strings(name: str, values: np.ndarray) -> list[Any]:
    """C99 limits the length of a string, so each fills one row of an array, with no terminator."""
    rows = -(-values.size // _STRING_BYTES)
    codes = np.zeros((rows, _STRING_BYTES), np.uint8)
    codes.ravel()[: values.size].view(np.int8).reshape(values.shape)[...] = values
    lines = np.empty((rows, _STRING_BYTES + 2), np.uint32)
    lines[:, 0], lines[:, -1] = np.frombuffer(b'   "" ,\n', np.uint32)
    for start in range(0, rows, 1024):  # NumPy widens the indices, so it gets a few at a time.
        lines[start : start + 1024, 1:-1] = _OCTAL[codes[start : start + 1024]]
    opening = f"static const unsigned char {name}[{rows}][{_STRING_BYTES}] = {{\n"
    return [opening.encode(), lines.data, b"};\n"]
