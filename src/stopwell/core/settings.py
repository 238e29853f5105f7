"""The base of every section of params.yaml."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stopwell.core.errors import SettingError, format_unknown_choice

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
"""A name or a cell from the user's data, which YAML may have read as a number or a boolean."""


def _get_literal_choices(annotation: object) -> tuple[str, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return next((get_args(part) for part in get_args(annotation) if get_origin(part) is Literal), ())


def validate_choice(subject: str, value: str, choices: Collection[str]) -> str:
    """Return `value` in lower case, or raise `SettingError` if that is not among `choices`."""
    if value.lower() not in choices:
        raise SettingError(format_unknown_choice(subject, value, choices))
    return value.lower()


class Settings(BaseModel):
    """A typed, frozen section that refuses unknown keys, and accepts a literal choice in any letter case."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys_and_choices(cls, section: object) -> object:
        if section is None:  # YAML reads an empty section as null.
            return {}
        if not isinstance(section, dict):
            return section
        normalized = dict(section)
        for key, value in section.items():
            if key not in cls.model_fields:
                raise SettingError(format_unknown_choice("key", key, cls.model_fields), key)
            annotation = cls.model_fields[key].annotation
            choices = _get_literal_choices(annotation)
            if not choices or value is None:
                continue
            is_list = get_origin(annotation) is list
            items = value if is_list and isinstance(value, list) else [value]
            for item in items:
                if str(item).lower() not in choices:
                    raise SettingError(format_unknown_choice(key, item, choices), key)
            normalized[key] = [item.lower() for item in items] if is_list else value.lower()
        return normalized


def format_validation_error(detail: ErrorDetails) -> tuple[tuple[str | int, ...], str]:
    """Return the keys that lead to one of pydantic's errors, and its message."""
    keys = detail["loc"]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        return (*keys, *cause.path), str(cause)
    if detail["type"] == "missing":
        return keys[:-1], f"the key {keys[-1]!r} is missing."
    if detail["type"] in ("model_type", "dict_type"):
        return keys, f"expected `key: value` lines here, not {detail['input']!r}."
    if detail["type"] == "list_type":
        return keys, f"expected a list such as [a, b], not {detail['input']!r}."
    if detail["type"] == "too_short":
        return keys, "this needs at least one entry."
    return keys, f"{detail['msg'].replace('Input should', 'this must')}, not {detail['input']!r}."
