"""One module per column type. No code outside this package branches on the type of a column."""

import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.data.columns.base import ColumnSample, Strength
from stopwell.data.columns.base import ColumnType as ColumnType
from stopwell.data.columns.big_integer import BigInteger
from stopwell.data.columns.boolean import Boolean
from stopwell.data.columns.category import Category
from stopwell.data.columns.date import Date
from stopwell.data.columns.image import Image
from stopwell.data.columns.number import Number
from stopwell.data.columns.photo import Photo
from stopwell.data.columns.text import Text
from stopwell.data.columns.time import Time
from stopwell.data.parsing import ValueFormat, to_stripped_strings

COLUMN_TYPES: dict[str, ColumnType] = {
    "image": Image(),
    "photo": Photo(),
    "date": Date(),
    "long": BigInteger(),
    "number": Number(),
    "boolean": Boolean(),
    "time": Time(),
    "text": Text(),
    "category": Category(),
}


def _apply_value_map(column: pd.Series, value_format: ValueFormat) -> pd.Series:
    value_map = value_format.get_column_option(column, "value_map")
    if not value_map:
        return column
    cells = to_stripped_strings(column)
    return cells.replace(value_map) if cells.isin(value_map).any() else column


def _list_candidates(sample: ColumnSample) -> list[Candidate[str]]:
    evidence_by_type = {name: column_type.find_evidence(sample) for name, column_type in COLUMN_TYPES.items()}
    return [
        Candidate(name, evidence.description, (evidence.strength,))
        for name, evidence in evidence_by_type.items()
        if evidence
    ]


def list_best_types(column: pd.Series, value_format: ValueFormat) -> list[str]:
    """Return the names of the types with the strongest evidence, for a caller that can break a tie itself."""
    candidates = _list_candidates(ColumnSample(_apply_value_map(column, value_format), value_format))
    top_rank = max(candidate.rank for candidate in candidates)
    return [candidate.value for candidate in candidates if candidate.rank == top_rank]


def infer_column_type(column: pd.Series, value_format: ValueFormat, type_name: str | None = None) -> Candidate[str]:
    """Return the type of a training column, which is `type_name` if the user has set one. A tie is refused.

    The result has evidence only if the cells also have the form of another type. The options that the type infers from
    the cells, such as a unit, are added to `value_format.columns`.
    """
    sample = ColumnSample(_apply_value_map(column, value_format), value_format)
    evidence = ""
    if type_name is None:
        candidates = _list_candidates(sample)
        winner = choose_candidate(candidates, f"the type of {column.name}", "Choose with the setting `types`.")
        assert winner is not None  # a category fits any cells
        type_name = winner.value
        if sum(candidate.rank >= (Strength.FORM,) for candidate in candidates) > 1:
            evidence = winner.evidence
    if options := COLUMN_TYPES[type_name].infer_format(sample):
        name = str(column.name)
        value_format.columns[name] = value_format.columns.get(name, {}) | options
    return Candidate(type_name, evidence)


def parse_column(column: pd.Series, type_name: str, value_format: ValueFormat) -> pd.Series:
    values = COLUMN_TYPES[type_name].parse(_apply_value_map(column, value_format), value_format)
    return values if values.name == column.name else values.rename(column.name)


def parse_table(table: pd.DataFrame, type_names: dict[str, str], value_format: ValueFormat) -> pd.DataFrame:
    """Return the columns of `table` that are keys of `type_names`, parsed and indexed from 0."""
    if not table.index.is_unique:
        table = table.reset_index(drop=True)
    columns = {name: parse_column(table[name], type_name, value_format) for name, type_name in type_names.items()}
    return pd.DataFrame(columns, table.index, copy=False).reset_index(drop=True)
