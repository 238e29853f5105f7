"""Booleans, stored as 0 and 1."""

import pandas as pd

from stopwell.core.string_normalization import normalize_case_and_zeros
from stopwell.data.columns.base import DTYPE_EVIDENCE, ColumnSample, ColumnType, Evidence
from stopwell.data.parsing import ValueFormat, get_distinct_values, map_parsed_values
from stopwell.records.schema import Schema

BOOLEAN_VALUES = {
    **dict.fromkeys(("true", "yes", "t", "y", "1"), 1.0),
    **dict.fromkeys(("false", "no", "f", "n", "0"), 0.0),
}


class Boolean(ColumnType):
    title = "Booleans"
    encoding = "numbers"

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        """Match words for true and false. A column of only 0 and 1 is numeric."""
        if not sample.is_untyped:
            return DTYPE_EVIDENCE if sample.column.dtype.kind == "b" else None
        if sample.plain_numbers is not None:
            return None
        sampled_spellings = normalize_case_and_zeros(sample.values)
        if not sampled_spellings.isin(BOOLEAN_VALUES).all() or sampled_spellings.isin(("0", "1")).all():
            return None
        spellings = normalize_case_and_zeros(get_distinct_values(sample.column, sample.value_format))
        # Single letters must come as t/f or y/n: N and T may be nucleotides, and T and t alleles.
        letters = set(spellings) & set("tfyn")
        are_letters_paired = letters <= set("tf") or letters <= set("yn")
        is_boolean = (
            spellings.isin(BOOLEAN_VALUES).all()
            and are_letters_paired
            and spellings.map(BOOLEAN_VALUES).nunique() == min(2, len(spellings))
        )
        return Evidence("each cell means true or false") if is_boolean else None

    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        cells = get_distinct_values(column, value_format)
        values = normalize_case_and_zeros(cells).map(BOOLEAN_VALUES).astype(float)
        return map_parsed_values(column, cells, values, "true or false")

    def format_value(self, cell: pd.Series, schema: Schema) -> str:
        return "yes" if cell.iloc[0] else "no"
