"""Statistics of the training rows that share a row's values in one or more discrete columns."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd

from stopwell.core.hashing import hash_numbers, mix_hash
from stopwell.features.derived.base import Candidate, ColumnRanking, Derivation, PointSpace, Sources
from stopwell.features.supervision import Supervision
from stopwell.features.target_encoding import MAX_CATEGORY_COUNT, compute_target_means

CROSSED_COLUMN_COUNTS = {1: 16, 2: 9, 3: 6}
"""By the number of columns in a cross, how many of the most useful columns are combined."""
MAX_GROUPING_COLUMNS = 4
MIN_GROUP_COUNT = 5
"""A tree separates fewer groups by itself."""
MAX_AGGREGATED_COLUMNS = 6


def _hash_rows(sources: Sources, column_indices: np.ndarray) -> np.ndarray:
    return reduce(mix_hash, (hash_numbers(sources.columns[index]) for index in column_indices))


def _find_codes(row_keys: np.ndarray, group_keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `row_keys` in the sorted `group_keys`, or -1."""
    indices = np.searchsorted(group_keys, row_keys).clip(max=len(group_keys) - 1)
    return np.where(group_keys[indices] == row_keys, indices, -1)


def _fit_groups(row_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted keys of the largest groups, and each row's index in them."""
    group_keys, codes, counts = np.unique(row_keys, return_inverse=True, return_counts=True)
    if len(group_keys) <= MAX_CATEGORY_COUNT:
        return group_keys, codes
    group_keys = np.sort(group_keys[np.argsort(-counts, kind="stable")[:MAX_CATEGORY_COUNT]])
    return group_keys, _find_codes(row_keys, group_keys)


@dataclass(frozen=True)
class Cross(Derivation):
    """The target encoding and the row count of a combination of values."""

    column_indices: np.ndarray
    group_keys: np.ndarray
    statistics: np.ndarray
    """A row for each of `group_keys`, and one of zeros for all other combinations."""

    @classmethod
    def list_candidates(cls, sources: Sources, ranking: ColumnRanking, space: PointSpace) -> list[Candidate]:
        return [
            partial(cls.fit, np.array(column_indices))
            for size, column_count in CROSSED_COLUMN_COUNTS.items()
            for column_indices in combinations(ranking.discrete[:column_count], size)
        ]

    @classmethod
    def fit(cls, column_indices: np.ndarray, sources: Sources, supervision: Supervision) -> tuple[Self, np.ndarray]:
        row_keys = _hash_rows(sources, column_indices)
        group_keys, codes = _fit_groups(row_keys)
        means, out_of_fold = compute_target_means(
            codes, len(group_keys), supervision.search_targets, supervision.weights, supervision.folds
        )
        counts = np.bincount(codes[codes >= 0], minlength=len(group_keys) + 1)
        # A new row is not among those counted, so a training row excludes itself and the rows of its split key.
        split_group_codes, _ = pd.factorize(mix_hash(row_keys, supervision.split_keys))
        other_counts = np.maximum(0, counts[codes] - np.bincount(split_group_codes)[split_group_codes])
        statistics = np.column_stack([means, counts]).astype(np.float32)
        return cls(column_indices, group_keys, statistics), np.column_stack([out_of_fold, other_counts])

    def transform(self, sources: Sources) -> np.ndarray:
        return self.statistics[_find_codes(_hash_rows(sources, self.column_indices), self.group_keys)]


@dataclass(frozen=True)
class GroupAggregate(Derivation):
    """The mean of some numbers within a row's group, and the row's deviation from each."""

    column_indices: np.ndarray
    dimensions: np.ndarray
    """The numbers, as indices into `Sources.points`."""
    group_keys: np.ndarray
    means: np.ndarray

    @classmethod
    def list_candidates(cls, sources: Sources, ranking: ColumnRanking, space: PointSpace) -> list[Candidate]:
        grouping_indices = [i for i in ranking.discrete if len(pd.unique(sources.columns[i])) >= MIN_GROUP_COUNT]
        candidates: list[Candidate] = []
        for grouping_index in grouping_indices[:MAX_GROUPING_COLUMNS]:
            numeric_indices = [index for index in ranking.numeric[:MAX_AGGREGATED_COLUMNS] if index != grouping_index]
            dimensions = np.flatnonzero(np.isin(space.column_indices, numeric_indices))
            if len(dimensions):
                candidates.append(partial(cls.fit, np.array([grouping_index]), dimensions))
        return candidates

    @classmethod
    def fit(
        cls, column_indices: np.ndarray, dimensions: np.ndarray, sources: Sources, supervision: Supervision
    ) -> tuple[Self, np.ndarray]:
        group_keys, codes = _fit_groups(_hash_rows(sources, column_indices))
        values = sources.points[:, dimensions]
        # Out of fold, since a new row does not contribute to the mean of its group either.
        means, out_of_fold = compute_target_means(
            codes, len(group_keys), values, supervision.weights, supervision.folds
        )
        return cls(column_indices, dimensions, group_keys, means), np.hstack([out_of_fold, values - out_of_fold])

    def transform(self, sources: Sources) -> np.ndarray:
        means = self.means[_find_codes(_hash_rows(sources, self.column_indices), self.group_keys)]
        return np.hstack([means, sources.points[:, self.dimensions] - means])
