"""Where in the user's code an equation came from."""

import linecache
import os
from typing import Any

import flax
import jax

_JAX, _FLAX = (os.path.dirname(str(module.__file__)) + os.sep for module in (jax, flax))
_QJAX = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_library_function(jaxpr: Any) -> bool:
    return _JAX in (jaxpr.debug_info.func_src_info or "")


def describe(traceback: Any) -> str:
    """The user's innermost line, and the JAX or Flax function that it called."""
    called = ""
    for frame in traceback.frames if traceback else ():
        if frame.file_name.startswith(_QJAX):
            break
        if not frame.file_name.startswith((_JAX, _FLAX)):
            line = linecache.getline(frame.file_name, frame.line_num).strip()
            return f"{called}\n  at {frame.file_name}:{frame.line_num}: {line}".rstrip(": ")
        if frame.file_name.startswith(_FLAX) and "/nn/" in frame.file_name.replace(os.sep, "/"):
            called = f" in {frame.function_name.removesuffix('.__call__')}"
    return called
