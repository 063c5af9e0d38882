"""Finding and reading a recipe's YAML, within limits."""

import functools
import os
import pathlib
from collections.abc import Hashable
from typing import Any

import yaml

from qjax.numerics.checks import check_choice

MAX_BYTES = 2**20
MAX_NESTING = 16
_PACKAGE = pathlib.Path(__file__).parents[1]
# A wheel holds the presets inside the package; a checkout holds them beside it.
_PRESETS = next(p for p in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if p.is_dir())


def locate(source: str | os.PathLike[str]) -> pathlib.Path:
    """A bare name is a preset. Anything else is a path."""
    path = pathlib.Path(source)
    if not isinstance(source, str) or source != path.stem:
        return path
    check_choice("preset", source.lower(), _presets())
    return _presets()[source.lower()]


@functools.cache
def _presets() -> dict[str, pathlib.Path]:
    return dict(sorted((file.stem, file) for file in _PRESETS.glob("*.yaml")))


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise ValueError(
                    f"The key {key.value!r} on line {key.start_mark.line + 1} is repeated."
                )
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merges of merges would otherwise double at each step.
        node.value = list({id(key): (key, value) for key, value in node.value}.values())


def read(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"The file is larger than {MAX_BYTES} bytes.")
    return data


def parse_yaml(data: bytes) -> object:
    depth = 0
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise ValueError(f"The file is nested more than {MAX_NESTING} deep.")
    return yaml.load(data, _Loader)
