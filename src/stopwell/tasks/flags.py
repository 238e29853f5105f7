"""Flag columns: target columns that each hold a boolean for one label."""

from typing import TYPE_CHECKING

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.tasks.interfaces.labels import UNLABELED, TargetColumn

if TYPE_CHECKING:
    import pandas as pd

FLAG_VALUES = dict.fromkeys(("0", "false", "no", "n", "f"), 0)
FLAG_VALUES |= dict.fromkeys(("1", "true", "yes", "y", "t"), 1)
TICKS = ("x", "✓", "✔")
"""They mean yes only in a column with no other value: beside a check mark, `x` means no."""


def _map_flags(column: TargetColumn) -> pd.Series:
    """Return 1 or 0 for each cell of `column`, or NaN if it is empty or no flag."""
    cells = column.cells.str.lower().str.replace(r"[.,]0+$", "", regex=True)
    if cells.nunique() == 1:
        return cells.map(FLAG_VALUES | dict.fromkeys(TICKS, 1))
    return cells.map(FLAG_VALUES)


def is_flag_column(column: TargetColumn) -> bool:
    return bool((_map_flags(column).notna() | column.cells.isna()).all())


def is_tick_column(column: TargetColumn) -> bool:
    """Return whether `column` has empty cells and no explicit 0, so that an empty cell stands for 0."""
    return bool((column.cells.isna() & ~column.is_unknown).any() and not (_map_flags(column) == 0).any())


def read_flags(column: TargetColumn, is_empty_zero: bool) -> np.ndarray:
    """Return 1, 0 or `UNLABELED` for each row of `column`."""
    flags = _map_flags(column)
    is_invalid = flags.isna() & column.cells.notna()
    if is_invalid.any():
        line = is_invalid.idxmax()
        raise StopwellError(f"line {line}: {column.name} is {column.cells[line]!r}, which is neither 0 nor 1.")
    if is_empty_zero:
        flags = flags.mask(flags.isna() & ~column.is_unknown, 0)
    return flags.fillna(UNLABELED).to_numpy(np.int8)
