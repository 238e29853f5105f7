"""Evidence that cells which have the form of a number, a date or a time are codes, and so categories."""

import numpy as np
import pandas as pd

from stopwell.core.names import split_words
from stopwell.data.columns.base import ColumnSample, Evidence, Strength

MAX_CODE_COUNT = 10
"""A column with more distinct numbers holds measurements, unless they recur."""
MIN_CODE_FRACTION = 0.9
MIN_UNPADDED_PAIR_COUNT = 20
"""Among so many distinct times, one has a minute below 10 with a probability of 97%."""
VERSION_WORDS = frozenset({"version", "ver", "build", "firmware", "revision", "rev", "chapter", "section", "code"})
PAIR_WORDS = frozenset({"score", "result", "ratio", "dilution", "odds", "verse", "scale"})


def _extract_fields(sample: ColumnSample, pattern: str) -> pd.DataFrame | None:
    """Return the groups of `pattern` in the distinct values as integers, or None unless nearly all values match."""
    is_match = sample.values.str.fullmatch(pattern)
    if sample.values.empty or is_match.mean() < MIN_CODE_FRACTION:
        return None
    return sample.values[is_match].str.extract(f"^{pattern}$").astype(int)


def _has_name_word(sample: ColumnSample, words: frozenset[str]) -> bool:
    return not words.isdisjoint(split_words(sample.column.name))


def _find_zero_padding(sample: ColumnSample) -> Evidence | None:
    """Detect postcodes and the like."""
    numbers = sample.plain_numbers
    if (numbers is not None and (numbers > np.floor(numbers)).any()) or not sample.contains_pattern(r"^\s*0\d+\s*$"):
        return None
    values = sample.values
    is_padded = values.str.len().nunique() == 1 or values.str.fullmatch(r"0\d+").mean() > 0.1
    is_recurring = len(values) <= max(MAX_CODE_COUNT, len(sample.cells) / 2)
    if is_padded and is_recurring and sample.cells.str.isdigit().mean() >= 0.5:
        return Evidence("its numbers recur and have leading zeros, as codes do", Strength.PATTERN)
    return None


def _find_decimal_versions(sample: ColumnSample) -> Evidence | None:
    """Detect versions such as 3.9 and 3.10, which as numbers are in the wrong order."""
    if _has_name_word(sample, VERSION_WORDS) and sample.contains_pattern(r"\.[1-9]0$"):
        decimals = sample.values.str.extract(r"^\d+\.(\d+)$")[0]
        if decimals.notna().all() and decimals.str.len().nunique() > 1:
            return Evidence("its name and its trailing zeros are those of a version", Strength.PATTERN)
    return None


def _find_dotted_versions(sample: ColumnSample) -> Evidence | None:
    """Detect versions such as 5.3.12."""
    fields = _extract_fields(sample, r"(\d\d?)\.(\d\d?)\.(\d\d?)")
    if fields is None or sample.contains_pattern(r"(^|\.)0\d"):
        return None
    if _has_name_word(sample, VERSION_WORDS):
        return Evidence("its name and its unpadded fields are those of a version", Strength.PATTERN)
    days, months = fields[0], fields[1]
    if days.max() > 12 or (days == 1).all() or months.nunique() == 12:
        return None
    return Evidence("its fields are unpadded and cover no calendar, as in a version", Strength.FORM)


def _find_seasons(sample: ColumnSample) -> Evidence | None:
    """Detect seasons and fiscal years such as 2006-07."""
    fields = _extract_fields(sample, r"(\d{4})-(\d\d)")
    if fields is not None and len(fields) > 1 and ((fields[0] + 1) % 100 == fields[1]).all():
        return Evidence("each value is a year and the following one, as in a season", Strength.DECISIVE)
    return None


def _find_number_pairs(sample: ColumnSample) -> Evidence | None:
    """Detect scores and ratios such as 17:21."""
    fields = _extract_fields(sample, r"(\d{1,3}):(\d{1,3})")
    if fields is None or sample.contains_pattern(r"(^|:)0\d"):
        return None
    if _has_name_word(sample, PAIR_WORDS):
        return Evidence("its name and its unpadded fields are those of a score or a ratio", Strength.PATTERN)
    hours, minutes = fields[0], fields[1]
    if (minutes % 5 == 0).all():
        return None
    evidence = "no field has a leading zero, as in a score"
    if len(fields) >= MIN_UNPADDED_PAIR_COUNT and minutes.max() < 50:
        return Evidence(evidence, Strength.PATTERN)
    return Evidence(evidence, Strength.FORM) if minutes.max() <= 1.5 * hours.max() else None


def find_code_evidence(sample: ColumnSample) -> Evidence | None:
    """Return why the cells of `sample` are codes, or None. The forms exclude each other."""
    if not sample.is_untyped:
        return None
    finders = [_find_zero_padding, _find_decimal_versions]
    if sample.plain_numbers is None:
        finders += [_find_dotted_versions, _find_seasons, _find_number_pairs]
    return next(filter(None, (find_evidence(sample) for find_evidence in finders)), None)
