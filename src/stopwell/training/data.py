"""Divide a dataset's train and valid rows for each member of an experiment, and cache their features."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np

from stopwell.data.rows import Rows
from stopwell.data.splitting.folds import NO_FOLD, assign_folds, get_training_mask
from stopwell.features.base import Features, Inputs
from stopwell.features.factory import fit_features
from stopwell.features.settings import FeatureConfig
from stopwell.metrics.weights import RowWeights
from stopwell.tasks.base import Task
from stopwell.tasks.interfaces.scoring import Offsets

Subset = int | Literal["train", "all"]
"""The rows to train on: those outside the fold with this index, the train split, or train + validation."""


class Examples(NamedTuple):
    inputs: Inputs
    labels: np.ndarray
    weights: RowWeights = None


@dataclass(frozen=True)
class PreparedSplit:
    """Features that were fitted on a subset, and its train and validation rows transformed by them."""

    features: Features
    files: dict[str, bytes]
    """The serialised `features`."""
    train: Examples
    valid: Examples


@dataclass
class TrainingData:
    splits: list[Path] | list[Rows]
    """Train and valid. Files are read on demand, since a table's raw rows would double the memory."""
    folds: np.ndarray | None = None
    """The fold of each row of train, and then of valid."""
    cache_size: int = 1
    """The number of prepared subsets that a worker caches."""
    _cache: dict[tuple[str, Subset], PreparedSplit] = field(default_factory=dict, init=False)

    @classmethod
    def from_files(cls, files: list[Path], fold_count: int | None, seed: int, cache_size: int = 1) -> Self:
        data = cls([file.resolve() for file in files], cache_size=cache_size)
        if fold_count:
            train, valid = data._load_splits(with_inputs=False)
            data.folds = assign_folds(Rows.concatenate([train, valid]), fold_count, seed, len(valid))
        return data

    def _load_splits(self, with_inputs: bool = True) -> list[Rows]:
        return [Rows.load(split, inputs=with_inputs) if isinstance(split, Path) else split for split in self.splits]

    @property
    def cached_bytes(self) -> int:
        """An estimate of the size of a worker's cache."""
        return self.cache_size * sum(split.stat().st_size for split in self.splits if isinstance(split, Path))

    def load_into_memory(self) -> Self:
        """Return a copy that holds the rows themselves, for workers that share no disk with this process."""
        return replace(self, splits=self._load_splits())

    def _load_subset(self, subset: Subset, with_inputs: bool = True) -> tuple[Rows, Rows]:
        """Return the rows that a member of `subset` trains on, and those that it is validated on."""
        train, valid = self._load_splits(with_inputs)
        if subset == "train":
            return train, valid
        all_rows = Rows.concatenate([train, valid])
        if subset == "all":
            return all_rows, valid
        assert self.folds is not None
        train_indices = np.flatnonzero(get_training_mask(all_rows, self.folds, subset))
        valid_indices = np.flatnonzero(self.folds == subset)
        return all_rows.take(train_indices), all_rows.take(valid_indices)

    def prepare_subset(self, feature_config: FeatureConfig, subset: Subset) -> tuple[PreparedSplit, float]:
        """Return `subset` with features fitted on its training rows alone, and the seconds that this call took."""
        key = (feature_config.model_dump_json(), subset)
        start_time = time.monotonic()
        if key not in self._cache:
            if len(self._cache) == self.cache_size:
                del self._cache[next(iter(self._cache))]
            train, valid = self._load_subset(subset)
            features, train_inputs = fit_features(train, feature_config)
            train_examples = Examples(train_inputs, train.labels, train.weights)
            valid_examples = Examples(features.transform(valid.inputs), valid.labels, valid.weights)
            self._cache[key] = PreparedSplit(features, features.serialize(), train_examples, valid_examples)
        return self._cache[key], time.monotonic() - start_time

    def load_validation_labels(self, subset: Subset) -> tuple[Task, np.ndarray]:
        """Return the task as fitted on the training rows of `subset`, and the labels of its validation rows."""
        train, valid = self._load_subset(subset, with_inputs=False)
        return train.task.fit(train.labels), valid.labels

    @property
    def validation_folds(self) -> np.ndarray | None:
        """The fold of each row that has one."""
        return None if self.folds is None else self.folds[self.folds != NO_FOLD]

    def merge_fold_scores(self, member_scores: list[np.ndarray]) -> list[np.ndarray]:
        """Return each seed's out-of-fold scores in row order, from each member's scores on its validation rows."""
        folds = self.validation_folds
        if folds is None:
            return member_scores
        fold_count = folds.max() + 1
        row_order = folds.argsort(kind="stable").argsort()
        return [
            np.concatenate(member_scores[start : start + fold_count])[row_order]
            for start in range(0, len(member_scores), fold_count)
        ]

    def fit_offsets(self, seed_scores: list[np.ndarray]) -> Offsets:
        """Return the decision offsets for the mean of `seed_scores`, which are each seed's validation scores."""
        train, valid = self._load_splits(with_inputs=False)
        task = train.task.fit(train.labels)
        if self.folds is not None:
            valid = Rows.concatenate([train, valid]).take(np.flatnonzero(self.folds != NO_FOLD))
        return task.fit_decision_offsets(task.combine_scores(seed_scores), valid.labels, valid.weights)
