"""Turn the rows that a caller passes into a table of typed columns."""

from collections.abc import Iterable
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from stopwell.core.errors import StopwellError
from stopwell.data.columns import COLUMN_TYPES, parse_table
from stopwell.data.headers import select_columns
from stopwell.data.parsing import ValueFormat, is_untyped
from stopwell.features.base import RawInputs
from stopwell.records.schema import Schema


def parse_table_inputs(raw: RawInputs, schema: Schema) -> pd.DataFrame:
    """Return the feature columns of `raw`: a DataFrame, a list of rows or of records, or a list of texts."""
    table = to_data_frame(raw, len(schema.columns))
    input_names = [name for name in schema.file_columns if name not in schema.target_columns]
    table = select_columns(table, list(schema.columns), input_names, schema.file_columns)
    value_format = ValueFormat(**schema.notation)
    numeric_names = [
        name for name, type_name in schema.columns.items() if COLUMN_TYPES[type_name].encoding == "numbers"
    ]
    if value_format.columns or any(is_untyped(table[name]) for name in numeric_names):
        value_format = value_format.infer_from(table)
    return parse_table(table, schema.columns, value_format)


def _unwrap_arrays(record: dict[str, object]) -> dict[str, object]:
    """Replace each array in `record` by a list or a scalar. A server passes every value or column as an array."""
    values: dict[str, object] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            values[name] = _unwrap_arrays(value)
        else:
            values[name] = value.tolist() if hasattr(value, "tolist") else value
    return values


def to_data_frame(raw: RawInputs, column_count: int) -> pd.DataFrame:
    if isinstance(raw, pd.DataFrame):
        return raw
    if isinstance(raw, dict):  # columns, or one record
        columns = _unwrap_arrays(raw)
        return pd.DataFrame({name: value if isinstance(value, list) else [value] for name, value in columns.items()})
    first_row = next(iter(raw), [])
    if isinstance(first_row, dict):
        return pd.DataFrame(map(_unwrap_arrays, cast(Iterable[dict[str, object]], raw)))
    if isinstance(raw, str) or (column_count > 1 and np.ndim(cast(ArrayLike, first_row)) == 0):
        raise StopwellError("expected a list of rows, or a DataFrame.")
    return pd.DataFrame(raw.tolist() if isinstance(raw, pd.Series) else raw)
