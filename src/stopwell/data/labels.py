"""A file's labels and weights, and the choice of the task for those labels."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import SettingError, StopwellError
from stopwell.core.text import format_list
from stopwell.data.columns import COLUMN_TYPES, infer_column_type, parse_column
from stopwell.data.columns.base import ColumnSample
from stopwell.data.columns.codes import find_code_evidence
from stopwell.data.parsing import MISSING_MARKERS, ValueFormat, to_stripped_strings
from stopwell.data.settings import Dataset
from stopwell.tasks import TASKS
from stopwell.tasks.inference import infer_task
from stopwell.tasks.label_sets import SEPARATORS, choose_separator, list_separator_candidates

MISSING_LABEL_MARKERS = ("?", "nan", "null", "n/a", "#n/a", "<na>")
"""`NA` and `None` are not among them: those may be classes, except in a numeric column."""
MAX_MISSING_LABEL_FRACTION = 0.05
"""If more rows have the label `NA`, it may be a class that lacks some measurement."""
MISSING_LABEL_SIGNIFICANCE = 0.001


def _map_labels(column: pd.Series, label_map: dict[str, str]) -> pd.Series:
    """Apply `label_map`. Its key `""` maps empty cells, unless all are empty as in a test file without labels."""
    cells = to_stripped_strings(column)
    mapped = cells.replace(label_map)
    return mapped.fillna(label_map[""]) if "" in label_map and cells.notna().any() else mapped


def _find_annotation_rows(table: pd.DataFrame, targets: list[str]) -> pd.Series:
    """Return which rows of `table` are a spreadsheet's totals at its end, or hold nothing but marks such as `-`."""
    lines = table.index
    for name in sorted(table.columns, key=lambda name: name not in targets):
        if lines.empty:
            break
        lines = lines[to_stripped_strings(table.loc[lines, name]).fillna("").str.lower().isin(MISSING_MARKERS)]
    is_annotation = pd.Series(table.index.isin(lines), table.index)
    if table.size and re.fullmatch(r"(?i)\s*(grand )?(totals?|sum):?\s*", str(table.iloc[-1, 0])):
        is_annotation.iloc[-1] = True
    return is_annotation


class LabelColumn:
    """A column of labels by line, which implements the tasks' protocol `TargetColumn`."""

    def __init__(
        self,
        column: pd.Series,
        value_format: ValueFormat,
        label_map: dict[str, str] | None = None,
        has_typed_cells: bool = False,
        order: Sequence[str] = (),
    ) -> None:
        """`has_typed_cells` is whether the file declares which cells are text, and `order` the dataset's setting."""
        self.name = str(column.name)
        self.mapped_labels = list((label_map or {}).values())
        self._column = _map_labels(column, label_map) if label_map else column
        self._value_format = value_format
        self._is_empty_unknown: pd.Series | bool = False
        """The rows in which an empty cell is an unknown label, and cannot mean no."""
        sample = ColumnSample(self._column, value_format)
        self.is_numeric = bool(COLUMN_TYPES["number"].find_evidence(sample) and not find_code_evidence(sample))
        self.is_text = has_typed_cells and column.dtype.kind in "OU" and infer_dtype(column) != "boolean"
        """Booleans with a missing value have the dtype object too."""
        if self.is_numeric:
            infer_column_type(self._column, value_format, "number")  # records the column's format in `value_format`
        self.parts: Sequence[LabelColumn] = [self]
        self.order = list(order)
        self.separator: str | None = None
        self.features: dict[str, pd.Series] = {}
        """The parsed features of the same rows, if they are available."""

    @classmethod
    def from_table(
        cls,
        table: pd.DataFrame,
        names: list[str],
        value_format: ValueFormat,
        label_map: dict[str, str] | None = None,
        has_typed_cells: bool = False,
        order: Sequence[str] = (),
    ) -> Self:
        """Return the first of the columns `names`, with all of them as its `parts`. One that `table` lacks is empty."""
        is_annotation = _find_annotation_rows(table, names)
        parts = []
        for name in names:
            column = table[name] if name in table else pd.Series(None, table.index, "str", name)
            part = cls(column, value_format, label_map, has_typed_cells, order)
            part._is_empty_unknown = is_annotation if name in table else True
            parts.append(part)
        combined = copy(parts[0])
        combined.parts = parts
        return combined

    @cached_property
    def is_unknown(self) -> pd.Series:
        is_marked = to_stripped_strings(self._column).isin(["?", *self._value_format.missing])
        return (is_marked | self._is_empty_unknown) & self.cells.isna()

    @cached_property
    def cells(self) -> pd.Series:
        cells = to_stripped_strings(self._column)
        markers = MISSING_MARKERS if self.is_numeric else MISSING_LABEL_MARKERS
        is_unlabeled = cells.str.lower().isin([*markers, *map(str.lower, self._value_format.missing)])
        return cells.mask(is_unlabeled & ~cells.isin(self.mapped_labels))

    def parse_numbers(self) -> pd.Series:
        return parse_column(self._column, "number", self._value_format)


def _check_label_count(column: LabelColumn, min_count: int) -> None:
    labels = column.cells.dropna().unique()
    if len(labels) >= min_count:
        return
    if not len(labels):
        raise SettingError(f"{column.name} holds no labels.", "target")
    message = f"{column.name} holds only {format_list(labels)}"
    if column.cells.hasnans:
        message += " and empty cells. If those are a class, map '' to its label with the setting `label_map`"
    raise SettingError(f"{message}.", "target")


def infer_missing_marker(column: LabelColumn, numeric_columns: Iterable[pd.Series]) -> Candidate[str] | None:
    """Return `NA` if it marks a missing label, as in a file from R, or None if it is a class or does not occur.

    Raises `AmbiguityError` if `NA` marks gaps in `numeric_columns`, but nothing connects those with the labels.
    """
    is_marked = column.cells == "NA"
    if not is_marked.any() or "NA" in column.mapped_labels:
        return None
    candidates: list[Candidate[str]] = [Candidate("a class", f"{is_marked.sum():,} rows have it")]
    has_marked_number = pd.Series(False, is_marked.index)
    for numbers in numeric_columns:
        is_missing = to_stripped_strings(numbers) == "NA"
        has_marked_number |= is_missing
        if is_missing.any():
            candidates.append(Candidate("a missing label", f"it marks missing numbers in {numbers.name}"))
    if len(candidates) == 1:
        return None
    from scipy.stats import hypergeom

    shared_count = (is_marked & has_marked_number).sum()
    p_value = hypergeom.sf(shared_count - 1, len(is_marked), has_marked_number.sum(), is_marked.sum())
    if is_marked.mean() <= MAX_MISSING_LABEL_FRACTION and p_value < MISSING_LABEL_SIGNIFICANCE:
        return Candidate("NA", f"few rows have NA as their {column.name}, and those often have it among numbers too")
    hint = "List it under the setting `missing`, or map it to itself with `label_map`."
    choose_candidate(candidates, f"NA in {column.name}", hint)
    return None


def choose_task(
    column: LabelColumn, sample: Sequence[LabelColumn], dataset: Dataset, is_comma_decimal: bool
) -> dict[str, Candidate[str]]:
    """Return the `task` for `column` and, if its cells list labels, their `label_separator`: as stated, or inferred.

    `sample` are the answer columns of the sample submission.
    """
    is_multi_target = len(column.parts) > 1
    for part in column.parts:
        _check_label_count(part, 1 if is_multi_target else 2)
    if is_multi_target and dataset.label_separator:
        raise SettingError("this is for one target column that lists labels, not for several.", "label_separator")
    separators = []
    if not is_multi_target and not dataset.label_separator and dataset.stated_task in (None, "multilabel"):
        is_comma_taken = is_comma_decimal and column.is_numeric and not dataset.stated_task
        characters = SEPARATORS.replace(",", "") if is_comma_taken else SEPARATORS
        separators = list_separator_candidates(column.cells, characters, column.is_numeric)

    name = dataset.stated_task
    if name is None:
        task = infer_task(column, sample, separators, dataset.base_metric)
    elif not is_multi_target:
        task = Candidate(name, "")
    elif multi_target_name := TASKS[name].MULTI_TARGET_TASK:
        task = Candidate(multi_target_name, "")
    else:
        raise SettingError(f"the task {name} has one target. Give each a dataset of its own.", "target")
    if task.value != "multilabel" or is_multi_target:
        return {"task": task}
    if dataset.label_separator:
        return {"task": task, "label_separator": Candidate(dataset.label_separator, "")}
    return {"task": task, "label_separator": choose_separator(separators, column.cells)}


def read_weights(column: pd.Series, value_format: ValueFormat) -> np.ndarray:
    weights = parse_column(column, "number", value_format)
    is_invalid = ~(weights >= 0)  # true for a missing value too
    if is_invalid.any():
        line = is_invalid.idxmax()
        cell = to_stripped_strings(column).fillna("empty")[line]
        raise StopwellError(f"line {line}: {column.name} is {cell}, but a weight is a number of 0 or more.")
    if not weights.any():
        raise StopwellError(f"{column.name} is 0 throughout, so no row would count.")
    return weights.to_numpy()
