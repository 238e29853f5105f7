"""A column's cells as strings, and the format in which a file writes its numbers and dates."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self, TypedDict, overload

import numpy as np
import pandas as pd
import pyarrow as pa

from stopwell.core.errors import StopwellError

MISSING_MARKERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "nat", "-", "--", "—", "–", "?", ".")
"""Missing values among numbers, booleans and dates. In a category or a text, such a string may be a real value."""

# Keys of `DataFrame.attrs` that the readers set.
TYPED_ATTR = "typed"
"""Whether the file stores a type for each column, as Parquet does."""
SEMICOLONS_ATTR = "semicolons"
"""Whether semicolons separate the cells."""
LAYOUT_ATTR = "layout"
"""The read options that were inferred and differ from a plain CSV file's, by the name of the setting."""

MAX_SAMPLE_CELLS = 30_000
YEAR_LAST_PATTERN = r"^(\d{1,2})([./-])(\d{1,2})[./-]\d{2,4}\b"
CURRENCY_PATTERN = r"(?:[A-Z]{1,2})?\p{Sc}|^(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|Rs\.?|Rp\.?)\s*"
AMBIGUOUS_DOT_PATTERN = r"[-+]?[1-9]\d{0,2}\.\d{3}"
"""A number whose dot could mark decimals or thousands."""

_FULLWIDTH_TO_ASCII = dict(zip(range(0xFF01, 0xFF5F), range(0x21, 0x7F), strict=True))
"""NFKC would also turn the superscript of `5²` into a digit."""
_SYMBOL_PATTERN = f"{CURRENCY_PATTERN}|[%\\s\u00a0\u202f'’]"
_UNAMBIGUOUS_NUMBER_TEMPLATE = (
    r"[-+]?(\d{4,}#\d+|0?#\d+|\d+#(\d{1,2}|\d{4,})|\d+#\d+[eE][-+]?\d+|\d{1,3}(@\d{3})+#\d+|\d{1,3}(@\d{3}){2,})"
)
"""A number that is valid only if `#` is the decimal mark and `@` the thousands mark."""


class ColumnOptions(TypedDict, total=False):
    """The options of one column: the user's `value_map`, and what its type inferred from the training rows."""

    value_map: dict[str, str]
    unit: str
    counts: bool
    """Whether the dates are numbers, such as spreadsheet serial days or Unix time."""
    first_year: int


@dataclass(frozen=True)
class ValueFormat:
    """How a file writes its values. Evidence in the cells takes precedence; these fields resolve what is ambiguous.

    A model stores it in `Schema.notation`, under the names of the fields.
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: list[str] = field(default_factory=list)
    first_year: int | None = None
    """The earliest year that two digits can mean."""
    semicolons: bool = False
    """Whether semicolons separate the cells, as is usual in locales where a dot marks thousands."""
    columns: dict[str, ColumnOptions] = field(default_factory=dict)

    @overload
    def get_column_option(self, column: pd.Series, key: Literal["value_map"]) -> dict[str, str] | None: ...
    @overload
    def get_column_option(self, column: pd.Series, key: Literal["unit"]) -> str | None: ...
    @overload
    def get_column_option(self, column: pd.Series, key: Literal["counts", "first_year"]) -> int | None: ...
    def get_column_option(self, column: pd.Series, key: str) -> object:
        return self.columns.get(str(column.name), {}).get(key)

    def infer_from(self, table: pd.DataFrame) -> Self:
        """Return a copy with the `decimal` and `day_first` that the first rows of `table` prove.

        All columns are pooled, so that the numbers and dates of one disambiguate those of another.
        """
        head = table.iloc[: MAX_SAMPLE_CELLS // max(1, table.shape[1]) + 1]
        columns = [column for _, column in head.items() if is_untyped(column) and not is_file_column(column)]
        chunks = [chunk for column in columns for chunk in to_arrow_strings(column).chunks]
        cells = pd.Series(pa.chunked_array(chunks, pa.large_string()).unique().drop_null(), dtype="str").str.strip()

        numerals = strip_number_symbols(cells)
        decimal = detect_decimal_mark(numerals) or self.decimal
        if not decimal and numerals.str.fullmatch(AMBIGUOUS_DOT_PATTERN).any():
            values_by_column = [get_distinct_values(column, self) for column in columns]
            if any(has_dots_for_thousands(strip_number_symbols(values)) for values in values_by_column):
                decimal = ","
            elif not any(find_ambiguous_dots(values, self).any() for values in values_by_column):
                decimal = "."
        day_first = detect_day_first(cells)
        return replace(self, decimal=decimal, day_first=self.day_first if day_first is None else day_first)


def is_untyped(column: pd.Series) -> bool:
    """Return whether `column` holds strings or objects, as every column of a CSV file does before it is parsed."""
    return column.dtype.kind in "OU"


def is_file_column(column: pd.Series) -> bool:
    """Return whether `column` holds files, as their bytes or as `Path` objects."""
    return column.dtype == object and isinstance(next(iter(column.dropna()), None), bytes | Path)


def is_image_column(column: pd.Series) -> bool:
    return isinstance(getattr(column.dtype, "pyarrow_dtype", None), pa.FixedShapeTensorType)


def to_arrow_strings(column: pd.Series) -> pa.ChunkedArray:
    strings = column if isinstance(column.dtype, pd.StringDtype) else column.astype("str")
    return strings.array.__arrow_array__()


def to_stripped_strings(column: pd.Series) -> pd.Series:
    """Return `column` as strings without surrounding whitespace. Empty strings become missing, and 3.0 becomes "3"."""
    if not isinstance(column.dtype, pd.StringDtype):
        codes, values = pd.factorize(column)
        strings = [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]
        column = pd.Series(pd.array(strings, "str").take(codes, allow_fill=True), column.index, name=column.name)
    column = column.astype("str").str.strip()
    return column.mask(column == "")


def get_distinct_values(column: pd.Series, value_format: ValueFormat) -> pd.Series:
    """Return the distinct strings of `column` without missing-value markers, each indexed by its first line."""
    cells = to_stripped_strings(column).dropna().drop_duplicates()
    return cells[~cells.str.lower().isin([*MISSING_MARKERS, *map(str.lower, value_format.missing)])]


def map_parsed_values(column: pd.Series, cells: pd.Series, values: pd.Series, description: str) -> pd.Series:
    """Return `column` with each string replaced by its parsed value.

    `cells` is the result of `get_distinct_values(column)`, and `values` holds the parsed value of each. Where a value
    is missing, an error names the line and says that the cell is not `description`, such as "a number".
    """
    is_invalid = values.isna()
    if is_invalid.any():
        line = is_invalid.idxmax()
        raise StopwellError(
            f"line {line}: {column.name} is {cells[line]!r}, which is not {description}. "
            "If it marks a missing value, list it under the setting `missing`. If not, check the setting `types`."
        )
    indices = pd.Index(cells).get_indexer(to_stripped_strings(column))
    return pd.Series(pd.api.extensions.take(values.to_numpy(), indices, allow_fill=True), column.index)


def parse_plain_numbers(column: pd.Series, value_format: ValueFormat) -> np.ndarray | None:
    """Return `column` as floats if it is numeric or Arrow can cast it, else None. This is the fast path for numbers."""
    if value_format.missing:
        column = column.mask(to_stripped_strings(column).isin(value_format.missing))
    if column.dtype.kind in "iufb":
        return column.to_numpy(float, na_value=np.nan)
    if isinstance(column.dtype, pd.StringDtype) and value_format.decimal != ",":
        with suppress(pa.ArrowInvalid):
            return to_arrow_strings(column).cast("float64").to_numpy()
    return None


def strip_number_symbols(cells: pd.Series) -> pd.Series:
    """Return the numerals of `cells`: no currencies, percent signs, spaces or apostrophes, and `(3)` as `-3`."""
    if cells.str.contains("[\uff10-\uff19]").any():
        cells = cells.str.translate(_FULLWIDTH_TO_ASCII)
    signed = cells.str.replace("−", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return signed.str.replace(_SYMBOL_PATTERN, "", regex=True)


def detect_decimal_mark(numerals: pd.Series) -> str | None:
    """Return the decimal mark that `numerals` prove, or None if they prove both or, like `1,234`, neither."""
    proven_marks = []
    for decimal, thousands in ((".", ","), (",", ".")):
        pattern = _UNAMBIGUOUS_NUMBER_TEMPLATE.replace("#", f"[{decimal}]").replace("@", f"[{thousands}]")
        if numerals.str.fullmatch(pattern).any():
            proven_marks.append(decimal)
    return proven_marks[0] if len(proven_marks) == 1 else None


def has_dots_for_thousands(numerals: pd.Series) -> bool:
    """Detect pairs such as `950` and `3.650`: a format that omits the decimals of one would not pad the other's."""
    is_dotted = numerals.str.fullmatch(AMBIGUOUS_DOT_PATTERN)
    has_hundreds = numerals.str.fullmatch(r"[-+]?[1-9]\d\d").any()
    return bool(has_hundreds and (is_dotted.sum() >= 50 or numerals[is_dotted].str.endswith("0").any()))


def find_ambiguous_dots(cells: pd.Series, value_format: ValueFormat) -> pd.Series:
    """Return a mask of the `cells` like `3.658`, if a currency, semicolons or dotless numbers suggest thousands."""
    numerals = strip_number_symbols(cells)
    is_dotted = numerals.str.fullmatch(AMBIGUOUS_DOT_PATTERN)
    has_trailing_zero = numerals[is_dotted].str.endswith("0").any()
    dotless_pattern = r"[-+]?[1-9]\d{0,2}" if has_trailing_zero else r"[-+]?[1-9]\d\d"
    suggests_thousands = (
        value_format.semicolons
        or cells.str.contains(CURRENCY_PATTERN).any()
        or numerals.str.fullmatch(dotless_pattern).any()
    )
    return is_dotted & bool(suggests_thousands)


def detect_day_first(cells: pd.Series) -> bool | None:
    """Return whether the dates among `cells` put the day before the month, or None if they prove both or neither."""
    fields = cells[cells.str.match(YEAR_LAST_PATTERN)].str.extract(YEAR_LAST_PATTERN)
    # Only day-first locales separate the fields with dots.
    is_day_first = ((fields[0].astype(int) > 12) | (fields[1] == ".")).any()
    is_month_first = (fields[2].astype(int) > 12).any()
    return bool(is_day_first) if is_day_first != is_month_first else None
