"""Categories: codes, and any column that no other type matches."""

from typing import ClassVar

import pandas as pd

from stopwell.core.string_normalization import compute_value_keys
from stopwell.data.columns.base import ColumnSample, ColumnType, Encoding, Evidence, Strength
from stopwell.data.columns.codes import find_code_evidence
from stopwell.data.parsing import MISSING_MARKERS, ValueFormat, to_stripped_strings

MAX_SPELLINGS = 50
"""A column with more distinct strings is not constant, however they would be normalized."""


class Category(ColumnType):
    title = "Categories"
    encoding: ClassVar[Encoding] = "categories"

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        return find_code_evidence(sample) or Evidence("no other type fits its cells", Strength.FALLBACK)

    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        cells = to_stripped_strings(column)
        return cells.mask(cells.isin(value_format.missing)) if value_format.missing else cells

    def is_constant(self, values: pd.Series) -> bool:
        cells = values.drop_duplicates()
        if len(cells) > MAX_SPELLINGS:
            return False
        return compute_value_keys(cells.fillna("")).mask(cells.str.lower().isin(MISSING_MARKERS), "").nunique() < 2
