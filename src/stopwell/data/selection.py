"""Which of a table's columns are features, and why each of the others is not."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import pandas as pd

from stopwell.core.candidates import Candidate
from stopwell.core.errors import StopwellError
from stopwell.core.text import format_list
from stopwell.data.columns import COLUMN_TYPES, infer_column_type, parse_column
from stopwell.data.columns.text import UNSPACED_SCRIPT_PATTERN
from stopwell.data.parsing import ValueFormat
from stopwell.data.roles import describe_id_evidence
from stopwell.data.splitting.test_shift import check_category_spellings, describe_unusable_column

MAX_UNCONSOLIDATED_COLUMNS = 300
"""A table with more columns is faster to use once they are copied into one block."""
MIN_ROWS_FOR_ALL_DISTINCT = 20
WORD_SAMPLE_ROWS = 5000

IGNORED = "it is listed under `ignore`"
ALL_DISTINCT = "no value of it recurs, nor any word in one"
CONSTANT = "it has one value throughout"


@dataclass(frozen=True)
class FeatureSelection:
    types: dict[str, str] = field(default_factory=dict)
    """The column type of each feature."""
    train_values: dict[str, pd.Series] = field(default_factory=dict)
    """The parsed values of the features, and of the columns that were dropped because of their values."""
    test_values: dict[str, pd.Series] = field(default_factory=dict)
    dropped_columns: dict[str, str] = field(default_factory=dict)
    """The reason for each column that is not a feature."""
    id_columns: list[str] = field(default_factory=list)
    """The dropped columns that look like ids."""
    inferred_types: dict[str, Candidate[str]] = field(default_factory=dict)
    """The types of the features whose cells also fit another type."""

    def build_table(self, values: dict[str, pd.Series]) -> pd.DataFrame:
        """Return the features among `values`, which is `train_values` or `test_values`."""
        if not self.types:
            reasons = " ".join(self.format_notes()) or "There is only the target."
            raise StopwellError(
                f"no column is left to learn from. {reasons} The setting `types` makes a column a feature."
            )
        columns = {name: values[name].values for name in self.types}
        return pd.DataFrame(columns, copy=len(columns) > MAX_UNCONSOLIDATED_COLUMNS)

    def format_notes(self) -> list[str]:
        names_by_reason = defaultdict(list)
        for name, reason in self.dropped_columns.items():
            names_by_reason[reason].append(name)
        return [f"Not a feature, since {reason}: {format_list(names)}." for reason, names in names_by_reason.items()]


def select_columns(
    table: pd.DataFrame,
    names: list[str],
    value_format: ValueFormat,
    stated_types: dict[str, str],
    id_column: str | None,
) -> FeatureSelection:
    """Parse the columns `names` of the training `table`, and drop those that are ids or constant.

    A column in `stated_types`, or the only one in `names`, is never taken for an id.
    """
    selection = FeatureSelection()
    is_only_column = len(names) == 1
    columns = dict(table.items())
    for name in names:
        column = columns[name]
        inferred_type = infer_column_type(column, value_format, stated_types.get(name))
        type_name = inferred_type.value
        values = parse_column(column, type_name, value_format)
        selection.train_values[name] = values

        type_evidence = inferred_type.evidence
        id_evidence = None
        if name not in stated_types:
            if not is_only_column:
                id_evidence = describe_id_evidence(values, type_name, is_submission_key=name == id_column)
            if not id_evidence and type_name == "category" and _is_mostly_distinct(values, is_only_column):
                if is_only_column:
                    type_name = "text"
                    type_evidence = "its values are mostly distinct"
                elif _has_recurring_word(values):
                    type_name = "text"
                    type_evidence = "its values are mostly distinct, but their words recur"
                elif len(values) >= MIN_ROWS_FOR_ALL_DISTINCT:
                    id_evidence = ALL_DISTINCT

        if id_evidence:
            selection.id_columns.append(name)
            selection.dropped_columns[name] = id_evidence
        elif COLUMN_TYPES[type_name].is_constant(values):
            selection.dropped_columns[name] = CONSTANT
        else:
            selection.types[name] = type_name
            if type_evidence:
                selection.inferred_types[name] = Candidate(type_name, type_evidence)
    return selection


def drop_shifted_columns(
    selection: FeatureSelection, test_table: pd.DataFrame, value_format: ValueFormat, stated_names: Collection[str]
) -> FeatureSelection:
    """Return `selection` with the parsed `test_table`, and without the features that are unusable in that table.

    The columns in `stated_names` have a stated type, and always stay.
    """
    test_values = {}
    reasons = {}
    for name, type_name in selection.types.items():
        column_type = COLUMN_TYPES[type_name]
        train_column = selection.train_values[name]
        test_values[name] = parse_column(test_table[name], type_name, value_format)
        if column_type.encoding == "categories":
            mapped_values = list(value_format.get_column_option(train_column, "value_map") or ())
            check_category_spellings(train_column, test_values[name], mapped_values)
        if name not in stated_names:
            reason = describe_unusable_column(train_column, test_values[name], column_type)
            if reason:
                reasons[name] = reason
    return replace(
        selection,
        types={name: type_name for name, type_name in selection.types.items() if name not in reasons},
        test_values=test_values,
        dropped_columns=selection.dropped_columns | reasons,
        inferred_types={name: candidate for name, candidate in selection.inferred_types.items() if name not in reasons},
    )


def _is_mostly_distinct(values: pd.Series, is_only_column: bool) -> bool:
    return values.nunique() > (0.5 if is_only_column else 0.95) * len(values)


def _has_recurring_word(values: pd.Series) -> bool:
    """Return whether a word is in some of `values` but not in nearly all, as a domain is in email addresses.

    A script without spaces always counts, since its words cannot be separated here.
    """
    cells = values.dropna().iloc[:: len(values) // WORD_SAMPLE_ROWS + 1]
    cell_counts = cells.str.lower().str.findall(r"\w\w+").map(set).explode().value_counts()
    is_recurring = cell_counts.between(max(5, 0.02 * len(cells)), 0.95 * len(cells))
    return bool(is_recurring.any() or cells.str.contains(UNSPACED_SCRIPT_PATTERN).any())
