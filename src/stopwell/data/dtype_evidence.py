"""The settings that a DataFrame's dtypes imply, where its cells alone would be read otherwise."""

from collections.abc import Collection
from itertools import count

import pandas as pd

from stopwell.core.candidates import Candidate
from stopwell.data.columns import list_best_types
from stopwell.data.loading.files import InferredSettings
from stopwell.data.parsing import ValueFormat, to_stripped_strings
from stopwell.data.settings import Dataset
from stopwell.tasks import TASKS

MAX_DISTINCT_FRACTION = 0.5
"""A column with more distinct values may be an id, which a stated type would turn into a feature."""
CATEGORICAL_EVIDENCE = "its dtype is category"
ORDERED_EVIDENCE = "its dtype is an ordered category"
DIGITS_EVIDENCE = "its dtype is string, while other columns are numeric"


def _is_ordered(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and bool(column.cat.ordered)


def _list_categories(column: pd.Series) -> list[str]:
    """Return the categories of `column`, spelled as the reader spells its cells."""
    return to_stripped_strings(column.cat.categories.to_series().astype(object)).dropna().tolist()


def _describe_category_evidence(column: pd.Series, frame: pd.DataFrame) -> str | None:
    """Return why the dtype of `column` marks its values as categories, or None."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return CATEGORICAL_EVIDENCE
    # `read_csv` would have parsed digits as numbers, unless it read every column as a string.
    if pd.api.types.infer_dtype(column) != "string" or frame.select_dtypes("number").columns.empty:
        return None
    cells = column.dropna().drop_duplicates()
    has_recurring_values = 0 < len(cells) <= MAX_DISTINCT_FRACTION * len(column)
    return DIGITS_EVIDENCE if has_recurring_values and cells.str.fullmatch(r"\d+").all() else None


def _map_to_ranks(categories: list[str]) -> dict[str, str]:
    """Return consecutive ranks for `categories`. No rank is itself a category, which `value_map` would map again."""
    for start in count(0, 100):
        ranks = [str(start + index) for index in range(len(categories))]
        if set(ranks).isdisjoint(categories):
            break
    return dict(zip(categories, ranks, strict=True))


def _infer_feature_settings(name: str, frame: pd.DataFrame) -> InferredSettings:
    column = frame[name]
    # As a category, a date would match only its own spelling, and not that of a CSV file of the same rows.
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind in "Mm":
        return {}
    if _is_ordered(column):
        categories = column.cat.categories
        if categories.dtype.kind in "iuf" and categories.is_monotonic_increasing:
            return {}
        ranks = _map_to_ranks(_list_categories(column))
        return {
            ("types", name): Candidate("number", ORDERED_EVIDENCE),
            ("value_map", name): Candidate(ranks, "the rank of each ordered category"),
        }
    evidence = _describe_category_evidence(column, frame)
    if not evidence or column.nunique() > MAX_DISTINCT_FRACTION * len(column):
        return {}
    if set(list_best_types(to_stripped_strings(column), ValueFormat())) <= {"category", "boolean"}:
        return {}
    return {("types", name): Candidate("category", evidence)}


def _infer_target_settings(name: str, frame: pd.DataFrame, dataset: Dataset) -> InferredSettings:
    column = frame[name]
    settings: InferredSettings = {}
    is_ordinal = _is_ordered(column) and column.nunique() > 2 and not dataset.label_map
    if dataset.stated_task is None:
        task = "ordinal" if is_ordinal else "classification"
        evidence = ORDERED_EVIDENCE if is_ordinal else _describe_category_evidence(column, frame)
        has_compatible_metric = dataset.user_metric or dataset.base_metric in (None, *TASKS[task].METRICS)
        if not evidence or not has_compatible_metric:
            return {}
        settings["task",] = Candidate(task, evidence)
    if is_ordinal and dataset.stated_task in (None, "ordinal") and not dataset.order:
        settings["order",] = Candidate(_list_categories(column), "the order of its categories")
    return settings


def infer_dtype_settings(
    frame: pd.DataFrame, dataset: Dataset, targets: list[str], excluded_columns: Collection[str]
) -> InferredSettings:
    """Return the settings that the dtypes of `frame` imply and that `dataset` leaves open.

    `frame` is a result of `flatten_data_frame`. `excluded_columns` are those whose role or type the user has stated.
    """
    settings: InferredSettings = {}
    if len(targets) == 1:
        settings |= _infer_target_settings(targets[0], frame, dataset)
    for name, dtype in frame.dtypes.items():
        if dtype.kind in "OU" and name not in targets and name not in excluded_columns:
            settings |= _infer_feature_settings(name, frame)
    return settings
