"""Integers with more digits than a float64 can distinguish."""

import numpy as np
import pandas as pd

from stopwell.data.columns.base import ColumnSample, ColumnType, Evidence, Strength
from stopwell.data.parsing import ValueFormat, get_distinct_values, map_parsed_values, to_stripped_strings

INTEGER_PATTERN = r"[-+]?\d{1,38}"


class BigInteger(ColumnType):
    title = "Big integers"
    encoding = "numbers"

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        """Match only if converting the integers to floats would merge some of them."""
        if sample.plain_numbers is not None and not (np.abs(sample.plain_numbers) >= 2**53).any():
            return None
        cells = sample.values
        if sample.column.dtype.kind == "f" or cells.empty or not cells.str.fullmatch(INTEGER_PATTERN).all():
            return None
        if len(set(map(float, cells))) == len(set(map(int, cells))):
            return None
        return Evidence("as floats, some of its integers would be equal", Strength.DECISIVE)

    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        """Validate the integers, and return them as strings of digits."""
        cells = get_distinct_values(column, value_format)
        valid_lengths = cells.str.len().where(cells.str.fullmatch(INTEGER_PATTERN))
        map_parsed_values(column, cells, valid_lengths, "an integer")  # called only to raise for an invalid cell
        strings = to_stripped_strings(column)
        return strings.where(strings.isin(cells))

    def to_numbers(self, values: pd.Series) -> list[np.ndarray]:
        """Return the rounded value, and its last 15 digits, which a float holds exactly."""
        return [digits.astype(float).to_numpy() for digits in (values, values.str.slice(-15))]

    def is_constant(self, values: pd.Series) -> bool:
        return values.nunique(dropna=False) < 2
