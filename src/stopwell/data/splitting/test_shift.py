"""Distribution shift between the training file and the test file. No label is read here.

It finds the features that are unusable in the test file, and the `time` and `group` under which validation imitates it.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError
from stopwell.core.string_normalization import normalize_case_and_zeros
from stopwell.core.text import format_list
from stopwell.data.columns import ColumnType
from stopwell.data.parsing import MISSING_MARKERS, to_stripped_strings
from stopwell.data.roles import ID_NAME, has_time_word

SIGNIFICANCE_LEVEL = 0.01
"""What a random sample of the training rows would show more often than this is no evidence of a shift."""
MIN_TEST_ROWS = 5
MIN_GROUPS = 5
MAX_RESPELLED_NAMES = 12
"""More categories than this that are all replaced by names of a similar length are entities, not spellings."""

type ColumnPairs = dict[str, tuple[pd.Series, pd.Series]]
"""By column name, its training values and its test values."""


def _count_values(values: pd.Series) -> pd.Series:
    """Return the count of each of `values`, with the spellings of one value merged."""
    counts = values.value_counts()
    if values.dtype.kind not in "OU":
        return counts
    keys = normalize_case_and_zeros(pd.Series(counts.index, dtype="str")).to_numpy()
    return counts.groupby(keys, sort=False).sum().drop(list(MISSING_MARKERS), errors="ignore")


def _measure_novelty(train_counts: pd.Series, test_counts: pd.Series) -> tuple[float, float]:
    """Return the fraction of test rows whose value is new, and its Good-Turing expectation without a shift."""
    novelty = test_counts[~test_counts.index.isin(train_counts.index)].sum() / max(1, test_counts.sum())
    expected_novelty = (train_counts == 1).sum() / max(1, train_counts.sum())
    return novelty, expected_novelty


def describe_unusable_column(train_values: pd.Series, test_values: pd.Series, column_type: ColumnType) -> str | None:
    """Return why a model could not rely on this column in the test file, or None if it can."""
    test_count = len(test_values)
    if test_count < MIN_TEST_ROWS:
        return None
    if column_type.encoding == "categories":
        test_counts = _count_values(test_values)
        novelty, expected_novelty = _measure_novelty(_count_values(train_values), test_counts)
        if novelty >= 0.95 and expected_novelty < 0.5:
            return "its values in the test file are all new"
        filled_count = test_counts.sum()
    else:
        filled_count = test_count - test_values.isna().to_numpy().sum()

    if filled_count <= 0.02 * test_count:
        filled_fraction = _count_values(train_values).sum() / len(train_values)
        empty_probability = (1 - filled_fraction) ** test_count
        if empty_probability < SIGNIFICANCE_LEVEL and filled_count < 0.1 * filled_fraction * test_count:
            return "it is nearly empty in the test file" if filled_count else "it is empty in the test file"
    elif column_type.is_constant(test_values):
        constant_probability = (train_values.value_counts(normalize=True, dropna=False) ** test_count).sum()
        if constant_probability < SIGNIFICANCE_LEVEL:
            return "it has one value throughout the test file"
    return None


def _are_entity_names(lost_values: pd.Series, new_values: pd.Series) -> bool:
    """Return whether the values name different entities, as P12 and P60 do, and not one, as California and CA do."""
    sides = (lost_values, new_values)
    has_digits = [values.str.contains(r"\d").mean() > 0.5 for values in sides]
    if all(has_digits):
        has_letters = [values.str.contains(r"\pL").mean() > 0.5 for values in sides]
        return has_letters[0] == has_letters[1]
    lengths = [values.str.len().mean() for values in sides]
    return not any(has_digits) and len(lost_values) > MAX_RESPELLED_NAMES and max(lengths) < 1.5 * min(lengths)


def _select_spellings(values: pd.Series, normalized_values: pd.Index) -> pd.Series:
    distinct_values = values.dropna().drop_duplicates()
    return distinct_values[normalize_case_and_zeros(distinct_values).isin(normalized_values)]


def check_category_spellings(train_values: pd.Series, test_values: pd.Series, mapped_values: Collection[str]) -> None:
    """Raise an error if common training categories are absent from the test file, while new ones are common there.

    `mapped_values` are the keys of the column's `value_map`, which do not count as new.
    """
    name = str(train_values.name)
    if has_time_word(name) or ID_NAME.fullmatch(name):
        return
    train_counts = _count_values(train_values)
    test_counts = _count_values(test_values)
    known_values = [*train_counts.index, *normalize_case_and_zeros(pd.Series(list(mapped_values), dtype="str"))]
    lost_counts = train_counts[~train_counts.index.isin(test_counts.index) & (train_counts > 1)]
    new_counts = test_counts[~test_counts.index.isin(known_values)]
    novelty, expected_novelty = _measure_novelty(train_counts, test_counts)
    is_mostly_new = new_counts.sum() >= 5 and novelty - expected_novelty >= 0.5
    if not is_mostly_new:
        lost_counts = lost_counts[lost_counts / len(train_values) * len(test_values) >= 8]
        new_counts = new_counts[new_counts >= max(5, 0.02 * len(test_values))]
    if lost_counts.empty or new_counts.empty:
        return
    lost_values = _select_spellings(train_values, lost_counts.index)
    new_values = _select_spellings(test_values, new_counts.index)
    if not _are_entity_names(lost_values, new_values):
        raise StopwellError(
            f"line {new_values.index[0]}: {name} has {format_list(map(repr, new_values))} where the training rows have "
            f"{format_list(map(repr, lost_values))}. Match them with the setting `value_map`, where a value that "
            "really is new is mapped to itself, or name the column under `ignore` or `group`."
        )


def _list_time_candidates(pairs: ColumnPairs) -> list[Candidate[str]]:
    """Return the dates, and the numbers named like one, whose test values come after their training values."""
    candidates = []
    for name, (train_column, test_column) in pairs.items():
        is_date = test_column.dtype.kind == "M"
        if not is_date and not (test_column.dtype.kind == "f" and has_time_word(name)):
            continue
        train_values = train_column.dropna()
        test_values = test_column.dropna()
        if len(test_values) and len(train_values) > 0.9 * len(train_column) and train_values.nunique() >= 3:
            end = train_values.quantile(0.98, interpolation="lower")
            if (test_values >= end).mean() >= 0.9 and (test_values > end).mean() > 0.5:
                rank = (is_date, train_values.nunique())
                candidates.append(Candidate(name, "the test file's rows come later", rank))
    return candidates


def _list_group_candidates(pairs: ColumnPairs) -> list[Candidate[str]]:
    """Return the columns whose values recur in training and are new in the test file."""
    candidates = []
    for name, (train_values, test_values) in pairs.items():
        if train_values.dtype.kind == "f" and (
            (train_values.to_numpy() % 1 > 0).any() or np.isin(test_values, train_values).mean() > 0.5
        ):
            continue
        counts = _count_values(train_values)
        novelty, expected_novelty = _measure_novelty(counts, _count_values(test_values))
        if (
            novelty - expected_novelty >= 0.4
            and len(counts) >= MIN_GROUPS
            and counts.sum() > len(train_values) / 2
            and len(test_values) >= MIN_TEST_ROWS
        ):
            rank = (bool(ID_NAME.fullmatch(name)), train_values.dtype.kind in "OU", -len(counts))
            candidates.append(Candidate(name, "its values recur in training and are new in the test file", rank))
    # A whole number without an id's name may be an entity's attribute, so it competes only with others like it.
    return [candidate for candidate in candidates if any(candidate.rank[:2])] or candidates


def _has_similar_order(column: pd.Series, other: pd.Series) -> bool:
    """Return whether the latest rows by `column` are late by `other` too."""
    is_late = column >= column.quantile(0.8, interpolation="higher")
    return bool((other[is_late].dropna() >= other.quantile(0.5, interpolation="lower")).mean() >= 0.9)


def _contains_groups(column: pd.Series, other: pd.Series) -> bool:
    """Return whether a split by `column` keeps most groups of `other` together."""
    return bool((column.groupby(other).nunique() <= 1).mean() >= 0.5)


def _choose_split_column(
    key: str, candidates: list[Candidate[str]], pairs: ColumnPairs, covers: Callable[[pd.Series, pd.Series], bool]
) -> Candidate[str] | None:
    """Return the best of `candidates` whose training column `covers` that of every other. Without one, they all tie."""
    for candidate in sorted(candidates, key=lambda candidate: candidate.rank, reverse=True):
        column = pairs[candidate.value][0]
        if all(covers(column, pairs[other.value][0]) for other in candidates if other is not candidate):
            return candidate
    tied = [replace(candidate, rank=()) for candidate in candidates]
    return choose_candidate(tied, "the column to split by", f"Name it with the setting `{key}`.")


def infer_split_settings(
    feature_pairs: ColumnPairs, id_pairs: ColumnPairs, photo_names: Collection[str], stated_keys: Collection[str]
) -> dict[str, Candidate[str]]:
    """Return a column for `time` and for `group`, where the files show one and the key is not in `stated_keys`.

    `feature_pairs` holds parsed values, and `id_pairs` the unparsed cells of the columns that look like ids.
    """
    time_candidates = _list_time_candidates(feature_pairs)
    settings = {}
    if "time" not in stated_keys:
        settings["time"] = _choose_split_column("time", time_candidates, feature_pairs, _has_similar_order)
    if "group" not in stated_keys:
        # A feature that only follows the time is new in the test file too.
        pairs = {
            name: pair
            for name, pair in feature_pairs.items()
            if (not time_candidates or ID_NAME.fullmatch(name)) and name not in photo_names
        }
        pairs |= {
            name: (to_stripped_strings(train), to_stripped_strings(test)) for name, (train, test) in id_pairs.items()
        }
        settings["group"] = _choose_split_column("group", _list_group_candidates(pairs), pairs, _contains_groups)
    return {key: candidate for key, candidate in settings.items() if candidate}
