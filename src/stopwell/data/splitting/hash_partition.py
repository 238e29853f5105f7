"""Partition rows by the hash of their split keys, so that a row's partition hardly depends on the other rows."""

from collections.abc import Sequence

import numpy as np

from stopwell.core import hashing
from stopwell.data.rows import Rows

MAX_MOVED_FRACTION = 0.005
"""The fraction of rows that may override their hash to balance classes. Two versions of a file differ by twice this."""
MAX_MOVES = 3000
PURPOSES = ("test", "valid", "folds", "rows")
"""Each has independent random values. Its index salts the hash, so the order must not change."""


def partition_by_hash(split_keys: np.ndarray, fractions: Sequence[float], seed: int, purpose: str) -> np.ndarray:
    """Return the index of each key's partition, where `fractions` are the partitions' expected sizes."""
    salt = hashing.mix_hash(np.array([seed]), PURPOSES.index(purpose))
    uniform_values = hashing.mix_hash(split_keys, salt) / 2.0**64
    return np.searchsorted(np.cumsum(fractions)[:-1], uniform_values, "right")


class HashPartitioner:
    """A partition by hash, and adjustments that move as few units as possible.

    A unit is the rows that share a split key. It counts towards the stratum of its first row.
    """

    def __init__(self, rows: Rows, fractions: Sequence[float], seed: int, purpose: str) -> None:
        assert rows.split_keys is not None
        unit_keys, first_indices, self._row_units, self._unit_sizes = np.unique(
            rows.split_keys, return_index=True, return_inverse=True, return_counts=True
        )
        self._unit_strata = rows.task.compute_strata(rows.labels)[first_indices]
        self._unit_partitions = partition_by_hash(unit_keys, fractions, seed, purpose)
        self._fractions = np.array(fractions)
        self.counts = np.zeros((self._unit_strata.max() + 1, len(fractions)))
        """The number of rows by stratum and partition."""
        np.add.at(self.counts, (self._unit_strata, self._unit_partitions), self._unit_sizes)

    @property
    def row_partitions(self) -> np.ndarray:
        return self._unit_partitions[self._row_units]

    def _move_unit(self, is_candidate: np.ndarray, partition: int, size_limit: float = np.inf) -> int:
        """Move the first candidate unit with fewer than `size_limit` rows to `partition`, and return its size or 0."""
        is_eligible = is_candidate & (self._unit_sizes < size_limit)
        unit = is_eligible.argmax()
        if not is_eligible[unit]:
            return 0
        size = int(self._unit_sizes[unit])
        stratum = self._unit_strata[unit]
        self.counts[stratum, self._unit_partitions[unit]] -= size
        self.counts[stratum, partition] += size
        self._unit_partitions[unit] = partition
        return size

    def enforce_min_size(self, min_fraction: float) -> None:
        """Move units until each partition has at least 2 rows and `min_fraction` of its expected size."""
        expected_sizes = self._fractions * self._unit_sizes.sum()
        min_sizes = np.maximum(2, min_fraction * expected_sizes)
        while True:
            sizes = self.counts.sum(axis=0)
            deficits = min_sizes - sizes
            if deficits.max() <= 0:
                return
            source = int((sizes - expected_sizes).argmax())
            destination = int(deficits.argmax())
            if not self._move_unit(self._unit_partitions == source, destination, sizes[source] - sizes[destination]):
                return

    def balance_strata(self, max_moved_fraction: float) -> None:
        """Move up to `max_moved_fraction` of the rows towards the expected counts, the least balanced stratum first."""
        expected_counts = self.counts.sum(axis=1, keepdims=True) * self._fractions
        scale = np.sqrt(expected_counts + 1)
        row_budget = max_moved_fraction * self._unit_sizes.sum()
        for _ in range(MAX_MOVES):
            excess = self.counts - expected_counts
            excess_range = np.ptp(excess, axis=1)
            imbalance = np.where(excess_range > 1, np.abs(excess / scale).max(axis=1), 0)
            stratum = imbalance.argmax()
            if row_budget < 1 or not imbalance[stratum]:
                return
            is_candidate = (self._unit_strata == stratum) & (self._unit_partitions == excess[stratum].argmax())
            size_limit = min(excess_range[stratum], row_budget + 1e-9)
            moved_count = self._move_unit(is_candidate, int(excess[stratum].argmin()), size_limit)
            if not moved_count:
                scale[stratum] = np.inf  # no unit of this stratum fits, so it is not chosen again
            row_budget -= moved_count

    def split_confined_strata(self) -> None:
        """Move one unit of each stratum that lies in a single partition to the next, so that each fold can learn it."""
        for stratum in np.flatnonzero((self.counts > 0).sum(axis=1) == 1):
            is_in_stratum = self._unit_strata == stratum
            if is_in_stratum.sum() > 1:
                self._move_unit(is_in_stratum, (int(self.counts[stratum].argmax()) + 1) % len(self._fractions))

    def ensure_strata_in_training(self) -> None:
        """Give the last partition, which is the training one, a unit of each stratum that it lacks."""
        for stratum in np.flatnonzero(self.counts[:, -1] == 0):
            self._move_unit(self._unit_strata == stratum, len(self._fractions) - 1)
