"""Writing packed weights, one tensor at a time."""

import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from qjax.files import streaming, write_atomically
from qjax.files.packed.description import PARTS, VERSION, Description, Entry, MatrixEntry, Probe
from qjax.kernels.weights import layouts
from qjax.kernels.weights.matrix import Matrix
from qjax.recipe import Recipe
from qjax.serving import placement
from qjax.serving.weight import PackedWeight


def write(
    path: pathlib.Path,
    recipe: Recipe,
    values: Iterable[tuple[str, Any]],
    ranges: Mapping[str, Any],
    converted: Iterable[str] = (),
    probe: Probe | None = None,
) -> None:
    """Holds one of `values` at a time. Each process must call it, and the first one writes."""
    description = Description(
        version=VERSION,
        recipe=recipe.model_dump(mode="json", exclude_unset=True),
        variables={},
        ranges=(*ranges,),
        crc32={},
        converted=(*sorted(converted),),
        probe=probe,
    )
    entries = description.variables
    with streaming.writer(path.resolve().parent) as file:

        def add(name: str, x: Any) -> None:
            if x is not None:
                file.add(name, x := _on_host(x))
                description.note(name, x)

        for name, x in values:
            if isinstance(x, PackedWeight):
                matrices = [*map(_as_in_files, x.matrices)]
                entries[name] = _entry(x, matrices)
                add(name, x.values)
                for index, m in enumerate(matrices):
                    for part in PARTS:
                        add(f"{name}:{index}:{part}", getattr(m, part))
            elif isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                entries[name] = Entry(shape=x.shape, random_key=str(jax.random.key_impl(x)))
                add(name, jax.random.key_data(x))
            else:
                entries[name] = Entry(shape=np.shape(x))
                add(name, x)
        for name, x in ranges.items():
            add(f"{name}:range", x)
        if jax.process_index() == 0:
            write_atomically({path: file.chunks(description.to_metadata())})


def _entry(weight: PackedWeight, matrices: list[Matrix]) -> Entry:
    described = tuple(
        MatrixEntry(
            **form._asdict(), format=m.format, inputs=m.inputs, group=m.group, per_word=m.per_word
        )
        for form, m in zip(weight.forms, matrices, strict=True)
    )
    return Entry(shape=weight.shape, dtype=weight.dtype.name, path=weight.path, matrices=described)


def _as_in_files(m: Matrix) -> Matrix:
    if not m.by_output:
        return m
    with placement.automatic(getattr(m.data, "sharding", None)):
        return layouts.in_words(jax.tree.map(placement.left_to_xla, m))


def _on_host(x: Any) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
