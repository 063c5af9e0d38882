"""How the keys and values of a recipe are checked, wherever they stand."""

from typing import Annotated, Any, get_args

import pydantic

from qjax.numerics.checks import check_choice


def one_of(choices: Any) -> pydantic.BeforeValidator:
    """Takes a Literal or a collection. Letter case does not matter."""
    names = get_args(choices) or tuple(choices)

    def check(value: object) -> object:
        if not isinstance(value, str):
            raise ValueError(f"Expected one of: {', '.join(names)}.")
        check_choice("value", value.lower(), names)
        return value.lower()

    return pydantic.BeforeValidator(check)


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):  # YAML reads "off" as false, which would pass for 0.
        raise ValueError("Expected a number.")
    return value


Number = Annotated[float, pydantic.BeforeValidator(_no_boolean)]
Whole = Annotated[int, pydantic.BeforeValidator(_no_boolean)]


class Section(pydantic.BaseModel, frozen=True, defer_build=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, fields: object) -> object:
        return with_known_keys(cls, fields)


def with_known_keys(section: type[Section], fields: object) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise ValueError(f"Expected a mapping with keys among: {', '.join(section.model_fields)}.")
    for key in fields:
        check_choice("key", key, section.model_fields)
    return fields
