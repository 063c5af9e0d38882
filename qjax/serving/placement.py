"""Packed weights on devices: sharded as their parameters were, in the layout that is fast there."""

import dataclasses
import math
from typing import Any

import jax

from qjax.kernels.weights import layouts
from qjax.kernels.weights.matrix import Matrix
from qjax.serving.weight import Form, leading_axes


def shardings(m: Matrix, form: Form, shape: tuple[int, ...], sharding: Any) -> Any:
    """For each array of `m`, given the parameter's. What cannot be cut evenly stays whole."""
    if not isinstance(sharding, jax.NamedSharding):
        return jax.tree.map(lambda _: sharding, m)
    spec = [*sharding.spec, *[None] * len(shape)]
    names = [None if axis is None else spec[axis] for axis in leading_axes(form.axes, shape)]

    def fitted(x: Any, names: list[Any]) -> jax.NamedSharding:
        def pieces(name: Any) -> int:
            parts = name if isinstance(name, tuple) else [name] if name else []
            return math.prod(sharding.mesh.shape[part] for part in parts)

        even = (None if size % pieces(n) else n for size, n in zip(x.shape, names, strict=True))
        return sharding.update(spec=jax.P(*even))

    of_data = [*names[:-2], *names[:-3:-1]] if m.by_output else names
    found = jax.tree.map(lambda x: fitted(x, names), m)
    return dataclasses.replace(found, data=fitted(m.data, of_data))


def placed(m: Matrix, form: Form, shape: tuple[int, ...], sharding: Any) -> Matrix:
    """`m`, which is in the layout of files, ready to run."""
    devices: Any = m.data.sharding.device_set
    on_cpu = all(device.platform == "cpu" for device in devices)
    if form.meets_codes or not on_cpu:
        with automatic(sharding):
            m = layouts.by_output(jax.tree.map(left_to_xla, m), narrow=not form.meets_codes)
    return jax.device_put(m, shardings(m, form, shape, sharding)) if sharding else m


def automatic(sharding: Any) -> Any:
    """A context in which arrays that are `left_to_xla` can be reshaped freely."""
    return jax.set_mesh(_auto(sharding.mesh) if isinstance(sharding, jax.NamedSharding) else None)


def left_to_xla(x: Any) -> Any:
    sharding = getattr(x, "sharding", None)
    if not (isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes):
        return x
    return jax.device_put(x, sharding.update(mesh=_auto(sharding.mesh)))


def sharding_of(x: Any) -> Any:
    """None for an array that is free to go wherever a computation is."""
    return getattr(x, "sharding", None) if getattr(x, "committed", True) else None


def _auto(mesh: Any) -> Any:
    return mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))
