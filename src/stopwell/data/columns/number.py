"""Numbers, with any decimal and thousands marks, signs, currencies and one unit."""

import numpy as np
import pandas as pd
import pyarrow as pa

from stopwell.core.errors import StopwellError
from stopwell.data.columns.base import ColumnSample, ColumnType, Evidence
from stopwell.data.columns.codes import MAX_CODE_COUNT
from stopwell.data.parsing import (
    AMBIGUOUS_DOT_PATTERN,
    ColumnOptions,
    ValueFormat,
    detect_decimal_mark,
    find_ambiguous_dots,
    get_distinct_values,
    has_dots_for_thousands,
    map_parsed_values,
    parse_plain_numbers,
    strip_number_symbols,
)
from stopwell.records.schema import Schema

UNIT_PATTERN = r"^[-+−]?[\d.,\s]*\d\s*([^\d\s.,%]\D{0,15}[23]?)$"
"""A number with a unit, which is the group."""
MAX_SCALE_RATIO = 10
FLOAT_PATTERN = r"(?i)[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)"
"""Arrow parses ASCII digits only."""


class Number(ColumnType):
    title = "Numbers"
    encoding = "numbers"

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        return Evidence("its cells are numbers") if self._is_numeric(sample) else None

    def _is_numeric(self, sample: ColumnSample) -> bool:
        """Return True in spite of a few non-numeric cells, so that `parse` reports them."""
        if not sample.is_untyped:
            return sample.column.dtype.kind in "iuf"
        if sample.plain_numbers is not None:
            return not np.isnan(sample.plain_numbers).all()
        cells = sample.values
        numbers = _parse_strings(_remove_unit(cells, _detect_unit(sample)), sample.value_format.decimal).dropna()
        is_all_numeric = 0 < len(numbers) == len(cells)
        is_measurement = len(numbers) > MAX_CODE_COUNT or (numbers % 1 != 0).any()
        word_count = len(cells) - len(numbers)
        numeric_fraction = sample.cells.isin(cells[numbers.index]).mean()
        # As a category, a measurement with a few markers such as `pending` or `<0.5` would lose its order.
        has_markers = numeric_fraction >= 0.5 and len(numbers) > MAX_CODE_COUNT * word_count
        is_mostly_numeric = word_count <= 2 or numeric_fraction >= 0.9 or has_markers
        return bool(is_all_numeric or (is_measurement and is_mostly_numeric))

    def infer_format(self, sample: ColumnSample) -> ColumnOptions:
        if not sample.is_untyped or sample.plain_numbers is not None:
            return {}
        unit = _detect_unit(sample)
        if not unit:
            return {}
        _check_unitless_cells(get_distinct_values(sample.column, sample.value_format), unit, sample.value_format)
        return {"unit": unit}

    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        values = parse_numbers(column, value_format)
        is_infinite = np.isinf(values.values)
        if is_infinite.any():
            raise StopwellError(
                f"line {column.index[is_infinite.argmax()]}: {column.name} is infinite. "
                "To treat it as a missing value, list it under the setting `missing`."
            )
        return values

    def format_value(self, cell: pd.Series, schema: Schema) -> str:
        value = cell.iloc[0]
        return f"{value:.15g}" if abs(value) >= 1e6 else f"{value:.6g}"


def parse_numbers(column: pd.Series, value_format: ValueFormat) -> pd.Series:
    """Return `column` as floats, which may be infinite. An error names the line of an invalid or ambiguous cell."""
    numbers = parse_plain_numbers(column, value_format)
    if numbers is not None and (
        value_format.decimal or column.dtype.kind in "iufb" or not _can_dots_mark_thousands(numbers)
    ):
        return pd.Series(numbers, column.index, name=column.name, copy=False)
    cells = get_distinct_values(column, value_format)
    unitless_cells = _remove_unit(cells, value_format.get_column_option(column, "unit"))
    if not value_format.decimal:
        _check_decimal_mark(unitless_cells, value_format)
    return map_parsed_values(column, cells, _parse_strings(unitless_cells, value_format.decimal), "a number")


def _detect_unit(sample: ColumnSample) -> str | None:
    """Return the suffix, such as `kg`, that follows the number in most cells, if no cell has another."""
    cells = sample.values
    units = cells[cells.str.match(UNIT_PATTERN)].str.replace(UNIT_PATTERN, r"\1", regex=True).str.lower()
    return units.iloc[0] if len(units) > max(MAX_CODE_COUNT, len(cells) / 2) and units.nunique() == 1 else None


def _check_unitless_cells(cells: pd.Series, unit: str, value_format: ValueFormat) -> None:
    """Refuse `cells` that lack `unit` and may be on another scale, as 950 is beside `1.2k` or beside `1.2 kg`."""
    magnitudes = _parse_strings(_remove_unit(cells, unit), value_format.decimal).abs()
    has_unit = cells.str.lower().str.endswith(unit)
    unitless = magnitudes[~has_unit & (magnitudes > 0)]
    if not unitless.empty and (unit == "k" or unitless.median() > MAX_SCALE_RATIO * magnitudes[has_unit].max()):
        line = unitless.index[0]
        raise StopwellError(
            f"line {line}: {cells.name} {cells[line]!r} lacks the {unit!r} of {cells[has_unit].iloc[0]!r}, so it could "
            "be on the same scale or on another. Write the column on one scale, or list it under `ignore`."
        )


def _remove_unit(cells: pd.Series, unit: str | None) -> pd.Series:
    if not unit:
        return cells
    return cells.mask(cells.str.lower().str.endswith(unit), cells.str.slice(stop=-len(unit)).str.strip())


def _parse_strings(cells: pd.Series, decimal: str | None) -> pd.Series:
    """Return `cells` as floats, with NaN for invalid ones. `decimal` applies unless the cells prove a mark."""
    numerals = strip_number_symbols(cells)
    decimal = detect_decimal_mark(numerals) or decimal or ("," if has_dots_for_thousands(numerals) else ".")
    thousands = "." if decimal == "," else ","
    grouped_pattern = rf"[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}([{decimal}]\d*)?"
    numerals = numerals.mask(numerals.str.fullmatch(grouped_pattern), numerals.str.replace(thousands, ""))
    numerals = numerals.mask(numerals.str.contains(thousands, regex=False)).str.replace(",", ".")
    numerals = numerals.where(numerals.str.fullmatch(FLOAT_PATTERN))
    # Arrow rounds correctly, so this path and the fast path give the same float.
    values = pa.array(numerals).cast("float64").to_numpy(zero_copy_only=False)
    return values / pd.Series(np.where(cells.str.endswith(("%", "\uff05")), 100, 1), cells.index)


def _check_decimal_mark(cells: pd.Series, value_format: ValueFormat) -> None:
    """Refuse a number such as `1,234`, unless other `cells` show which mark is the decimal one."""
    numerals = strip_number_symbols(cells)
    if detect_decimal_mark(numerals) or has_dots_for_thousands(numerals):
        return
    has_ambiguous_comma = numerals.str.fullmatch(AMBIGUOUS_DOT_PATTERN.replace(r"\.", ","))
    is_ambiguous = has_ambiguous_comma | find_ambiguous_dots(cells, value_format)
    if is_ambiguous.any():
        line = is_ambiguous.idxmax()
        mark = "comma" if "," in cells[line] else "dot"
        raise StopwellError(
            f"line {line}: the {mark} in {cells.name} {cells[line]!r} could mark decimals or thousands. "
            "Name the decimal mark with the setting `decimal`."
        )


def _can_dots_mark_thousands(values: np.ndarray) -> bool:
    """Return whether all the non-integer `values` lie between 1 and 1,000 and have at most three decimals."""
    magnitudes = np.abs(values[values > np.floor(values)])
    return bool(
        len(magnitudes) and ((magnitudes > 1) & (magnitudes < 1000) & (magnitudes.round(3) == magnitudes)).all()
    )
