"""Seeded holdout splits, by each row's split key or by time. The rows of one group stay in one split."""

from dataclasses import replace

import numpy as np
import pandas as pd

from stopwell.core.errors import SettingError
from stopwell.data.forecasting.panel import Panel
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting.hash_partition import MAX_MOVED_FRACTION, HashPartitioner, partition_by_hash
from stopwell.data.splitting.row_keys import assign_positional_keys
from stopwell.data.splitting.times import check_time_order

DEFAULT_TEST_FRACTION = 0.2
MAX_PURGED_FRACTION = 0.25
"""The largest fraction of the rows that a split by both time and group may leave out."""
CANDIDATE_SEED_COUNT = 200
UNLEARNABLE_CLASS_PENALTY = 100


def _select_by_hash(rows: Rows, fraction: float, dataset: Dataset, setting: str) -> np.ndarray:
    """Return a mask of about `fraction` of `rows`, for the split that `setting` sizes: `test`, `valid` or `rows`."""
    partitioner = HashPartitioner(rows, [fraction, 1 - fraction], dataset.seed, setting)
    if dataset.source or setting == "rows":
        partitioner.balance_strata(1)
    elif setting != "test":
        # A user's file can change. Its test rows follow from their hashes alone, so no training row ever becomes one.
        partitioner.balance_strata(MAX_MOVED_FRACTION)
    if round(fraction * len(rows)) and round((1 - fraction) * len(rows)):
        partitioner.enforce_min_size(0 if setting == "test" else 0.5)

    has_empty_partition = not partitioner.counts.sum(axis=0).all()
    has_one_training_stratum = np.count_nonzero(partitioner.counts[:, 1]) < 2
    needs_all_strata = setting == "valid" or (setting == "test" and (dataset.source or has_one_training_stratum))
    is_held_out = partitioner.row_partitions == 0
    if not needs_all_strata or has_empty_partition:
        return is_held_out
    partitioner.ensure_strata_in_training()
    if partitioner.counts[:, 0].any():
        return partitioner.row_partitions == 0
    # A group counts towards its first row's stratum alone, so all of a few groups can be moved although none had to be.
    strata = rows.task.compute_strata(rows.labels)
    return is_held_out if np.isin(strata, strata[~is_held_out]).all() else np.zeros(len(rows), bool)


def _select_latest(rows: Rows, fraction: float) -> np.ndarray:
    """Return a mask of about `fraction` of `rows`: the groups that begin last. Equal times stay together."""
    start_times = rows.group_start_times
    later_times = np.sort(start_times[start_times > start_times.min()])
    if not len(later_times):
        return np.zeros(len(rows), bool)
    row_count = max(1, round(len(rows) * fraction))
    return start_times >= later_times[-row_count:][0]


def _select_remaining(rows: Rows, is_held_out: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return a mask of the `rows` that remain for training.

    A group that begins before the cutoff cannot be held out, and its rows after the cutoff cannot be trained on.
    """
    if rows.times is None or rows.groups is None or not np.ptp(rows.times):
        return ~is_held_out
    is_earlier = rows.times < rows.times[is_held_out].min() if is_held_out.any() else np.zeros(len(rows), bool)
    if (~is_earlier & ~is_held_out).mean() > MAX_PURGED_FRACTION:
        raise SettingError(
            f"the groups of {dataset.group} overlap in {dataset.time}, so no later period holds only new ones. "
            "Remove `group` to validate on a later period of the same groups, or `time` to validate on new groups.",
            "group",
        )
    return is_earlier


def _split_indices(
    rows: Rows, indices: np.ndarray, fraction: float, dataset: Dataset, setting: str
) -> tuple[np.ndarray, np.ndarray]:
    """Split `indices` into those that remain and about `fraction` that are held out. An error is at `setting`."""
    subset = replace(rows, inputs=rows.inputs.iloc[:, :0], ids=None).take(indices)
    if subset.times is None:
        is_held_out = _select_by_hash(subset, fraction, dataset, setting)
    elif panel := Panel.from_schema(rows.schema):
        is_held_out = panel.assign_windows(subset.times) == panel.window_count - 1
    else:
        is_held_out = _select_latest(subset, fraction)
    is_remaining = ~is_held_out if setting == "rows" else _select_remaining(subset, is_held_out, dataset)
    if min(is_held_out.sum(), is_remaining.sum()) < 2 or not np.ptp(subset.labels[is_remaining], axis=0).any():
        unit_count = len(pd.unique(subset.split_keys))
        units = "" if unit_count == len(indices) else f", in {unit_count:,} groups or sets of duplicates,"
        raise SettingError(
            f"{len(indices):,} rows{units} are too few to hold out a fraction of {fraction:.3g}.", setting
        )
    return indices[is_remaining], indices[is_held_out]


def _get_test_fraction(dataset: Dataset) -> float:
    return dataset.test if isinstance(dataset.test, float) else DEFAULT_TEST_FRACTION


def split_dataset(source: dict[str, Rows], dataset: Dataset) -> dict[str, Rows]:
    """Return the `train`, `valid` and `test` rows. A test split in `source` is kept as it is."""
    rows = source["train"]
    if rows.keys is None:
        rows = assign_positional_keys(rows)
    indices = np.arange(len(rows))
    test = source.get("test")
    if test is None:
        indices, test_indices = _split_indices(rows, indices, _get_test_fraction(dataset), dataset, "test")
        test = rows.take(test_indices)
        check_time_order(None if rows.times is None else rows.times[indices], test.times, "test")
    if dataset.rows and dataset.rows > len(indices):
        raise SettingError(f"there are only {len(indices):,} rows outside the test split.", "rows")
    if dataset.rows and dataset.rows < len(indices):
        _, indices = _split_indices(rows, indices, dataset.rows / len(indices), dataset, "rows")
    train_indices, valid_indices = _split_indices(rows, indices, dataset.valid, dataset, "valid")
    parts = {"train": rows.take(train_indices), "valid": rows.take(valid_indices), "test": test}
    check_time_order(parts["train"].times, parts["valid"].times, "valid")
    return parts


def describe_purged_rows(source: dict[str, Rows], parts: dict[str, Rows], dataset: Dataset) -> list[str]:
    """Return a note for the user if rows of `source` are in none of `parts` because of `time` and `group`."""
    row_count = sum(map(len, source.values())) - sum(map(len, parts.values()))
    if dataset.rows or not row_count:
        return []
    return [f"Rows left out, since they lie in a held-out period but their group began before it: {row_count:,}."]


def find_most_balanced_seed(source: dict[str, Rows], dataset: Dataset, fold_count: int) -> int:
    """Return the seed whose hashes stratify the splits and folds best. With few rows, seeds differ widely in that."""
    rows = source["train"]
    split_keys = rows.split_keys
    assert split_keys is not None
    strata = rows.task.compute_strata(rows.labels)
    test_fraction = 0 if "test" in source else _get_test_fraction(dataset)
    fractions_by_purpose = {
        "test": [test_fraction, 1 - test_fraction],
        "valid": [dataset.valid, 1 - dataset.valid],
        "folds": [1 / fold_count] * fold_count,
    }

    def measure_imbalance(seed: int) -> float:
        """Return the sum over the purposes of the chi-squared statistic per degree of freedom."""
        imbalance = 0.0
        is_available = np.ones(len(rows), bool)
        for purpose, fractions in fractions_by_purpose.items():
            partitions = partition_by_hash(split_keys[is_available], fractions, seed, purpose)
            counts = np.zeros((strata.max() + 1, len(fractions)))
            np.add.at(counts, (strata[is_available], partitions), 1)
            expected_counts = counts.sum(axis=1, keepdims=True) * fractions
            imbalance += ((counts - expected_counts) ** 2 / (expected_counts + 0.5)).sum() / (len(fractions) - 1)
            if purpose == "test":
                is_only_in_test = (counts[:, 1] == 0) & (expected_counts[:, 1] > 0)
                imbalance += UNLEARNABLE_CLASS_PENALTY * is_only_in_test.sum()
                is_available = partitions == 1
        return imbalance

    return min(range(CANDIDATE_SEED_COUNT), key=measure_imbalance)
