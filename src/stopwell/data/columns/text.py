"""Free text: cells of several words, most of them distinct."""

import pandas as pd

from stopwell.core.text import truncate_text
from stopwell.data.columns.base import ColumnSample, Evidence, Strength
from stopwell.data.columns.category import Category
from stopwell.records.schema import Schema

MIN_MEAN_WORD_COUNT = 3
MAX_CATEGORY_COUNT = 200
"""A column of phrases with more distinct values is text, even if most of them recur."""
UNSPACED_SCRIPT_PATTERN = "[\u0e00-\u9fff]"
"""A character of a script that puts no spaces between words. Two of them count as a word."""


class Text(Category):
    title = "Texts"
    encoding = "words"

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        if not sample.is_untyped or sample.plain_numbers is not None:
            return None
        values = sample.values
        word_count = max(values.str.count(r"\S+").mean(), values.str.count(UNSPACED_SCRIPT_PATTERN).mean() / 2)
        is_mostly_distinct = len(values) > len(sample.cells) / 2 or len(values) > MAX_CATEGORY_COUNT
        if word_count >= MIN_MEAN_WORD_COUNT and is_mostly_distinct:
            return Evidence("its cells have several words, and are mostly distinct", Strength.WORD_COUNT)
        return None

    def format_value(self, cell: pd.Series, schema: Schema) -> str:
        return truncate_text(cell.iloc[0], 280)
