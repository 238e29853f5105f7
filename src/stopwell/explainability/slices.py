"""The slices of the held-out rows with the largest errors, each with an exact test against the other rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import gammaln, logsumexp

from stopwell.core.text import truncate_text
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.rows import Rows
from stopwell.evaluation.intervals import SIGNIFICANCE_LEVEL
from stopwell.records.schema import Schema
from stopwell.tasks import Task

BIN_COUNT = 5
MIN_ROWS = 15
"""In a slice, and outside it."""
MAX_COLUMNS = 300
MAX_ROWS = 20_000
MAX_SLICES = 5
LARGE_ERROR_QUANTILES = (0.5, 0.8, 0.95)
"""Where errors have a size, a slice is tested for its count of errors above each of these."""


@dataclass(frozen=True)
class Partition:
    """Disjoint slices of the rows."""

    codes: np.ndarray
    """Each row's slice, from 0."""
    get_name: Callable[[int], str]
    max_reported: int = 1
    min_code: int = 0
    """Rows with a lower code belong to no slice."""


@dataclass(frozen=True)
class ErrorSlice:
    name: str
    row_count: int
    error: float
    other_error: float
    """The mean error of all other rows."""
    p_value: float
    """One-sided, after Bonferroni's correction for all slices and thresholds that were tested."""

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class SliceAnalysis:
    slices: list[ErrorSlice]
    row_count: int
    independent_row_count: int
    """The rows that the tests count: one of each group, and one of each set of duplicates."""
    tested_count: int
    has_error_sizes: bool
    """False where each row is only right or wrong."""


def sample_rows(row_count: int) -> np.ndarray:
    """Return the indices of the rows to analyse: all, or a seeded sample of `MAX_ROWS`."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:MAX_ROWS])


def _partition_column(name: str, values: pd.Series, type_name: str, schema: Schema) -> Partition:
    """Slice by category or by quintile. Code 0 is for missing values."""
    column_type = COLUMN_TYPES[type_name]
    quantity = name
    if column_type.encoding == "words":
        quantity = f"the length of {name}"
        values = values.str.len().astype(float)
        column_type = COLUMN_TYPES["number"]
    codes, distinct_values = pd.factorize(values, sort=True)
    is_missing = codes < 0
    if column_type.encoding == "numbers" and len(distinct_values) > 2 * BIN_COUNT:
        codes = np.quantile(codes[~is_missing], np.arange(1, BIN_COUNT) / BIN_COUNT).searchsorted(codes)
    codes = np.where(is_missing, 0, codes + 1)

    def get_name(code: int) -> str:
        if code == 0:
            return f"{name} is empty"
        members = values[codes == code].sort_values()
        bounds = [column_type.format_value(bound, schema) for bound in (members.iloc[:1], members.iloc[-1:])]
        return f"{quantity} is {' to '.join(dict.fromkeys(bounds))}"

    return Partition(codes, get_name)


def partition_by_inputs(rows: Rows, first_columns: Iterable[str] = ()) -> list[Partition]:
    """Return a partition for each of up to `MAX_COLUMNS` columns, beginning with `first_columns`."""
    type_names = rows.schema.columns
    names = [
        name
        for name in dict.fromkeys([*first_columns, *type_names])
        if COLUMN_TYPES[type_names[name]].encoding not in ("pixels", "photos")
    ]
    return [_partition_column(name, rows.inputs[name], type_names[name], rows.schema) for name in names[:MAX_COLUMNS]]


def partition_by_labels(task: Task, labels: np.ndarray, target: str, has_inputs: bool) -> Iterator[Partition]:
    """Yield the partitions by class or by label. A number is sliced only without `has_inputs`.

    The extremes of a numeric target nearly always have the largest errors, and would hide the slices of the inputs.
    """
    if task.classes and task.is_multi_output:
        for label, column in zip(task.classes, labels.T, strict=True):
            yield Partition((column == 1).astype(int), {1: f"the labels include {label}"}.__getitem__, min_code=1)
    elif task.classes:
        names = {index: f"{target} is {name}" for index, name in enumerate(task.classes)}
        yield Partition(labels.astype(int), names.__getitem__, MAX_SLICES)
    elif not has_inputs:
        columns = labels.reshape(len(labels), -1).T
        for name, column in zip(task.schema.targets or [target], columns, strict=True):
            yield _partition_column(name, pd.Series([float(f"{value:.4g}") for value in column]), "number", task.schema)


def _compute_log_tail(hit_count: int, slice_size: int, total_hit_count: int, row_count: int) -> float:
    """Return the log p-value of Fisher's one-sided exact test, which is the hypergeometric tail from `hit_count`.

    In logarithms, slices stay in order where their p-values would underflow. Importing scipy.stats for this
    would also cost every report a second.
    """

    def compute_log_binomial(size: int, subset_size: int | np.ndarray) -> np.ndarray:
        return gammaln(size + 1) - gammaln(subset_size + 1) - gammaln(size - subset_size + 1)

    hit_counts = np.arange(hit_count, min(slice_size, total_hit_count) + 1)
    log_counts = compute_log_binomial(total_hit_count, hit_counts) + compute_log_binomial(
        row_count - total_hit_count, slice_size - hit_counts
    )
    return float(logsumexp(log_counts) - compute_log_binomial(row_count, slice_size))


def _mask_large_errors(errors: np.ndarray) -> list[np.ndarray]:
    """Return the rows above each distinct threshold; for errors of 0 and 1, just the mistakes."""
    smaller_errors = errors[errors < errors.max()]
    if not len(smaller_errors):
        return []
    thresholds = np.quantile(errors, LARGE_ERROR_QUANTILES, method="lower").clip(max=smaller_errors.max())
    return [errors > threshold for threshold in np.unique(thresholds)]


def _select_independent_rows(row_count: int, cluster_ids: np.ndarray | None) -> np.ndarray:
    if cluster_ids is None:
        return np.arange(row_count)
    order = np.random.default_rng(0).permutation(row_count)
    return order[np.unique(cluster_ids[order], return_index=True)[1]]


def find_error_slices(
    errors: np.ndarray, partitions: Iterable[Partition], cluster_ids: np.ndarray | None = None
) -> SliceAnalysis:
    """Return the slices of `partitions` whose mean of `errors` is above the other rows', the most significant first.

    Rows that share one of `cluster_ids` are not independent evidence, so the tests count one of them at random.
    """
    independent = _select_independent_rows(len(errors), cluster_ids)
    large_error_masks = _mask_large_errors(errors[independent])
    tested_count = 0
    candidates = []
    for partition in partitions:
        sizes = np.bincount(partition.codes)
        error_sums = np.bincount(partition.codes, errors)
        means = error_sums / sizes.clip(min=1)
        other_means = (errors.sum() - error_sums).clip(min=0) / (len(errors) - sizes).clip(min=1)
        is_tested = (sizes >= MIN_ROWS) & (len(errors) - sizes >= MIN_ROWS)
        is_tested[: partition.min_code] = False
        tested_count += int(is_tested.sum())
        codes = partition.codes[independent]
        independent_sizes = np.bincount(codes, minlength=len(sizes))
        hit_counts = [np.bincount(codes[mask], minlength=len(sizes)) for mask in large_error_masks]
        ranked = []
        for code in np.flatnonzero(is_tested & (means > other_means * (1 + 1e-9))).tolist():
            log_tails = [
                _compute_log_tail(counts[code], independent_sizes[code], int(counts.sum()), len(independent))
                for counts in hit_counts
            ]
            ranked.append((min(log_tails, default=0.0), other_means[code] - means[code], code))
        for log_tail, negative_excess, code in sorted(ranked)[: partition.max_reported]:
            candidates.append((log_tail, negative_excess, partition, code, sizes[code], means[code], other_means[code]))

    candidates.sort(key=lambda candidate: candidate[:2])
    slices = []
    for log_tail, _, partition, code, size, mean, other_mean in candidates[:MAX_SLICES]:
        p_value = min(1.0, float(np.exp(log_tail)) * tested_count * max(1, len(large_error_masks)))
        name = truncate_text(partition.get_name(code), 90)
        slices.append(ErrorSlice(name, int(size), float(mean), float(other_mean), p_value))
    return SliceAnalysis(slices, len(errors), len(independent), tested_count, not np.isin(errors, (0, 1)).all())
