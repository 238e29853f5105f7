"""Drift detection: a profile of each training column, and the columns of new rows that depart from it."""

import math
from typing import Any

import numpy as np
import pandas as pd

from stopwell.core.string_normalization import normalize_case_and_zeros
from stopwell.core.text import format_list, format_number
from stopwell.data.columns import COLUMN_TYPES

type ColumnProfile = dict[str, Any]
"""A column's statistics, under the keys that record.json stores.

`empty` is the fraction of missing cells. A numeric column has `cuts`, its quantiles at `QUANTILE_LEVELS`, and `below`,
their cumulative fractions. A categorical column has `shares`, the frequency of each value.
"""
type Profile = dict[str, ColumnProfile]

MAX_ROW_COUNT = 20_000
QUANTILE_LEVELS = np.array([0, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1])
MAX_CATEGORY_COUNT = 30
DRIFT_THRESHOLD = 0.25
"""The fraction of the rows that must have changed, beyond the sampling error."""
MAX_OUT_OF_RANGE_FRACTION = 0.05
"""The tolerated fraction of values that lie further outside the training range than its width."""


def _get_sorted_numbers(values: pd.Series, type_name: str) -> np.ndarray:
    """Return the finite numbers in `values`. Dates give none, since they always drift."""
    column_type = COLUMN_TYPES[type_name]
    if column_type.encoding != "numbers" or column_type.is_temporal:
        return np.empty(0)
    numbers = column_type.to_numbers(values)[0]
    return np.sort(numbers[np.isfinite(numbers)])


def _compute_cumulative_fractions(sorted_numbers: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return two rows: the fraction of `sorted_numbers` below each of `quantiles`, and the fraction at or below it."""
    return np.array([sorted_numbers.searchsorted(quantiles, side) for side in ("left", "right")]) / len(sorted_numbers)


def _compute_frequencies(values: pd.Series) -> pd.Series:
    frequencies = values.value_counts(normalize=True)
    return frequencies.groupby(normalize_case_and_zeros(frequencies.index.to_series()).to_numpy()).sum()


def _build_column_profile(values: pd.Series, type_name: str) -> ColumnProfile:
    profile: ColumnProfile = {"empty": round(float(values.isna().mean()), 3)}
    numbers = _get_sorted_numbers(values, type_name)
    if len(numbers):
        quantiles = numbers[(QUANTILE_LEVELS * (len(numbers) - 1)).astype(int)]
        profile["cuts"] = quantiles.tolist()
        profile["below"] = _compute_cumulative_fractions(numbers, quantiles).round(3).tolist()
    elif COLUMN_TYPES[type_name].encoding == "categories" and 0 < values.nunique() <= MAX_CATEGORY_COUNT:
        profile["shares"] = _compute_frequencies(values).round(3).to_dict()
    return profile


def build_profile(table: pd.DataFrame, column_types: dict[str, str]) -> Profile:
    """Return the profile of an evenly spaced sample of `table`, for each of `column_types` that is not pixels."""
    sample = table.iloc[:: len(table) // MAX_ROW_COUNT + 1]
    return {
        name: _build_column_profile(sample[name], type_name)
        for name, type_name in column_types.items()
        if COLUMN_TYPES[type_name].encoding != "pixels"
    }


def _describe_numeric_drift(sorted_numbers: np.ndarray, profile: ColumnProfile) -> str | None:
    quantiles = np.array(profile["cuts"])
    sampling_error = 2 / math.sqrt(len(sorted_numbers))
    max_difference = np.abs(_compute_cumulative_fractions(sorted_numbers, quantiles) - profile["below"]).max()
    width = quantiles[-1] - quantiles[0]
    is_out_of_range = (sorted_numbers < quantiles[0] - width) | (sorted_numbers > quantiles[-1] + width)
    if max_difference < DRIFT_THRESHOLD + sampling_error and is_out_of_range.mean() < MAX_OUT_OF_RANGE_FRACTION:
        return None
    bounds = dict.fromkeys(map(format_number, np.quantile(sorted_numbers, [0.01, 0.99])))  # equal bounds print once
    training_low, training_median, training_high = map(format_number, quantiles[[1, 4, -2]])
    return (
        f"is mostly {' to '.join(bounds)}, with a median of {format_number(np.median(sorted_numbers))}, "
        f"where training had {training_low} to {training_high} and {training_median}"
    )


def _describe_categorical_drift(values: pd.Series, training_frequencies: dict[str, float]) -> str | None:
    frequencies = _compute_frequencies(values)
    unseen = frequencies[~frequencies.index.isin(training_frequencies)]
    if unseen.sum() > DRIFT_THRESHOLD:
        names = format_list(map(repr, unseen.index))
        return f"holds {names} in {unseen.sum():.0%} of its cells, which training never saw"
    increases = frequencies.sub(pd.Series(training_frequencies), fill_value=0)
    if increases.max() > 1.5 * DRIFT_THRESHOLD + 2 / math.sqrt(len(values)):
        name = increases.idxmax()
        training_frequency = training_frequencies.get(name, 0)
        return f"is {name!r} in {frequencies[name]:.0%} of its cells, against {training_frequency:.0%} in training"
    return None


def _describe_drift(values: pd.Series, type_name: str, profile: ColumnProfile) -> str | None:
    missing_fraction = float(values.isna().mean())
    max_increase = min(DRIFT_THRESHOLD + 1 / math.sqrt(len(values)), 0.98)
    is_improbably_empty = missing_fraction == 1 and profile["empty"] ** len(values) < 1e-4
    if missing_fraction - profile["empty"] > max_increase or is_improbably_empty:
        return f"is empty in {missing_fraction:.0%} of these rows, against {profile['empty']:.0%} in training"
    if "cuts" in profile:
        numbers = _get_sorted_numbers(values, type_name)
        return _describe_numeric_drift(numbers, profile) if len(numbers) else None
    if "shares" in profile and missing_fraction < 1:
        return _describe_categorical_drift(values.dropna(), profile["shares"])
    return None


def detect_drift(profile: Profile, table: pd.DataFrame, column_types: dict[str, str]) -> list[str]:
    """Return a sentence for each column of the parsed `table` that departs from `profile`."""
    messages = []
    for name, column_profile in profile.items():
        description = _describe_drift(table[name], column_types[name], column_profile)
        if description:
            messages.append(f"{name} {description}.")
    return messages
