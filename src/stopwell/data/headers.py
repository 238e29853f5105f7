"""Select a table's columns by name, or by position if it has no header."""

from collections.abc import Iterable

import pandas as pd

from stopwell.core.errors import StopwellError
from stopwell.core.names import match_names
from stopwell.core.text import format_list


def has_header(table: pd.DataFrame) -> bool:
    return any(isinstance(name, str) for name in table.columns)


def name_unnamed_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the columns `column1`, `column2` and so on, if it has no header."""
    return table if has_header(table) else table.rename(columns=lambda index: f"column{index + 1}")


def align_column_names(table: pd.DataFrame, names: Iterable[str], layouts: Iterable[list[str]]) -> pd.DataFrame:
    """Return `table` with its columns spelled as in `names`.

    A table without a header takes its names from the first of `layouts` that has its number of columns.
    """
    if has_header(table):
        matches = match_names(names, table.columns)
        return table.rename(columns={actual: expected for expected, actual in matches.items()})
    layouts = [layout for layout in layouts if layout]
    for layout in layouts:
        if len(layout) == table.shape[1]:
            return table.set_axis(layout, axis=1)
    raise StopwellError(f"a row needs {len(layouts[0])} values, {format_list(layouts[0])}, but has {table.shape[1]}.")


def select_columns(table: pd.DataFrame, names: list[str], *layouts: list[str]) -> pd.DataFrame:
    """Return the columns `names` of `table`. Without a header, its columns are `names` or one of `layouts`."""
    table = align_column_names(table, names, [names, *layouts])
    if missing := [name for name in names if name not in table.columns]:
        raise StopwellError(f"the rows lack {format_list(missing)}. Their columns are: {format_list(table.columns)}.")
    return table[names]
