"""Encodings of a table's numbers, dates and categories."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd

from stopwell.core.outliers import get_inlier_range
from stopwell.core.string_normalization import ValueIndex, compute_value_keys
from stopwell.data.parsing import MISSING_MARKERS

MAX_STANDARD_SCORE = 5
"""The bound on the scaled value of a number that also has a piecewise-linear encoding."""
SOFT_CLIP_LIMIT = 3
OUTLIER_DISTANCE = 10
"""A value is an outlier if it lies further outside a scaler's limits than this many times their width."""
EXTRAPOLATION_MARGIN = 0.25
"""How far a scaler's limits lie outside the range of the training values, as a fraction of that range."""
TREE_SHIFT_SAMPLE_SIZE = 20_000
FLOAT32_LIMIT = 1e38
DATE_PERIOD_DAYS = (365.2425, 7, 1)
MAX_DIFFERENCED_DATES = 6
MAX_CACHED_INDEXES = 1024


def _is_outlier(values: np.ndarray, limits: list[float] | None, distance: float) -> np.ndarray:
    if not limits or not np.ptp(limits):
        return np.zeros(len(values), bool)
    low, high = limits
    margin = distance * (high - low)
    return (values < low - margin) | (values > high + margin)


def _compute_bin_edges(values: np.ndarray, distinct_values: np.ndarray, bin_count: int) -> list[float]:
    if not bin_count or len(distinct_values) <= 2:
        return []
    levels = np.linspace(0, 1, bin_count + 1)
    edges = np.unique(np.quantile(values, levels, method="lower"))
    if len(edges) < bin_count / 2:  # one value, often 0, fills most quantiles: divide the others too
        edges = np.union1d(edges, np.quantile(distinct_values, levels, method="lower"))
    return edges.tolist()


@dataclass(frozen=True)
class NumericScaler:
    """The scaling of one numeric column for a network. The field names are the stored keys."""

    mean: float
    spread: float
    edges: list[float]
    """The bin edges of a piecewise-linear encoding (Gorishniy, Rubachev and Babenko, 2022), or an empty list.

    Each bin gives a value that rises from 0 to 1 across it, which lets a network find thresholds as trees do.
    """
    has_gaps: bool
    """Whether training had missing values, which then get an indicator column."""
    limits: list[float] | None = None
    """The lower and upper bound to which values are clipped."""
    has_wild: bool = False
    """Whether training had outliers. They then get an indicator column: clipped, they would bias the values nearby."""
    is_robust: bool = False
    """Whether `mean` and `spread` come from the quartiles. Large values are then clipped smoothly, as in RealMLP."""

    @classmethod
    def fit(cls, values: np.ndarray, bin_count: int, is_robust: bool = False) -> Self:
        """Fit to the training `values`, where NaN is missing. With `bin_count` 0, `edges` is empty."""
        present = values[~np.isnan(values)]
        if not len(present):
            return cls(mean=0.0, spread=1.0, edges=[], has_gaps=False, limits=[0.0, 0.0])
        low, high = get_inlier_range(present)
        width = high - low
        limits = [low - EXTRAPOLATION_MARGIN * width, high + EXTRAPOLATION_MARGIN * width]
        is_outlier = _is_outlier(present, limits, OUTLIER_DISTANCE)
        inliers = present[~is_outlier].clip(limits[0], limits[1])
        distinct_values = np.unique(inliers)

        # Dividing a rare 0/1 indicator by its standard deviation would make it the largest input.
        is_indicator = len(distinct_values) < 2 or np.isin(distinct_values, (0, 1)).all()
        spread = 1.0 if is_indicator else float(((inliers - low) / width).std() * width)
        uses_quartiles = is_robust and not is_indicator
        if uses_quartiles:
            lower_quartile, centre, upper_quartile = np.quantile(inliers, [0.25, 0.5, 0.75]).tolist()
            spread = max(upper_quartile - lower_quartile, spread / 2)  # mostly equal values have equal quartiles
        else:
            centre = float(inliers.mean())
        return cls(
            mean=centre,
            spread=spread,
            edges=_compute_bin_edges(inliers, distinct_values, bin_count),
            has_gaps=len(present) < len(values),
            limits=limits,
            has_wild=bool(is_outlier.any()),
            is_robust=uses_quartiles,
        )

    @property
    def bin_counts(self) -> list[int]:
        """For each column that `transform` returns, the number of bins that it expands to, or 0 if it stays as is."""
        counts = [0]
        if self.has_gaps:
            counts.append(0)
        if self.has_wild:
            counts.append(0)
        if self.edges:
            counts.append(len(self.edges) - 1)
        return counts

    def transform(self, values: np.ndarray) -> list[np.ndarray]:
        """Return the scaled `values`, their indicator columns, and their fractional bin index for `expand_bins`."""
        is_missing = np.isnan(values)
        # Without an indicator column, only a far more extreme value is replaced by the mean.
        is_outlier = _is_outlier(values, self.limits, OUTLIER_DISTANCE if self.has_wild else OUTLIER_DISTANCE**2)
        low, high = self.limits or (-np.inf, np.inf)
        values = np.where(is_missing | is_outlier, self.mean, values).clip(low, high)

        scaled = (values - self.mean) / self.spread
        if self.is_robust:
            scaled /= np.hypot(1, scaled / SOFT_CLIP_LIMIT)
        if self.edges:
            scaled = scaled.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        columns = [scaled]
        if self.has_gaps:
            columns.append(is_missing)
        if self.has_wild:
            columns.append(is_outlier)
        if self.edges:
            columns.append(np.interp(values, self.edges, np.arange(len(self.edges))))
        return columns


def expand_bins(compact: np.ndarray, bin_counts: np.ndarray) -> np.ndarray:
    """Replace each column of bin indices in `compact` by its piecewise-linear encoding, after the other columns.

    This runs a batch at a time, so that a large table takes no more memory than its numbers.
    """
    if not bin_counts.any():
        return compact
    is_binned = bin_counts > 0
    encoded = np.repeat(compact[:, is_binned], bin_counts[is_binned], axis=1)
    encoded -= np.concatenate([np.arange(count, dtype=np.float32) for count in bin_counts])
    np.clip(encoded, 0, 1, out=encoded)
    return np.concatenate([compact[:, ~is_binned], encoded], axis=1)


def fit_tree_shift(values: np.ndarray) -> list[float] | None:
    """Return an offset and a unit if single precision cannot resolve `values`, such as times within one minute."""
    sample = values[:: len(values) // TREE_SHIFT_SAMPLE_SIZE + 1]
    sample = sample[~np.isnan(sample)]
    if not len(sample):
        return None
    low, high = get_inlier_range(sample)
    width = high - low
    is_resolved = abs(low) < 1000 * width and 1e-15 < width < 1e15
    return [low, width] if width and not is_resolved else None


def apply_tree_shift(values: np.ndarray, shift: list[float] | None) -> np.ndarray:
    if shift:
        offset, unit = shift
        values = (values - offset) / unit
    return values.clip(-FLOAT32_LIMIT, FLOAT32_LIMIT)


def derive_date_features(day_columns: list[np.ndarray], is_cyclical: bool) -> list[np.ndarray]:
    """Return the pairwise differences of `day_columns`, which count days.

    With `is_cyclical`, add the sine and cosine of each date's phase in the year, the week and the day, under which
    December is adjacent to January.
    """
    columns = [second - first for first, second in combinations(day_columns[:MAX_DIFFERENCED_DATES], 2)]
    if is_cyclical:
        for days in day_columns:
            for period in DATE_PERIOD_DAYS:
                angle = 2 * np.pi * (days % period) / period
                columns += [np.sin(angle).round(9), np.cos(angle).round(9)]
    return columns


def _factorize_column(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each cell's code, and the distinct values as strings. `column` holds strings, or parsed numbers."""
    if column.dtype.kind == "f":
        codes, numbers = pd.factorize(column.to_numpy() + 0.0, use_na_sentinel=False)  # the sum turns -0.0 into 0.0
        return codes, ["" if math.isnan(number) else f"{number:.17g}" for number in numbers.tolist()]
    codes, values = column.array.factorize(use_na_sentinel=False)
    return codes, [value if isinstance(value, str) else "" for value in values.tolist()]


def fit_categories(column: pd.Series, max_count: int, min_frequency: int = 2) -> list[str]:
    """Return up to `max_count` of the most frequent values, with "" for a missing one.

    By default a value that occurs once is left out, since a model could only memorise its row.
    """
    codes, values = _factorize_column(column)
    keys = compute_value_keys(pd.Series(values, dtype="str"))
    counts = pd.Series(np.bincount(codes), keys).groupby(level=0, sort=False).sum()
    return counts[counts >= min_frequency].sort_values(ascending=False, kind="stable").index[:max_count].tolist()


@lru_cache(MAX_CACHED_INDEXES)
def _index_categories(categories: tuple[str, ...]) -> tuple[ValueIndex, int]:
    """Return the index of `categories`, and the position of the one that means a missing value, or -1."""
    missing_indices = (index for index, name in enumerate(categories) if name.lower() in MISSING_MARKERS)
    return ValueIndex(categories), next(missing_indices, -1)


def encode_categories(column: pd.Series, categories: list[str]) -> np.ndarray:
    """Return each cell's index in `categories`, or -1 for a rare or unseen value."""
    codes, values = _factorize_column(column)
    value_index, missing_index = _index_categories(tuple(categories))
    indices = value_index.find_indices(values)
    # One reader keeps NA as written and another makes it missing: both must get the index that training used.
    if missing_index >= 0:
        for position in np.flatnonzero(indices < 0).tolist():
            if values[position].lower() in MISSING_MARKERS:
                indices[position] = missing_index
    return indices[codes]
