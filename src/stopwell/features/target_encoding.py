"""Target encoding: a category of high cardinality as the smoothed mean of the target for each value."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from stopwell.data.rows import Rows
from stopwell.data.splitting.hash_partition import partition_by_hash
from stopwell.features.encodings import encode_categories, fit_categories

FOLD_COUNT = 8
PRIOR_ROW_COUNT = 5
"""The weight of the overall mean in each value's mean, which shrinks those of rare values."""
MAX_CATEGORY_COUNT = 200_000


def assign_encoding_folds(train: Rows) -> np.ndarray:
    """Return the fold of each row of `train`. Rows that share a split key, such as those of a group, share a fold."""
    split_keys = np.arange(len(train)) if train.split_keys is None else train.split_keys
    return partition_by_hash(split_keys, [1 / FOLD_COUNT] * FOLD_COUNT, -1, "rows")


def normalize_weights(train: Rows) -> np.ndarray:
    """Return the row weights of `train`, scaled to a mean of 1."""
    return np.ones(len(train)) if train.weights is None else train.weights / (train.weights.mean() or 1)


def compute_target_means(
    codes: np.ndarray, category_count: int, targets: np.ndarray, weights: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each category's smoothed mean of the centred `targets`, and each row's mean from the other `folds`.

    The first array ends in a row of zeros for the code -1. NaN in `targets` is a missing label.
    """
    # Each column selects the folds that one set of means is fitted on: all but one, and lastly all.
    fold_selection = 1 - np.eye(FOLD_COUNT, FOLD_COUNT + 1)
    cells = np.where(codes < 0, category_count, codes) * FOLD_COUNT + folds

    def sum_by_category(values: np.ndarray) -> np.ndarray:
        sums = np.bincount(cells, values, (category_count + 1) * FOLD_COUNT)
        return sums.reshape(-1, FOLD_COUNT) @ fold_selection

    means = np.empty((category_count + 1, targets.shape[1]), np.float32)
    out_of_fold = np.empty(targets.shape, np.float32)
    for index, target in enumerate(targets.T):
        labeled_weights = np.where(np.isnan(target), 0.0, weights)
        target_sums = sum_by_category(labeled_weights * np.nan_to_num(target))
        weight_sums = sum_by_category(labeled_weights)
        total_weights = weight_sums.sum(axis=0)
        overall_means = target_sums.sum(axis=0) / np.where(total_weights, total_weights, 1)
        fold_means = (target_sums - overall_means * weight_sums) / (weight_sums + PRIOR_ROW_COUNT)
        fold_means[-1] = 0
        means[:, index] = fold_means[:, -1]
        out_of_fold[:, index] = fold_means[codes, folds]
    return means, out_of_fold


@dataclass(frozen=True)
class TargetEncoder:
    column: str
    categories: list[str]
    means: np.ndarray
    """A row for each of `categories` and one for all other values, with a column for each target."""

    @classmethod
    def fit(cls, column: pd.Series, train: Rows, targets: np.ndarray) -> tuple[Self, list[np.ndarray]]:
        """Return the encoder, and the encoding of `column` for each column of `targets`.

        The training rows are encoded out of fold, since a row's label would otherwise leak into its features.
        """
        categories = fit_categories(column, MAX_CATEGORY_COUNT)
        codes = encode_categories(column, categories)
        means, out_of_fold = compute_target_means(
            codes, len(categories), targets, normalize_weights(train), assign_encoding_folds(train)
        )
        return cls(str(column.name), categories, means), list(out_of_fold.astype(float).T)

    def transform(self, table: pd.DataFrame) -> list[np.ndarray]:
        codes = encode_categories(table[self.column], self.categories)
        return list(self.means[codes].astype(float).T)
