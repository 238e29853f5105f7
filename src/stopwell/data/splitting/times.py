"""The time of each row, and the invariant that validation comes after training."""

import numpy as np
import pandas as pd

from stopwell.core.errors import SettingError, StopwellError
from stopwell.data.columns import COLUMN_TYPES, infer_column_type, list_best_types, parse_column
from stopwell.data.parsing import ValueFormat

MAX_UNTIMED_FRACTION = 0.1


def _convert_to_integers(values: pd.Series) -> np.ndarray:
    if values.dtype.kind in "Mm":
        return values.to_numpy().view(np.int64)  # the column types parse to microseconds
    numbers = pd.to_numeric(values).to_numpy()
    if (numbers % 1).any():
        numbers = (numbers * 1e6).round()
    if np.abs(numbers).max() >= 2**63:
        raise SettingError(f"{values.name} goes up to {values.max()}, which is too large for a time.", "time")
    return numbers.astype(np.int64)


def read_times(column: pd.Series, value_format: ValueFormat) -> np.ndarray:
    """Return `column` as int64: microseconds for dates and times, whole numbers as they are, others times 1e6.

    A few rows without a value count as the earliest, and so stay in training.
    """
    ordered_types = (name for name in list_best_types(column, value_format) if COLUMN_TYPES[name].encoding == "numbers")
    type_name = infer_column_type(column, value_format, next(ordered_types, "date")).value
    values = parse_column(column, type_name, value_format)
    is_untimed = values.isna()
    if is_untimed.mean() > MAX_UNTIMED_FRACTION:
        raise StopwellError(f"line {is_untimed.idxmax()}: {column.name} is missing, but a split by time needs it.")
    known_times = _convert_to_integers(values.dropna())
    times = np.full(len(values), known_times.min() - 1)
    times[~is_untimed.to_numpy()] = known_times
    return times


def check_time_order(train_times: np.ndarray | None, held_out_times: np.ndarray | None, setting: str) -> None:
    """Raise an error at `setting` unless every one of `held_out_times` is later than all `train_times`."""
    if train_times is None or held_out_times is None:
        return
    if early_count := int((held_out_times <= train_times.max()).sum()):
        raise SettingError(
            f"{early_count:,} held-out rows are not later than every training row, which `time` requires.", setting
        )
