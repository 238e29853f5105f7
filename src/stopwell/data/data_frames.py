"""Write a pandas DataFrame as a Parquet file, so that it takes the same route to a model as any other table."""

from collections import Counter
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from stopwell.core.errors import StopwellError
from stopwell.data.parsing import to_stripped_strings
from stopwell.data.readers.tables import DATA_FRAME_METADATA


def list_index_columns(frame: pd.DataFrame) -> list[str]:
    """Return the named levels of the index of `frame`, unless a column has the same name."""
    column_names = set(map(str, frame.columns))
    return [str(name) for name in frame.index.names if name is not None and str(name) not in column_names]


def flatten_data_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a new frame that has strings as column names, `list_index_columns` as columns, and a default index."""
    if isinstance(frame.columns, pd.MultiIndex):
        raise StopwellError(f"its column names have {frame.columns.nlevels} levels. Give each column a single name.")
    names = list(map(str, frame.columns))
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise StopwellError(f"there are two columns named {duplicates[0]}. Rename one.")
    if frame.empty:
        raise StopwellError(f"it is empty: its shape is {frame.shape}.")
    index_columns = list_index_columns(frame)
    levels = [level for level, name in enumerate(frame.index.names) if name is not None and str(name) in index_columns]
    flat = frame.set_axis(names, axis=1)
    if levels:
        flat = flat.reset_index(levels).rename(columns=str)
    return flat.reset_index(drop=True)


def _convert_cell(cell: object) -> object:
    """Return `cell` as a type that Arrow stores and the reader parses."""
    if isinstance(cell, set | frozenset):
        return sorted(map(str, cell))
    if isinstance(cell, Decimal):
        return float(cell)
    return str(cell) if isinstance(cell, Path | pd.Interval) else cell


def _convert_column(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = _convert_column(column.cat.categories.to_series())
        codes = column.cat.codes.to_numpy()
        return categories.take(pa.array(codes, mask=codes < 0))
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype.kind == "c":
        raise StopwellError(f"{column.name} has the dtype {column.dtype}. Give each component a column of its own.")
    if column.dtype == object or isinstance(column.dtype, pd.IntervalDtype):
        # `Series.map` would infer a dtype, and so round large integers that are mixed with missing values.
        column = pd.Series(list(map(_convert_cell, column)), dtype=object)
    try:
        array = pa.array(column, from_pandas=True)
    except pa.ArrowException, OverflowError:  # cells of several types, or integers of more than 64 bits
        return pa.array(to_stripped_strings(column), from_pandas=True)
    if pa.types.is_dictionary(array.type):
        return array.cast(array.type.value_type)
    return array.cast(pa.float64()) if pa.types.is_float16(array.type) else array


def write_data_frame(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame`, a result of `flatten_data_frame`, at `path`. Equal frames give equal bytes."""
    table = pa.table({name: _convert_column(column) for name, column in frame.items()}, metadata=DATA_FRAME_METADATA)
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table.combine_chunks(), path)
