"""Recipes: which layers get which formats."""

import fnmatch
import os
import pathlib
from collections.abc import Collection, Hashable, Sequence
from typing import Annotated, Any, Literal, get_args

import pydantic
import yaml

from qjax.errors import RecipeError
from qjax.numerics.checks import check_choice

MAX_BYTES = 2**20
MAX_NESTING = 16
_PACKAGE = pathlib.Path(__file__).parent
# A wheel holds the presets inside the package; a checkout holds them beside it.
_PRESETS = next(p for p in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if p.is_dir())


def _one_of(choices: Any) -> pydantic.BeforeValidator:
    def check(value: object) -> object:
        if not isinstance(value, str):
            raise ValueError(f"Expected one of: {', '.join(get_args(choices))}.")
        check_choice("value", value.lower(), get_args(choices))
        return value.lower()

    return pydantic.BeforeValidator(check)


_Target = Literal["integer"]
_WeightFormat = Literal["int2", "int3", "int4", "int5", "int6", "int7", "int8"]
_ActivationFormat = Literal["int8"]


class _Section(pydantic.BaseModel, frozen=True, defer_build=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError(f"Expected a mapping with keys among: {', '.join(cls.model_fields)}.")
        for key in fields:
            check_choice("key", key, cls.model_fields)
        return fields


class Weights(_Section, frozen=True):
    """Symmetric, with one scale for each output channel."""

    format: Annotated[_WeightFormat, _one_of(_WeightFormat)] = "int8"

    @property
    def top_code(self) -> int:
        return 2 ** (int(self.format.removeprefix("int")) - 1) - 1


class Activations(_Section, frozen=True):
    """Asymmetric, with one scale for the tensor."""

    format: Annotated[_ActivationFormat, _one_of(_ActivationFormat)] = "int8"


class Rule(_Section, frozen=True):
    """Formats for the layers whose path matches a shell-style pattern, or lies under one."""

    match: str = "*"
    weights: Weights = pydantic.Field(default_factory=Weights)
    activations: Activations = pydantic.Field(default_factory=Activations)

    def matches(self, layer: str) -> bool:
        path = layer.partition("#")[0]
        return any(fnmatch.fnmatchcase(path, self.match + tail) for tail in ("", "/*"))


class Recipe(_Section, frozen=True):
    """An ordered list of rules. Each layer follows the first one that matches it."""

    version: int = pydantic.Field(1, ge=1, le=1)
    target: Annotated[_Target, _one_of(_Target)] = "integer"
    range_momentum: float = pydantic.Field(0.99, ge=0, le=1)
    rules: tuple[Rule, ...]

    @pydantic.field_validator("range_momentum", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: object) -> object:
        if isinstance(value, bool):  # YAML reads "off" as false, which would pass for 0.
            raise ValueError("Expected a number from 0 to 1.")
        return value

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Recipe") -> "Recipe":
        """The recipe for a preset name or the path of a YAML file."""
        if isinstance(source, Recipe):
            return source
        if not isinstance(source, str | os.PathLike):
            raise RecipeError(f"Expected a preset name, a path or a Recipe; got {type(source)}.")
        path = pathlib.Path(source)
        try:
            if isinstance(source, str) and source == path.stem:
                check_choice(
                    "preset", source.lower(), sorted(p.stem for p in _PRESETS.glob("*.yaml"))
                )
                path = _PRESETS / f"{source.lower()}.yaml"
            return cls.model_validate(_read_yaml(path))
        except pydantic.ValidationError as error:
            problems = "; ".join(map(_describe, error.errors(include_url=False)[:5]))
            raise RecipeError(f"Recipe {os.fspath(source)!r}: {problems}") from None
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise RecipeError(f"Recipe {os.fspath(source)!r}: {error}") from None

    def rule_for(self, layer: str) -> Rule:
        for rule in self.rules:
            if rule.matches(layer):
                return rule
        raise RecipeError(
            f"No rule matches the layer {layer!r}, and an integer model cannot leave it in float. "
            'End the recipe with a rule that has match: "*".'
        )

    def check_all_rules_apply(self, layers: Collection[str]) -> None:
        """Raises if a rule has no effect on a model with these layers."""
        used = {id(self.rule_for(layer)) for layer in layers}
        for index, rule in enumerate(self.rules):
            if id(rule) in used or (rule.match == "*" and index == len(self.rules) - 1):
                continue
            where = f"rules[{index}] (match: {rule.match!r})"
            if any(map(rule.matches, layers)):
                raise RecipeError(f"{where} never applies: earlier rules take all of its layers.")
            try:
                check_choice("layer", rule.match, layers)
            except ValueError as error:
                raise RecipeError(f"{where} matches nothing. {error}") from None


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


def _read_yaml(path: pathlib.Path) -> object:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"The file is larger than {MAX_BYTES} bytes.")
    depth = 0
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise ValueError(f"The file is nested more than {MAX_NESTING} deep.")
    return yaml.load(data, _Loader)


def _describe(error: Any) -> str:
    location: Sequence[str | int] = error["loc"]
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    if location == ("version",):
        return "version: this release reads recipes of version 1."
    message = error["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
    return f"{where.lstrip('.')}: {message}" if where else message
