"""How a dataset's rows form series, and which of them each backtest holds out."""

from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject
from stopwell.data.composite_keys import describe_key, hash_key
from stopwell.data.forecasting.frequency import Frequency
from stopwell.records.schema import Schema

MAX_PANEL_CELLS = 50_000_000
"""Of series times steps. A history is a dense matrix."""


@dataclass(frozen=True)
class Panel:
    """`Schema.forecast` stores these fields."""

    series: list[str]
    """The columns that name a series. Without any, all rows are one series."""
    time: str
    horizon: int
    frequency: Frequency
    seasons: list[int]
    """In steps, the shortest first. Seasonal naive repeats the first."""
    window_count: int
    """The number of backtest windows, each of `horizon` steps, that end the training file."""

    @classmethod
    def from_schema(cls, schema: Schema) -> Self | None:
        fields = schema.forecast
        if not fields:
            return None
        arguments: JsonObject = fields | {"frequency": Frequency(**fields["frequency"])}
        return cls(**arguments)

    def to_fields(self) -> JsonObject:
        return asdict(self)

    @property
    def key_columns(self) -> list[str]:
        return [*self.series, self.time]

    def hash_series(self, table: pd.DataFrame) -> np.ndarray:
        return hash_key(table, dict.fromkeys(self.series, "category"))

    def locate_rows(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the hash of the series and the index of the time of each row of the parsed `table`."""
        return self.hash_series(table), self.frequency.to_indices(table[self.time])

    def format_keys(self, table: pd.DataFrame) -> list[list[str]]:
        """Return the cells of each of `key_columns` of the parsed `table`."""
        times = table[self.time]
        time_cells = times.astype("int64" if times.dtype.kind == "f" else times.dtype).astype("str")
        return [*(table[name].fillna("").tolist() for name in self.series), time_cells.tolist()]

    def check_unique(self, table: pd.DataFrame) -> None:
        """Raise if two rows of the parsed `table`, which is indexed by line, have the same series and time."""
        series, indices = self.locate_rows(table)
        positions = pd.DataFrame({"series": series, "index": indices})
        is_repeated = positions.duplicated().to_numpy()
        if is_repeated.any():
            row = is_repeated.argmax()
            first_row = ((series == series[row]) & (indices == indices[row])).argmax()
            raise StopwellError(
                f"lines {table.index[first_row]} and {table.index[row]} both have "
                f"{describe_key(table.iloc[[row]], self.key_columns, table.index[row])}, but a series has one value "
                "at each time. Aggregate such rows, or add the column that tells them apart to the setting `series`."
            )

    def assign_windows(self, times: np.ndarray) -> np.ndarray:
        """Return the backtest window of each of `times`, from 0, or -1 before the first. The last ends at their end."""
        indices = self.frequency.to_indices(times)
        return np.maximum(-1, self.window_count - 1 - (indices.max() - indices) // self.horizon)


def check_panel_size(series_count: int, step_count: int) -> None:
    if series_count * step_count > MAX_PANEL_CELLS:
        raise StopwellError(
            f"{series_count:,} series over {step_count:,} steps exceed the limit of {MAX_PANEL_CELLS:,} values. "
            "Check the earliest and the latest time, or leave out the oldest rows."
        )
