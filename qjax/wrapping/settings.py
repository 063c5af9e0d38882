"""What a model's plain attributes hold right now, as a key for compiled code.

A cache that holds a config object compares it with itself, and so never sees that it has changed.
"""

import collections
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

_ATOMS = frozenset({bool, int, float, str, type(None), type, types.FunctionType})
# Their objects are values, or have only caches and locks inside.
_LIBRARIES = frozenset({"builtins", "flax", "jax", "jaxlib", "logging", "numpy", "qjax"})


def snapshot(settings: Iterable[Any]) -> list[Any]:
    """Equal to an earlier one unless something in `settings` has changed, at any depth.

    As under `jax.jit`, globals, class attributes and what functions close over are constants.
    """
    queue, seen = list(settings), set()
    found: list[Any] = []
    for x in queue:
        if (kind := type(x)) in _ATOMS:
            found += kind, x  # 1, 1.0 and True are equal.
        elif id(x) not in seen:
            seen.add(id(x))
            if (inside := contents(x)) is None:
                # Different ids end a comparison before it reaches an array's `==`.
                found += id(x) if hasattr(x, "shape") else kind, x
            else:
                found += kind, len(inside)
                queue += inside
    return found


@functools.singledispatch
def contents(x: Any) -> list[Any] | None:
    """What an object holds, or None if it stands for itself."""
    if isinstance(x, type) or type(x).__module__.partition(".")[0] in _LIBRARIES:
        return None
    attributes = object.__getstate__(x)  # Those in slots too.
    return None if attributes is None else [attributes]


for _kind in (list, tuple, set, frozenset, collections.deque):
    contents.register(_kind, list)
contents.register(dict, lambda x: [*x, *x.values()])
contents.register(functools.partial, lambda x: [x.func, x.args, x.keywords])
contents.register(types.MethodType, lambda x: [x.__func__, x.__self__])
contents.register(np.ndarray, lambda x: [x.shape, x.dtype, hash(x.tobytes())])
