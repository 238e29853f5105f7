"""The names of a column's classes, their Python type, and the submission columns that they match."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from stopwell.core.errors import SettingError, StopwellError
from stopwell.core.names import match_names
from stopwell.core.string_normalization import compute_value_keys
from stopwell.core.text import format_list
from stopwell.tasks.interfaces.labels import TargetColumn

if TYPE_CHECKING:
    import pandas as pd

MAX_CLASSES = 1000


class LabelType(NamedTuple):
    pattern: str
    parse: Callable[[str], str | float]


LABEL_TYPES = {
    "whole": LabelType(r"0|-?[1-9]\d{0,18}", int),
    "number": LabelType(r"-?(0|[1-9]\d{0,14})(\.\d+)?", float),
    "truth": LabelType(r"(?i)true|false", lambda name: name.lower() == "true"),
    "text": LabelType(r"(?s).*", str),
}
"""By the stored `Schema.label_type`."""


def find_classes(column: TargetColumn) -> tuple[list[str], list[str]]:
    """Return the sorted classes of `column`, and notes for the user."""
    import pandas as pd

    spellings = pd.Series(column.cells.value_counts().index, dtype="str")
    if len(spellings) > MAX_CLASSES:
        raise SettingError(
            f"{column.name} has {len(spellings):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check the target, or set the task to regression.",
            "target",
        )
    # A class takes its most frequent spelling, but the values of `label_map` are never merged.
    keys = compute_value_keys(spellings).mask(spellings.isin(column.mapped_labels), "=" + spellings)
    is_variant = keys.duplicated()
    notes = []
    if is_variant.any():
        notes.append(f"Labels that are read as their commoner spelling: {format_list(spellings[is_variant])}.")
    names = spellings[~is_variant]
    _reject_punctuation_variants(names, column)
    numbers = pd.to_numeric(names, errors="coerce")
    classes = sorted(names) if numbers.isna().any() else names[numbers.sort_values(kind="stable").index].tolist()
    if len(classes) < 2:
        raise SettingError(f"{column.name} holds only {classes[0]}.", "target")
    return classes, notes


def _reject_punctuation_variants(names: pd.Series, column: TargetColumn) -> None:
    """Raise if two of `names` differ only by trailing punctuation, which may or may not be a typing error."""
    lowercase_names = names.str.lower()
    stripped_names = lowercase_names.str.replace(r"(\pL{3})[.,;!]+$", r"\1", regex=True)
    variants = names[stripped_names.duplicated() & ~lowercase_names.duplicated() & ~names.isin(column.mapped_labels)]
    if len(variants):
        variant = variants.iloc[0]
        raise StopwellError(
            f"line {(column.cells == variant).idxmax()}: {column.name} {variant!r} differs from another label only "
            "by trailing punctuation. Map it to that label, or to itself, with the setting `label_map`."
        )


def infer_label_type(classes: list[str]) -> str:
    """Return the first key of `LABEL_TYPES` whose pattern matches all `classes`."""
    return next(
        key
        for key, label_type in LABEL_TYPES.items()
        if all(re.fullmatch(label_type.pattern, name) for name in classes)
    )


def match_class_columns(column_names: list[str], classes: list[str]) -> list[str]:
    """Return the class of each of a sample submission's `column_names`. They may share a prefix, as in `Status_C`."""
    for prefix_length in range(min(map(len, column_names))):
        matches = match_names([name[prefix_length:] for name in column_names], classes)
        is_shared_prefix = len({name[:prefix_length] for name in column_names}) == 1
        if is_shared_prefix and len(set(matches.values())) == len(column_names) == len(classes):
            return list(matches.values())
    raise StopwellError(
        f"its columns {format_list(column_names)} should be one for each of the classes {format_list(classes)}."
    )
