"""The training rows' labels, in the form on which features are searched and fitted out of fold."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from stopwell.data.rows import Rows
from stopwell.features.target_encoding import FOLD_COUNT, assign_encoding_folds, compute_target_means, normalize_weights
from stopwell.tasks import Task
from stopwell.tasks.interfaces.training import MAX_ENCODED_CLASSES

MAX_SAMPLE_ROWS = 30_000
MAX_SEARCH_TARGETS = 3
"""The number of classes or targets on which features are compared."""


@dataclass(frozen=True)
class Supervision:
    targets: np.ndarray
    """A centred column for each target or frequent class. A missing label is 0."""
    weights: np.ndarray
    folds: np.ndarray
    """A row's features may depend on the labels of the other folds only."""
    split_keys: np.ndarray

    @classmethod
    def from_rows(cls, train: Rows, task: Task) -> Self:
        """Read the labels of `train`, to which `task` is fitted."""
        targets = task.compute_encoding_targets(train.labels)[:, :MAX_ENCODED_CLASSES].astype(float)
        label_counts = np.maximum(1, np.isfinite(targets).sum(axis=0))
        targets = np.nan_to_num(targets - np.nansum(targets, axis=0) / label_counts)
        folds = assign_encoding_folds(train) if train.times is None else _assign_time_folds(train.group_start_times)
        split_keys = np.arange(len(train)) if train.split_keys is None else train.split_keys
        return cls(targets, normalize_weights(train), folds, split_keys)

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def search_targets(self) -> np.ndarray:
        return self.targets[:, :MAX_SEARCH_TARGETS]

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[indices] for field in fields(self)))

    def sample_indices(self, max_count: int | None = None) -> np.ndarray:
        """Return the sorted indices of up to `max_count` or `MAX_SAMPLE_ROWS` random rows that have a weight."""
        indices = np.random.default_rng(0).permutation(np.flatnonzero(self.weights))
        return np.sort(indices[: max_count or MAX_SAMPLE_ROWS])

    def encode_out_of_fold(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each row's smoothed mean of `targets` over the other folds' rows with an equal entry in `values`."""
        distinct_values, codes = np.unique(values, return_inverse=True)
        _, out_of_fold = compute_target_means(codes, len(distinct_values), targets, self.weights, self.folds)
        return out_of_fold


def _assign_time_folds(times: np.ndarray) -> np.ndarray:
    """Return consecutive periods as folds. Random folds would give a row close neighbours that future rows lack."""
    return np.searchsorted(np.sort(times), times) * FOLD_COUNT // len(times)
