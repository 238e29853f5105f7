"""The regular grid on which the times of a panel lie."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError
from stopwell.core.text import format_count

DAY = 86_400_000_000
"""In microseconds, the unit of a parsed date."""
FIXED_UNITS = {"week": 7 * DAY, "day": DAY, "hour": DAY // 24, "minute": DAY // 1440, "second": DAY // 86_400}
YEAR_DAYS = 364
"""Whole weeks, so that a yearly lag falls on the same weekday."""
MIN_MONTHLY_FRACTION = 0.9


def _to_integers(times: pd.Series) -> np.ndarray:
    if times.hasnans:
        raise StopwellError(f"line {times.isna().idxmax()}: {times.name} is missing, but a forecast needs it.")
    if times.dtype.kind == "M":
        return times.to_numpy("datetime64[us]").view(np.int64)
    if times.dtype.kind not in "fiu" or (times % 1).any():
        raise StopwellError(f"a forecast needs dates or whole numbers as its time, but {times.name} holds neither.")
    return times.to_numpy().astype(np.int64)


def _to_months(microseconds: np.ndarray) -> np.ndarray:
    return microseconds.view("datetime64[us]").astype("datetime64[M]").view(np.int64)


def _from_months(months: np.ndarray) -> np.ndarray:
    return months.view("datetime64[M]").astype("datetime64[us]").view(np.int64)


def _find_mode(values: np.ndarray) -> tuple[int, float]:
    """Return the most frequent of `values`, the smallest on a tie, and its fraction."""
    distinct_values, counts = np.unique(values, return_counts=True)
    return int(distinct_values[counts.argmax()]), counts.max() / len(values)


def _find_month_offset(times: np.ndarray) -> int | None:
    """Return how long after the start of a month nearly all `times` are, which is negative for its last day."""
    months = _to_months(times)
    for shift in (0, 1):
        offset, fraction = _find_mode(times - _from_months(months + shift))
        if fraction >= MIN_MONTHLY_FRACTION and -DAY <= offset < 28 * DAY:
            return offset
    return None


@dataclass(frozen=True)
class Frequency:
    """The time of the index `i` is `anchor + i * step` units, plus `offset` microseconds."""

    unit: Literal["month", "microsecond", "number"]
    step: int
    anchor: int
    offset: int = 0

    @classmethod
    def infer(cls, times: pd.Series) -> Self:
        """Return the grid that most of the parsed `times` lie on. `find_off_grid` gives the others."""
        positions = _to_integers(times)
        distinct_positions = np.unique(positions)
        if len(distinct_positions) < 3:
            raise StopwellError(f"{times.name} has fewer than 3 distinct values, which is too few for a forecast.")
        unit: Literal["month", "microsecond", "number"] = "microsecond" if times.dtype.kind == "M" else "number"
        offset = _find_month_offset(positions) if unit == "microsecond" else None
        if offset is not None:
            unit = "month"
            positions = _to_months(positions - offset)
            distinct_positions = np.unique(positions)
        if unit == "number" and _are_year_months(distinct_positions):
            raise StopwellError(f"{times.name} holds months such as {positions[0]}. Write them as 2024-01.")
        step, _ = _find_mode(np.diff(distinct_positions))
        anchor, _ = _find_mode(positions % step)
        return cls(unit, step, anchor, offset or 0)

    def _round_to_indices(self, positions: np.ndarray) -> np.ndarray:
        units = _to_months(positions - self.offset) if self.unit == "month" else positions
        return (units - self.anchor) // self.step

    def _to_positions(self, indices: np.ndarray) -> np.ndarray:
        units = self.anchor + indices.astype(np.int64) * self.step
        return _from_months(units) + self.offset if self.unit == "month" else units

    def find_off_grid(self, times: pd.Series) -> pd.Series:
        positions = _to_integers(times)
        return pd.Series(self._to_positions(self._round_to_indices(positions)) != positions, times.index)

    def to_indices(self, times: pd.Series | np.ndarray) -> np.ndarray:
        """Return the index of each of `times`: a parsed column, or `Rows.times`. A time off the grid is refused."""
        if isinstance(times, np.ndarray):
            return self._round_to_indices(times)
        indices = self._round_to_indices(_to_integers(times))
        is_off_grid = self.find_off_grid(times)
        if is_off_grid.any():
            index = indices[is_off_grid.argmax()]
            raise StopwellError(
                f"{times.name} {format_time(times[is_off_grid].iloc[0])} is irregular: the times are "
                f"{self.description} apart, and it falls between {self.format_index(index)} and "
                f"{self.format_index(index + 1)}. "
                "Round or aggregate the times to one frequency."
            )
        return indices

    def to_times(self, indices: np.ndarray) -> np.ndarray:
        """Return the time of each of `indices`, as a parsed column holds it."""
        positions = self._to_positions(indices)
        return positions.astype(float) if self.unit == "number" else positions.view("datetime64[us]")

    def format_index(self, index: int) -> str:
        return format_time(pd.Series(self.to_times(np.array([index])))[0])

    @property
    def description(self) -> str:
        """The length of a step."""
        if self.unit != "microsecond":
            return format_count(self.step, "month") if self.unit == "month" else str(self.step)
        name = next((name for name, length in FIXED_UNITS.items() if self.step % length == 0), "microsecond")
        return format_count(self.step // FIXED_UNITS.get(name, 1), name)

    @property
    def seasons(self) -> list[int]:
        """The steps in each of the two shortest of a day, a week and a year that are several whole steps."""
        lengths = {"month": [12], "microsecond": [DAY, 7 * DAY, YEAR_DAYS * DAY], "number": []}[self.unit]
        return [length // self.step for length in lengths if length > self.step and length % self.step == 0][:2]


def _are_year_months(numbers: np.ndarray) -> bool:
    years, months = np.divmod(numbers, 100)
    return bool(years.min() >= 1800 and years.min() < years.max() <= 2200 and 1 <= months.min() <= months.max() <= 12)


def format_time(time: pd.Timestamp | float) -> str:
    return f"{time:.0f}" if isinstance(time, float) else str(time).removesuffix(" 00:00:00")
