"""Seeded stratified folds, or expanding-window folds for rows with times. The rows of one group share a fold."""

import numpy as np
import pandas as pd

from stopwell.core.errors import SettingError
from stopwell.data.forecasting.panel import Panel
from stopwell.data.rows import Rows
from stopwell.data.splitting.hash_partition import MAX_MOVED_FRACTION, HashPartitioner
from stopwell.data.splitting.times import check_time_order

NO_FOLD = -1


def get_held_out_mask(rows: Rows, valid_count: int) -> np.ndarray:
    """Return a mask of the `rows` that some fold holds out. Their last `valid_count` are the valid split.

    With times, the earlier half of the rows has too little history to train on, and is never held out.
    """
    if rows.times is None:
        return np.ones(len(rows), bool)
    if panel := Panel.from_schema(rows.schema):
        return panel.assign_windows(rows.times) != NO_FOLD
    start_times = rows.group_start_times
    median_time = np.sort(start_times)[len(rows) // 2]
    return start_times >= start_times[len(rows) - valid_count :].min(initial=median_time)


def get_training_mask(rows: Rows, folds: np.ndarray, fold: int) -> np.ndarray:
    """Return a mask of the `rows` to train on while `fold` is held out.

    With times, those are the rows before the fold's first, which leaves out the later rows of an earlier group.
    """
    if rows.times is None:
        return folds != fold
    return rows.times < rows.times[folds == fold].min(initial=rows.times.max())


def _assign_by_time(rows: Rows, fold_count: int, valid_count: int) -> np.ndarray:
    if panel := Panel.from_schema(rows.schema):
        if fold_count != panel.window_count:
            hint = f"set this to {panel.window_count}" if panel.window_count > 1 else "remove this"
            raise SettingError(f"a forecast's folds are its backtest windows, so {hint}.", "folds")
        return panel.assign_windows(rows.group_start_times)
    start_times = rows.group_start_times
    held_out_times = np.sort(start_times[get_held_out_mask(rows, valid_count)])
    fold_start_times = held_out_times[np.arange(fold_count) * len(held_out_times) // fold_count]
    return fold_start_times.searchsorted(start_times, "right") + NO_FOLD


def _assign_by_hash(rows: Rows, fold_count: int, seed: int) -> np.ndarray:
    partitioner = HashPartitioner(rows, [1 / fold_count] * fold_count, seed, "folds")
    partitioner.balance_strata(MAX_MOVED_FRACTION)
    partitioner.split_confined_strata()
    partitioner.enforce_min_size(0.5)
    return partitioner.row_partitions


def _describe_row_count(rows: Rows) -> str:
    if rows.times is None:
        unit_count = len(pd.unique(rows.split_keys))
        unit_name = "groups or sets of duplicates"
    else:
        unit_count = len(pd.unique(rows.group_start_times))
        unit_name = "distinct times"
    return f"{len(rows):,} rows" if unit_count == len(rows) else f"{len(rows):,} rows, in {unit_count:,} {unit_name},"


def assign_folds(rows: Rows, fold_count: int, seed: int, valid_count: int = 0) -> np.ndarray:
    """Return each row's fold, from 0, or `NO_FOLD`. The last `valid_count` of `rows` are the valid split."""
    if rows.times is None:
        folds = _assign_by_hash(rows, fold_count, seed)
    else:
        folds = _assign_by_time(rows, fold_count, valid_count)
    for fold in range(fold_count):
        is_training = get_training_mask(rows, folds, fold)
        labels = rows.labels[is_training]
        if (folds == fold).sum() < 2 or not (labels != labels[:1]).any():
            raise SettingError(f"{_describe_row_count(rows)} are too few for {fold_count} folds.", "folds")
        if rows.times is not None:
            check_time_order(rows.times[is_training], rows.times[folds == fold], "folds")
    return folds.astype(np.int32)
