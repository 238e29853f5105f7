"""A model's predictions for the rows that it did not train on. This module imports no data library."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from stopwell.metrics.weights import RowWeights
from stopwell.tasks import Task

if TYPE_CHECKING:
    from stopwell.data.rows import Rows

JACKKNIFE_BLOCK_COUNT = 50
MIN_SERIES_COUNT = 10
"""A forecast of fewer series is divided into blocks of time, like any table with times."""

type Prediction = tuple[np.ndarray, np.ndarray]
"""A model's scores and its decisions."""


@dataclass(frozen=True)
class ValidationPredictions:
    task: Task
    labels: np.ndarray
    members: list[Prediction]
    """One for each seed."""
    keys: np.ndarray | None = None
    """A hash that identifies each row across revisions, or None if the rows' identity is unknown."""
    groups: np.ndarray | None = None
    """A hash of each row's group. The rows of a group are not independent evidence."""
    times: np.ndarray | None = None
    weights: RowWeights = None
    folds: np.ndarray | None = None
    has_series: bool = False
    """Whether `groups` are the series of a forecast, whose errors persist throughout a window and beyond it."""

    @classmethod
    def from_rows(cls, task: Task, members: list[Prediction], rows: Rows) -> Self:
        if rows.series is not None and len(np.unique(rows.series)) >= MIN_SERIES_COUNT:
            return cls(task, rows.labels, members, rows.keys, rows.series, None, rows.weights, has_series=True)
        groups = None if rows.groups is None else rows.split_keys
        return cls(task, rows.labels, members, rows.keys, groups, rows.times, rows.weights)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_groups(self) -> bool:
        return self.groups is not None and bool((self.groups != self.groups[0]).any())

    @property
    def block_ids(self) -> np.ndarray:
        """Each row's jackknife block. The rows of a group share one, and so do neighbours in time."""
        if self.groups is not None and self.has_groups:
            return np.unique(self.groups, return_inverse=True)[1] % JACKKNIFE_BLOCK_COUNT
        if self.times is not None:
            ranks = self.times.argsort(kind="stable").argsort()
            return ranks * min(JACKKNIFE_BLOCK_COUNT, len(self)) // len(self)
        return np.arange(len(self)) % JACKKNIFE_BLOCK_COUNT

    def take(self, indices: np.ndarray) -> Self:
        names = ("labels", "keys", "groups", "times", "weights", "folds")
        arrays = {name: array[indices] for name in names if (array := getattr(self, name)) is not None}
        members = [(scores[indices], decisions[indices]) for scores, decisions in self.members]
        return replace(self, members=members, **arrays)

    def compute_jackknife(self, prediction: Prediction) -> np.ndarray:
        """Return the main metric of `prediction` on all rows, followed by its value without each block."""
        compute_metric = self.task.make_metric_scorer(*prediction, self.labels, self.weights)
        block_ids = self.block_ids
        masks = (block_ids != block_id for block_id in (-1, *np.unique(block_ids)))
        with np.errstate(all="ignore"):
            return np.array([compute_metric(mask) if mask.any() else np.nan for mask in masks])
