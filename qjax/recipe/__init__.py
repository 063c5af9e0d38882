"""Recipes: which layers get which formats."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml

from qjax.errors import RecipeError
from qjax.numerics.checks import check_choice
from qjax.recipe.fields import Number, Section, Whole, one_of, with_known_keys
from qjax.recipe.reading import locate, parse_yaml, read
from qjax.recipe.rules import Format, Rule, Width

__all__ = ["Format", "Recipe", "Rule", "Width"]

_Target = Literal["integer", "xla"]


class Recipe(Section, frozen=True):
    """An ordered list of rules. Each layer follows the first one that matches it."""

    version: Whole = pydantic.Field(default=1, ge=1, le=1)
    target: Annotated[_Target, one_of(_Target)] = "integer"
    range_momentum: Number = pydantic.Field(default=0.99, ge=0, le=1)
    start_step: Whole = pydantic.Field(default=0, ge=0, lt=2**31)
    freeze_step: Whole | None = pydantic.Field(default=None, ge=0, lt=2**31)
    rules: tuple[Rule, ...]

    def __init__(self, /, **fields: Any) -> None:
        """Takes the keys of a recipe's file. A rule may be a dictionary."""
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            problems = map(_describe, error.errors(include_url=False)[:5])
            raise RecipeError("; ".join(problems)) from None

    @pydantic.model_validator(mode="after")
    def _check_target(self) -> Self:
        for index, rule in enumerate(self.rules):
            if self.target == "integer" and (problem := rule.beyond_integer_models()):
                raise ValueError(f"rules[{index}]: {problem}. For XLA, set target: xla.")
            if self.target == "xla" and (problem := rule.beyond_xla()):
                raise ValueError(f"rules[{index}]: {problem}.")
        if self.fits_weights and (self.start_step or self.freeze_step):
            raise ValueError("gptq freezes all ranges at once; drop start_step and freeze_step.")
        return self

    @property
    def has_gptq(self) -> bool:
        return any(rule.weights and rule.weights.method == "gptq" for rule in self.rules)

    @property
    def fits_weights(self) -> bool:
        """Whether calibration changes weights."""
        return self.target == "xla" and self.has_gptq

    @property
    def learns_weight_steps(self) -> bool:
        return any(rule.weights and rule.weights.learned for rule in self.rules)

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Recipe") -> "Recipe":
        """The recipe for a preset name or the path of a YAML file."""
        if isinstance(source, Recipe):
            return source
        if not isinstance(source, str | os.PathLike):
            raise RecipeError(f"Expected a preset name, a path or a Recipe; got {type(source)}.")
        try:
            return _parsed(read(locate(source)))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise RecipeError(f"Recipe {os.fspath(source)!r}: {error}") from None

    def to_yaml(self) -> str:
        """The text of a file from which `load` reads this recipe."""
        fields = {"version": self.version} | self.model_dump(mode="json", exclude_unset=True)
        return yaml.safe_dump(fields, sort_keys=False)

    def rule_for(self, layer: str, kind: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.matches(layer, kind)), None)

    def input_width(self, layer: str, kind: str, first: bool = False) -> Width:
        """How an op of an integer model reads its inputs.

        Few bits in the `first` layers cost much and save little, so a rule for all leaves them 8.
        """
        rule = self.rule_for(layer, kind)
        if rule is None or rule.activations is None:
            return Width()
        spared = first and rule.match == "*" and rule.activations.width.bits < 8
        return Width() if spared else rule.activations.width

    def weight_width(self, layer: str, kind: str) -> Width:
        """The format of a layer's weights in an integer model."""
        if (rule := self.rule_for(layer, kind)) is None:
            raise RecipeError(
                f"No rule matches the layer {layer!r}, and an integer model cannot leave it in "
                'float. End the recipe with a rule that has match: "*".'
            )
        return rule.weights.width if rule.weights else Width()

    def check_all_rules_apply(self, layers: Mapping[str, str]) -> None:
        """Raises if a rule has no effect on a model with these layers, given with their kinds."""
        used = {id(self.rule_for(*layer)) for layer in layers.items()}
        for index, rule in enumerate(self.rules):
            where = f"rules[{index}] (match: {rule.match!r})"
            matching = any(rule.matches(*layer) for layer in layers.items())
            # A rule for all layers, or for all of a kind, is a default that a model may not need.
            if id(rule) in used or (rule.match == "*" and (not matching or rule is self.rules[-1])):
                continue
            if matching:
                raise RecipeError(f"{where} never applies: earlier rules take all of its layers.")
            try:
                check_choice("layer", rule.match, [*layers][:1000])
            except ValueError as error:
                raise RecipeError(f"{where} matches nothing. {error}") from None
            raise RecipeError(f"{where} matches nothing: that layer is a {layers[rule.match]}.")


@functools.lru_cache(64)
def _parsed(data: bytes) -> Recipe:
    """Kept by contents, since `dot_general` loads its recipe in each call and files change."""
    return Recipe(**with_known_keys(Recipe, parse_yaml(data)))


def _describe(error: Any) -> str:
    location: Sequence[str | int] = error["loc"]
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    if location == ("version",):
        return "version: this release reads recipes of version 1."
    message = error["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
    return f"{where.lstrip('.')}: {message}" if where else message
