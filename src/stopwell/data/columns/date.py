"""Dates of the years 1 to 9999, with or without a time. Those with a time zone are converted to UTC."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError
from stopwell.core.names import split_words
from stopwell.data.columns.base import DTYPE_EVIDENCE, ColumnSample, ColumnType, Evidence, Strength
from stopwell.data.parsing import (
    YEAR_LAST_PATTERN,
    ColumnOptions,
    ValueFormat,
    detect_day_first,
    get_distinct_values,
    map_parsed_values,
)
from stopwell.records.schema import Schema

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY_AND_MONTH = rf"\d\d?[-/.]\d\d?[-/.]|{_DAY}[ .-]*{_MONTH}[ ,-]*|{_MONTH} {_DAY},? "
_DATE_FORMS = (
    r"\d{4}[-/.年]\d\d?[-/.月]\d\d?日?",
    rf"(?:{_DAY_AND_MONTH})(?:\d\d){{1,2}}",
    rf"\d{{4}}-(?:0[1-9]|1[0-2])|{_MONTH}[ -]\d{{4}}",
)
DATE_PATTERN = rf"(?i){_WEEKDAY}(?:{'|'.join(_DATE_FORMS)})(?:[T ,]+\d\d?:.*)?"
SHORT_YEAR_PATTERN = rf"(?i)^({_WEEKDAY}(?:{_DAY_AND_MONTH}))(\d\d)([T ,].*|)$"
"""A date with a two-digit year. Its groups are the text before the year, the year, and the text after it."""
COMPACT_DATE_PATTERN = r"^([12]\d{3})(0[1-9]|1[0-2])([0-3]\d)$"
DATE_COLUMN_NAME = re.compile(
    r"(?<!candi)(?<!man)(?<!vali)(?<!to )(dates?\b|\bdate)|timestamp|"
    r"\b(dob|fecha|birthday|born|joined|created|updated|modified|registered|hired|signup|expir\w+|deadline)\b|"
    r"datum\b|ed (at|on)$|日"
)
MIN_DATE_FRACTION = 0.9
MAX_RECENT_YEAR = 35
"""Two-digit years up to this one are in the 2000s. It is fixed, so that results do not depend on the current date."""
MIN_YEAR_GAP = 5
"""A shorter run of unused two-digit years does not show where their range begins."""


class _SerialFormat(NamedTuple):
    """A way to write a date as the number of time units since `origin`."""

    typical_range: tuple[float, float]
    days_per_unit: float
    origin: str


SPREADSHEET_DAYS = _SerialFormat((1e4, 8e4), 1, "1899-12-30")
UNIX_SECONDS = _SerialFormat((3e8, 4e9), 1 / 86_400, "1970-01-01")
UNIX_MILLISECONDS = _SerialFormat((3e11, 4e12), 1 / 86_400_000, "1970-01-01")
SERIAL_FORMATS = (SPREADSHEET_DAYS, UNIX_SECONDS, UNIX_MILLISECONDS)
MAX_SERIAL_DAYS = 3e6


class Date(ColumnType):
    title = "Dates"
    encoding = "numbers"
    is_temporal = True
    has_epoch_days = True

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        """Match numbers too if the column is named like a date: spreadsheet days, Unix time, or 20240131."""
        if sample.column.dtype.kind == "M":
            return DTYPE_EVIDENCE
        if DATE_COLUMN_NAME.search(" ".join(split_words(sample.column.name))) and not sample.cells.empty:
            cells = sample.cells
            serials = _parse_serials(cells)
            is_serial = sum(serials.between(*serial_format.typical_range) for serial_format in SERIAL_FORMATS) > 0
            is_date = is_serial | cells.str.match(COMPACT_DATE_PATTERN) | cells.str.fullmatch(DATE_PATTERN)
            if is_date.mean() < MIN_DATE_FRACTION or (serials < 0).any():
                return None
            return Evidence("its name and the range of its values are those of a date", Strength.NAME)
        if sample.plain_numbers is not None or not sample.is_untyped:
            return None
        has_date_form = sample.cells.str.fullmatch(DATE_PATTERN).mean() >= MIN_DATE_FRACTION
        return Evidence("its cells have the form of a date") if has_date_form else None

    def infer_format(self, sample: ColumnSample) -> ColumnOptions:
        if sample.plain_numbers is not None:
            return {"counts": True}
        if sample.value_format.first_year or not sample.is_untyped or not sample.contains_pattern(SHORT_YEAR_PATTERN):
            return {}
        return {"first_year": _infer_first_year(get_distinct_values(sample.column, sample.value_format))}

    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        if column.dtype.kind == "M":
            return _drop_time_zone(pd.to_datetime(column, utc=True))
        cells = get_distinct_values(column, value_format)
        first_year = value_format.first_year or value_format.get_column_option(column, "first_year")
        strings = cells.str.replace(f"(?i)^{_WEEKDAY}", "", regex=True)
        strings = _move_year_first(_expand_short_years(strings, first_year), value_format)

        serials = _parse_serials(strings)
        if not value_format.get_column_option(column, "counts"):
            # As a spreadsheet day, the year 2024 would be a date in 1905.
            serials = serials.where(serials >= SPREADSHEET_DAYS.typical_range[0])
        dates = pd.Series(_convert_serials(serials.to_numpy()), cells.index)
        with warnings.catch_warnings(action="ignore"):
            for date_format in ("ISO8601", None, "mixed"):  # from the fastest to the most lenient
                unparsed = strings[dates.isna() & serials.isna()]
                if date_format != "ISO8601":  # a lenient parser would take a month above 12 for the day
                    unparsed = unparsed[~unparsed.str.match(r"\d{4}-(1[3-9]|[2-9]\d)")]
                parsed = pd.to_datetime(unparsed, errors="coerce", format=date_format, utc=True)
                dates = dates.fillna(_drop_time_zone(parsed))
        return map_parsed_values(column, cells, dates, "a date")

    def to_numbers(self, values: pd.Series) -> list[np.ndarray]:
        """Return the days since 1970, the day of the year, of the month and of the week, and the hour."""
        epoch_days = (values.to_numpy() - np.datetime64(0, "us")) / np.timedelta64(1, "D")
        dates = values.dt
        fields = (dates.day_of_year, dates.day, dates.day_of_week, dates.hour)
        return [epoch_days, *(field.to_numpy(float) for field in fields)]

    def format_value(self, cell: pd.Series, schema: Schema) -> str:
        return str(cell.iloc[0]).removesuffix(" 00:00:00")


def _drop_time_zone(dates: pd.Series) -> pd.Series:
    return dates.dt.tz_localize(None).astype("datetime64[us]")


def _parse_serials(cells: pd.Series) -> pd.Series:
    """Return the numbers among `cells` as floats, and NaN for the others."""
    return cells.where(cells.str.fullmatch(r"-?\d+([.,]\d+)?")).str.replace(",", ".").astype(float)


def _convert_serials(serials: np.ndarray) -> np.ndarray:
    """Return `serials` as dates, to the millisecond. Each takes the last format that it is large enough for."""
    dates = np.full(len(serials), np.datetime64("NaT", "us"))
    for serial_format in SERIAL_FORMATS:
        min_serial = 0 if serial_format is SPREADSHEET_DAYS else serial_format.typical_range[0]
        days = serials * serial_format.days_per_unit
        mask = (serials >= min_serial) & (days < MAX_SERIAL_DAYS)
        dates[mask] = np.datetime64(serial_format.origin) + np.round(days[mask] * 86_400_000).astype("timedelta64[ms]")
    return dates


def _extract_short_years(cells: pd.Series) -> pd.Series:
    return cells[cells.str.match(SHORT_YEAR_PATTERN)].str.replace(SHORT_YEAR_PATTERN, r"\2", regex=True).astype(int)


def _check_year_position(cells: pd.Series) -> None:
    """Refuse dates such as 24-01-13 if their last field runs through the days of a month, and their first does not."""
    fields = cells.str.extract(r"^(\d\d)[-/.](\d\d?)[-/.](\d\d)\b").dropna().astype(int)
    if fields.empty:
        return
    first, middle, last = (fields[index] for index in range(3))
    candidates = [Candidate("last", "that is the usual order")]
    if middle.max() <= 12 and last.between(1, 31).all() and last.max() >= 28 and last.nunique() > 2 * first.nunique():
        candidates.append(Candidate("first", f"the last field runs from {last.min()} to {last.max()}, like a day"))
    hint = "If it is last, set `first_year`. If it is first, write it with four digits."
    choose_candidate(candidates, f"the position of the year in {cells.name} {cells[fields.index[0]]!r}", hint)


def _infer_first_year(cells: pd.Series) -> int:
    """Return the start of the 100-year window for the two-digit years in `cells`.

    Modulo 100, the window starts in the middle of the widest gap between the years. The years on both sides of that gap
    determine the century.
    """
    _check_year_position(cells)
    short_years = _extract_short_years(cells)
    years = np.unique(short_years)
    gaps = np.diff(years, prepend=years[-1] - 100)
    gap = int(gaps.max())
    earliest = int(years[gaps.argmax()])
    latest = int(years[gaps.argmax() - 1])
    if gap >= MIN_YEAR_GAP and earliest <= latest <= MAX_RECENT_YEAR:
        return 2000 + earliest - gap // 2
    if gap >= MIN_YEAR_GAP and (earliest > latest or (earliest > MAX_RECENT_YEAR and latest >= 70)):
        return 1900 + earliest - gap // 2
    line = short_years.idxmax()
    raise StopwellError(
        f"line {line}: {cells.name} {cells[line]!r} could be in either century. "
        "Name the earliest year that two digits can mean with the setting `first_year`."
    )


def _expand_short_years(cells: pd.Series, first_year: int | None) -> pd.Series:
    """Return `cells` with each two-digit year as one of the 100 years from `first_year`, which is inferred if None."""
    short_years = _extract_short_years(cells)
    if short_years.empty:
        return cells
    first_year = first_year or _infer_first_year(cells)
    years = first_year + (short_years - first_year) % 100
    dates = cells[short_years.index]
    prefixes = dates.str.replace(SHORT_YEAR_PATTERN, r"\1", regex=True)
    suffixes = dates.str.replace(SHORT_YEAR_PATTERN, r"\3", regex=True)
    return (prefixes + years.astype("str") + suffixes).reindex(cells.index).fillna(cells)


def _move_year_first(cells: pd.Series, value_format: ValueFormat) -> pd.Series:
    """Return `cells` with each all-numeric date as year-month-day."""
    is_year_last = cells.str.match(YEAR_LAST_PATTERN)
    if is_year_last.any():
        day_first = detect_day_first(cells)
        if day_first is None:
            day_first = value_format.day_first
        if day_first is None:
            line = is_year_last.idxmax()
            raise StopwellError(
                f"line {line}: {cells.name} {cells[line]!r} could begin with the day or with the month. "
                "Choose with the setting `day_first`."
            )
        replacement = r"\3-\2-\1" if day_first else r"\3-\1-\2"
        cells = cells.str.replace(r"^(\d\d?)[./-](\d\d?)[./-](\d{4}),?", replacement, regex=True)
    for pattern in (COMPACT_DATE_PATTERN, r"^(\d{4})年(\d\d?)月(\d\d?)日?"):
        cells = cells.str.replace(pattern, r"\1-\2-\3", regex=True)
    return cells
