"""A sweep's section of params.yaml."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from stopwell.core.errors import SettingError
from stopwell.core.nested_keys import flatten_keys, override_values
from stopwell.core.settings import Count, Seed, Settings, format_validation_error
from stopwell.training.settings import Experiment

DEFAULT_TRIALS = 40
MAX_TRIALS = 1000
MAX_CHECKED_COMBINATIONS = 64
UNSEARCHABLE_KEYS = {
    **dict.fromkeys(("dataset", "folds"), "trials must be scored on the same rows"),
    **dict.fromkeys(("seed", "seeds"), "a search would only pick out luck"),
    "refit": "it leaves the validation score as it is",
}
"""The keys that a sweep refuses, each with the reason."""

type Choices = list[Any]
"""The values to try for one key, which may have any type that params.yaml allows."""


class Range(Settings):
    low: int | float
    high: int | float
    log: bool = False

    @field_validator("low", "high", mode="before")
    @classmethod
    def _check_number(cls, raw_value: object) -> int | float:
        if isinstance(raw_value, bool) or not isinstance(raw_value, int | float) or not math.isfinite(raw_value):
            raise SettingError(f"this must be a number, not {raw_value!r}.")
        return raw_value

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise SettingError(f"this must be below high, {self.high:g}.", "low")
        if self.log and self.low <= 0:
            raise SettingError("a log scale must start above 0.", "low")
        return self


def _parse_dimension(key: str, raw_value: object) -> Range | Choices:
    if reason := UNSEARCHABLE_KEYS.get(key):
        raise SettingError(f"this cannot be searched, since {reason}.", key)
    if isinstance(raw_value, list) and raw_value:
        return [choice for index, choice in enumerate(raw_value) if choice not in raw_value[:index]]
    if not isinstance(raw_value, dict):
        raise SettingError(f"give a list of choices, or a range such as {{low: 1, high: 9}}, not {raw_value!r}.", key)
    try:
        return Range.model_validate(raw_value)
    except ValidationError as error:
        keys, message = format_validation_error(error.errors()[0])
        raise SettingError(message, key, *keys) from None


def _find_setting_error(raw_experiment: Mapping[str, object], overrides: Mapping[str, object]) -> str | None:
    """Return the first validation message of `raw_experiment` with `overrides`, or None if it is valid."""
    try:
        Experiment.model_validate(override_values(raw_experiment, overrides))
    except ValidationError as error:
        return format_validation_error(error.errors()[0])[1]
    return None


class Sweep(Settings):
    space: dict[str, Range | Choices] = Field(min_length=1)
    """The dimensions to search, by dotted key."""
    search: Literal["optuna", "grid"] = "optuna"
    trials: Count | None = Field(default=None, le=MAX_TRIALS)
    prune: bool = True
    seed: Seed = 0

    @field_validator("space", mode="before")
    @classmethod
    def _parse_space(cls, raw_space: object) -> object:
        if not isinstance(raw_space, dict):
            return raw_space
        space = flatten_keys(raw_space, lambda _, value: not value or not value.keys().isdisjoint(Range.model_fields))
        if nested_keys := [key for key in space for outer_key in space if key.startswith(f"{outer_key}.")]:
            raise SettingError("this lies inside a section that is searched as a whole.", nested_keys[0])
        return {key: _parse_dimension(key, value) for key, value in space.items()}

    @model_validator(mode="after")
    def _check_grid_size(self) -> Self:
        for key, dimension in self.space.items():
            if self.search == "grid" and isinstance(dimension, Range):
                raise SettingError("a grid takes a list of values, not a range.", "space", key)
        if self.trial_count > MAX_TRIALS:
            raise SettingError(
                f"this grid has {self.trial_count:,} points. Set `trials` to {MAX_TRIALS:,} or fewer.", "space"
            )
        return self

    @property
    def combination_count(self) -> float:
        """It is infinite if a dimension is a range."""
        return math.prod(math.inf if isinstance(values, Range) else len(values) for values in self.space.values())

    @property
    def trial_count(self) -> int:
        """The current settings get one more trial if a search of the whole space would miss them."""
        default_count = math.inf if self.search == "grid" else DEFAULT_TRIALS
        return int(min(self.combination_count, self.trials or default_count))

    def iterate_variants(self, raw_experiment: Mapping[str, object]) -> Iterator[Experiment]:
        """Yield the experiment with each single choice, or each range's lower bound, that is valid by itself."""
        for key, dimension in self.space.items():
            values = [dimension.low] if isinstance(dimension, Range) else dimension
            for value in values:
                with suppress(ValidationError):
                    yield Experiment.model_validate(override_values(raw_experiment, {key: value}))

    def check_experiment(self, raw_experiment: Mapping[str, object]) -> None:
        """Raise unless each value is valid alone or with some values of the other keys, as `momentum` with `sgd`."""
        candidates = {
            key: [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
            for key, dimension in self.space.items()
        }
        for key, values in candidates.items():
            for value in values:
                message = _find_setting_error(raw_experiment, {key: value})
                if message is None:
                    continue
                combinations = islice(product(*(candidates | {key: [value]}).values()), MAX_CHECKED_COMBINATIONS)
                overrides = (dict(zip(candidates, combination, strict=True)) for combination in combinations)
                if all(_find_setting_error(raw_experiment, override) is not None for override in overrides):
                    raise SettingError(message, "space", key)
