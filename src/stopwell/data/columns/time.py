"""Times of day, and durations in the same notation."""

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError
from stopwell.core.names import split_words
from stopwell.data.columns.base import DTYPE_EVIDENCE, ColumnSample, ColumnType, Evidence, Strength
from stopwell.data.parsing import ValueFormat, get_distinct_values, map_parsed_values
from stopwell.records.schema import Schema

TIME_PATTERN = (
    r"(?i)^(?:(\d+) days?,? )?(\d{1,3})[:h]([0-5]\d)(?::([0-5]\d))?([.,]\d+)?\s*(?:([ap])\.? ?m\.?|z|h|uhr)?$"
)
"""Its groups are the days, the hours, the minutes, the seconds, their fraction, and the `a` or `p` of AM or PM."""
TIME_WORDS = frozenset({"time", "clock", "hour", "duration", "start", "end", "arrival", "departure", "pace", "length"})
MIN_TIME_FRACTION = 0.9
SECONDS_PER_DAY = 86_400


class Time(ColumnType):
    title = "Times of day"
    encoding = "numbers"
    is_temporal = True

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        if not sample.is_untyped:
            return DTYPE_EVIDENCE if sample.column.dtype.kind == "m" else None
        if sample.plain_numbers is not None or not sample.cells.str.match(TIME_PATTERN).mean() >= MIN_TIME_FRACTION:
            return None
        if set(split_words(sample.column.name)[-1:]) & TIME_WORDS:  # the last word: `half_time_score` is a score
            return Evidence("its name and its cells are those of a time", Strength.NAME)
        return Evidence("its cells have the form of a time")

    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        if column.dtype.kind == "m":
            return column.astype("timedelta64[us]")
        cells = get_distinct_values(column, value_format)
        fields = cells.str.extract(TIME_PATTERN)
        days, hours, minutes, seconds = (fields[index].astype(float) for index in range(4))
        fraction = fields[4].str.replace(",", ".").astype(float)
        meridiem = fields[5].str.lower()

        is_ambiguous = seconds.isna() & (hours > 24)
        if seconds.notna().any() and is_ambiguous.any():
            line = is_ambiguous.idxmax()
            raise StopwellError(
                f"line {line}: {column.name} {cells[line]!r} could be hours or minutes. "
                "Write it as hours:minutes:seconds."
            )
        hours = hours.where(meridiem.isna(), hours % 12 + 12 * (meridiem == "p")) + 24 * days.fillna(0)
        # Two fields with a fraction, as in 1:23.45, are minutes and seconds.
        scale = np.where(seconds.isna() & fraction.notna(), 1, 60)
        total_seconds = (60 * hours + minutes) * scale + seconds.fillna(0) + fraction.fillna(0)
        values = pd.to_timedelta(total_seconds, "s").astype("timedelta64[us]")
        return map_parsed_values(column, cells, values, "a time of day")

    def to_numbers(self, values: pd.Series) -> list[np.ndarray]:
        """Return the seconds, and their sine and cosine over a day, which are continuous at midnight."""
        seconds = values.dt.total_seconds().to_numpy(float)
        angle = 2 * np.pi * seconds / SECONDS_PER_DAY
        return [seconds, np.sin(angle), np.cos(angle)]

    def format_value(self, cell: pd.Series, schema: Schema) -> str:
        return str(cell.iloc[0]).removeprefix("0 days ")
