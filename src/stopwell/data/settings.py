"""A dataset's section of params.yaml."""

import codecs
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from stopwell.core.errors import SettingError, format_unknown_choice, prefix_error_path
from stopwell.core.files import JsonObject
from stopwell.core.settings import Count, Seed, Settings, Text, validate_choice
from stopwell.metrics.registry import MACRO_ALIASES, is_user_metric, normalize_metric_name, resolve_metric_alias
from stopwell.tasks import TASK_METRICS, TASKS

ProperFraction = Annotated[float, Field(gt=0, lt=1)]

SOURCE_MODALITIES = {
    "digits": "image",
    "iris": "table",
    "mnist": "image",
    "kaggle-digits": "image",
    "fashion-mnist": "image",
    "newsgroups": "text",
}
SOURCES_WITHOUT_TEST_SPLIT = ("digits", "iris")
FILE_KEYS = ("train", "labels", "test", "test_labels", "sample", "images", "test_images")
JOIN_KEY_PREFIX = "join."
"""With its index, it names a side table among the files of a dataset."""
SPLIT_KEYS = ("valid", "rows", "seed")
BUILTIN_SOURCE_KEYS = (
    "source",
    "test",
    "metric",
    "metric_mode",
    "metric_reads",
    "balance",
    "submit",
    "tolerance",
    *SPLIT_KEYS,
)


def _parse_separator(setting: str | None) -> str | None:
    character = setting and {"tab": "\t", "\\t": "\t", "space": " "}.get(setting.lower(), setting)
    if character is not None and (len(character.encode()) != 1 or character in '"\r\n'):
        raise SettingError(f"a separator is one ASCII character, tab or space, not {setting!r}.")
    return character


def list_file_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the path of each file or directory in a dataset's `settings`, by key."""
    files = {key: settings[key] for key in FILE_KEYS if isinstance(settings.get(key), str)}
    return files | {f"{JOIN_KEY_PREFIX}{index}": join["file"] for index, join in enumerate(settings.get("join", ()))}


def replace_file_settings(settings: JsonObject, files: Mapping[str, object]) -> JsonObject:
    """Return a dataset's `settings` with the paths `files`, which has keys as `list_file_settings` gives them."""
    replaced = settings | {key: path for key, path in files.items() if key in FILE_KEYS}
    if "join" in settings:
        replaced["join"] = [
            join | {"file": files.get(f"{JOIN_KEY_PREFIX}{index}", join["file"])}
            for index, join in enumerate(settings["join"])
        ]
    return replaced


class Join(Settings):
    file: str
    key: list[Text] = []
    """The columns that both files have, and that identify a row of `file`. By default they are inferred."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthands(cls, values: object) -> object:
        """Accept a path alone, and one column as `key`."""
        if isinstance(values, dict) and isinstance(values.get("key"), str):
            return values | {"key": [values["key"]]}
        return {"file": values} if isinstance(values, str) else values


class ReadOptions(Settings):
    """The stated format of a file. The reader infers whatever is not set."""

    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    skip: int | None = Field(default=None, ge=0)
    header: bool | None = None
    quotes: bool = True
    encoding: str | None = None
    missing: list[Text] = []
    day_first: bool | None = None
    first_year: int | None = Field(default=None, ge=1000, le=9900)
    sheet: Text | None = None

    _check_separator = field_validator("separator")(_parse_separator)

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise SettingError(f"unknown encoding {name!r}. Try utf-8, cp1252, cp1251 or shift_jis.") from None


class Dataset(Settings):
    source: Literal["digits", "iris", "mnist", "kaggle-digits", "fashion-mnist", "newsgroups"] | None = None
    train: str | None = None
    test: ProperFraction | str | None = None
    """A file or directory, or the fraction of all rows to hold out: 0.2 by default."""
    sample: str | None = None
    labels: str | None = None
    """The file that labels ``train``, where that is a flat directory or an array."""
    test_labels: str | None = None

    images: str | None = None
    """The directory or archive of the image files that a table's cells name."""
    test_images: str | None = None
    """The same for the test table, where its files are not under ``images``."""
    join: list[Join] = []
    target: Text | list[Text] | None = None
    order: list[Text] = []
    """The ordered classes, if they are not numbers, from the lowest to the highest."""
    label_separator: str | None = None
    """The character between the labels that one cell lists. It implies the task multilabel."""
    weight: Text | None = None
    """The column of sample weights."""
    id: Text | None = None
    id_format: str | None = None
    """A template such as ``{Store}_{Date}``, from which the column ``id`` is composed."""
    key: list[Text] = []
    """The columns that identify a row, if no id does."""
    positive: Text | None = None
    ignore: list[Text] = []
    types: dict[Text, str] = {}
    label_map: dict[Text, Text] = {}
    value_map: dict[Text, dict[Text, Text]] = {}
    image_shape: list[Count] | None = Field(default=None, min_length=2, max_length=3)
    read: ReadOptions = ReadOptions()
    read_test: ReadOptions = ReadOptions()

    task: str | None = None
    metric: str | None = None
    metric_mode: Literal["min", "max"] | None = None
    metric_reads: Literal["probabilities", "labels"] | None = None
    balance: bool | None = None

    valid: ProperFraction = 0.1
    """The fraction of the rows outside the test split that is held out for validation."""
    group: Text | None = None
    time: Text | None = None
    series: list[Text] = []
    """The columns that name a series of a forecast."""
    horizon: Count | None = None
    """The number of steps to forecast: by default, as many as the test file reaches ahead."""
    seasons: list[Count] = []
    """The lengths of a forecast's seasons in steps: by default, those of its frequency."""
    rows: Count | None = None
    """Use only this many rows for train and valid together."""
    seed: Seed = 0
    submit: str | None = Field(default=None, exclude=True)
    """The experiment or blend to submit. No stage but the report reads it."""
    tolerance: float | None = Field(default=None, gt=0, le=1, exclude=True)
    """The fraction of the baseline's gain over a constant prediction whose loss is material. No stage reads it."""

    @field_validator("test", mode="wrap")
    @classmethod
    def _validate_test(cls, value: object, handler: ValidatorFunctionWrapHandler) -> object:
        is_fraction = isinstance(value, float) and 0 < value < 1
        if value is not None and not isinstance(value, str) and not is_fraction:
            raise SettingError(f"this must be a file, or a fraction between 0 and 1, not {value!r}.")
        return handler(value)

    @model_validator(mode="before")
    @classmethod
    def _validate_raw_values(cls, values: object) -> object:
        """Check `metric` before its alias is resolved, and unwrap a list of one target."""
        if not isinstance(values, dict):
            return values
        if values.get("positive") is not None and re.search("(?i)macro|balanced", str(values.get("metric"))):
            raise SettingError("this is a mean over both classes, but `positive` names one. Remove either.", "metric")
        targets = values.get("target")
        if not isinstance(targets, list):
            return values
        if not targets or len(set(map(str, targets))) < len(targets):
            raise SettingError("name one column or more, each once.", "target")
        return values | {"target": targets[0]} if len(targets) == 1 else values

    @field_validator("join", "series", "seasons", mode="before")
    @classmethod
    def _wrap_single_item(cls, value: object) -> object:
        return value if isinstance(value, list) else [value]

    _check_label_separator = field_validator("label_separator")(_parse_separator)

    @field_validator("task")
    @classmethod
    def _validate_task(cls, name: str | None) -> str | None:
        return name and validate_choice("task", re.sub(r"[-_ ]", "", name), TASKS)

    @field_validator("metric")
    @classmethod
    def _validate_metric(cls, name: str | None) -> str | None:
        if name is None or is_user_metric(name):
            return name
        canonical_name = resolve_metric_alias(name)
        if canonical_name not in TASK_METRICS:
            raise SettingError(format_unknown_choice("metric", name, [*TASK_METRICS, "module:function"]))
        # A macro alias is kept, since it also says that no class is the positive one.
        normalized_name = normalize_metric_name(name)
        return normalized_name if normalized_name in MACRO_ALIASES else canonical_name

    @model_validator(mode="after")
    def _check_source_keys(self) -> Self:
        if (self.source is None) == (self.train is None):
            raise SettingError("give either `train`, a file or directory, or `source`, a built-in dataset's name.")
        if self.source:
            for key in self.model_dump(exclude_defaults=True):
                if key not in BUILTIN_SOURCE_KEYS:
                    raise SettingError("this is for your own files, which `train` names in place of `source`.", key)
            if self.test is not None and self.source not in SOURCES_WITHOUT_TEST_SPLIT:
                raise SettingError(f"{self.source} keeps its publisher's test split, so remove this key.", "test")
            if isinstance(self.test, str):
                raise SettingError(f"for {self.source} this must be a fraction between 0 and 1.", "test")
        for key in ("sample", "test_labels", "test_images"):
            if getattr(self, key) and not isinstance(self.test, str):
                raise SettingError("this needs a test file to go with it. Name one as `test`.", key)
        return self

    @model_validator(mode="after")
    def _check_dependent_keys(self) -> Self:
        if self.user_metric and not self.metric_mode:
            raise SettingError("say whether your metric should fall or rise, with metric_mode: min or max.", "metric")
        for key in ("metric_mode", "metric_reads"):
            if getattr(self, key) and not self.user_metric:
                raise SettingError("this has an effect only with a custom metric, given as module:function.", key)
        for column, mapping in self.value_map.items():
            for value in mapping.values():
                if mapping.get(value, value) != value:
                    message = f"{value!r} is on both sides. Map each value directly to its final one."
                    raise SettingError(message, "value_map", column)
        if self.order and self.task not in (None, "ordinal"):
            raise SettingError("this has an effect only with task: ordinal.", "order")
        if self.label_separator and self.stated_task != "multilabel":
            raise SettingError("this has an effect only with task: multilabel.", "label_separator")
        if self.image_shape and self.image_shape[2:] not in ([], [1], [3]):
            raise SettingError("this is [height, width] or [height, width, channels], with 1 or 3.", "image_shape")
        return self

    @model_validator(mode="after")
    def _check_forecast_keys(self) -> Self:
        if not self.is_forecast:
            if self.seasons:
                raise SettingError("this has an effect only in a forecast, which `horizon` sets up.", "seasons")
            return self
        if self.task not in (None, "regression", "forecast") or self.order or self.label_separator:
            raise SettingError("a forecast predicts one number, so remove this, or `series` and `horizon`.", "task")
        for key in ("group", "rows", "valid"):
            if getattr(self, key) != Dataset.model_fields[key].default:
                raise SettingError("a forecast is validated on its latest `horizon` steps, so remove this.", key)
        if isinstance(self.test, float):
            raise SettingError("a forecast's test rows are a file, or else the next `horizon` steps.", "test")
        if self.weight and self.metric == "mase":
            raise SettingError("mase already weights each series by its scale, so remove either.", "weight")
        return self

    def validate_column_types(self) -> dict[str, str]:
        """Return `types`, normalised. A field validator would make `stopwell diff` import pandas."""
        from stopwell.data.columns import COLUMN_TYPES

        with prefix_error_path("types"):
            return {name: validate_choice("type", type_name, COLUMN_TYPES) for name, type_name in self.types.items()}

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target or []

    @property
    def is_forecast(self) -> bool:
        has_forecast_metric = self.metric in ("wape", "mase")
        return bool(self.horizon or self.series or self.task == "forecast" or has_forecast_metric)

    @property
    def stated_task(self) -> str | None:
        """`task`, or the one that `horizon`, `order` or `label_separator` implies."""
        if self.is_forecast:
            return "forecast"
        if self.task or self.order:
            return self.task or "ordinal"
        return "multilabel" if self.label_separator else None

    @property
    def base_metric(self) -> str | None:
        """`metric` under the name that results use: `f1` for `macro_f1`."""
        return self.metric and MACRO_ALIASES.get(self.metric, self.metric)

    @property
    def user_metric(self) -> str | None:
        return self.metric if self.metric and is_user_metric(self.metric) else None

    @property
    def files(self) -> dict[str, str]:
        """The user's files and directories, by key."""
        return list_file_settings(self.model_dump(include={*FILE_KEYS, "join"}))

    def replace_settings(self, settings: JsonObject) -> Self:
        return self.model_validate(self.model_dump(exclude_unset=True) | settings)

    @property
    def test_read_options(self) -> ReadOptions:
        return self.read.model_copy(update=self.read_test.model_dump(exclude_defaults=True))
