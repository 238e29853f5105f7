"""Permutation importance: how much the error on held-out rows rises when a column is shuffled."""

from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import pandas as pd

from stopwell.evaluation.intervals import Estimate, estimate_from_jackknife
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.explainability.context import ExplanationContext
from stopwell.metrics.registry import is_user_metric

MIN_ROWS = 100
MAX_SHUFFLES = 5
REPEAT_BUDGET_FRACTION = 0.25
"""Shuffling the same rows again narrows an interval little, so it may use only this much of the budget."""
CELLS_PER_CALL = 4_000_000


@dataclass(frozen=True)
class ColumnImportance:
    metric: str
    row_count: int
    increases: dict[str, Estimate]
    """Of `metric`, by column, the largest first."""


def get_min_cell_budget(column_count: int) -> int:
    """Return the `cell_budget` that gives each of `column_count` columns `MIN_ROWS` rows."""
    return MIN_ROWS * max(10, column_count) * (column_count + 1)


def shuffle_columns(table: pd.DataFrame, names: list[str], donors: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `table` for each of `names`, with that column taken from `donors`."""
    combined = pd.concat([table, donors], ignore_index=True)
    indices = np.tile(np.arange(len(table)), len(names))
    shuffled_names = np.repeat(np.array(names, object), len(table))
    columns = {name: combined[name].array.take(indices + len(table) * (shuffled_names == name)) for name in table}
    return pd.DataFrame(columns, copy=False)


def _choose_metric(context: ExplanationContext) -> str:
    """Return the metric that measures importance.

    It is the loss for classes, where an error count is too coarse, and for several targets, where the target with the
    largest scale would dominate a mean of raw errors.
    """
    task = context.task
    if task.classes or task.is_multi_output:
        return "loss"
    return "rmse" if is_user_metric(task.schema.metric) else task.training_metric


def measure_column_importance(context: ExplanationContext, cell_budget: int) -> ColumnImportance | None:
    """Shuffle each column, on about `cell_budget` cells. Return None unless the data is a table narrow enough."""
    names = list(context.rows.schema.columns)
    max_row_count = cell_budget // max(10, len(names)) // (len(names) + 1)
    if not context.rows.modality.is_tabular or max_row_count < MIN_ROWS:
        return None
    metric = _choose_metric(context)
    sampled = context.sample_indices(max_row_count)
    shuffle_count = np.clip(int(REPEAT_BUDGET_FRACTION * max_row_count / len(sampled)), 1, MAX_SHUFFLES)
    source_indices = np.tile(sampled, shuffle_count)
    rows = context.rows.take(source_indices)
    donors = context.rows.inputs.iloc[np.random.default_rng(0).integers(len(context.rows), size=len(source_indices))]
    task = context.task.replace_metric(metric)
    validation = ValidationPredictions.from_rows(task, [], rows)
    if not validation.has_groups and validation.times is None:  # The shuffles of one row are not independent.
        validation = replace(validation, groups=np.arange(len(source_indices)) % len(sampled))

    def compute_jackknife(scores: np.ndarray) -> np.ndarray:
        return validation.compute_jackknife((scores, task.decide(scores, None)))

    if context.reproduces_stored_scores:
        scores = context.stored_scores[source_indices]
    else:
        scores = context.predict_scores(rows.inputs, source_indices)
    baseline = compute_jackknife(scores)
    increases = {}
    for batch in batched(names, max(1, CELLS_PER_CALL // (len(rows) * len(names))), strict=False):
        scores = context.predict_scores(
            shuffle_columns(rows.inputs, list(batch), donors), np.tile(source_indices, len(batch))
        )
        for name, column_scores in zip(batch, np.split(scores, len(batch)), strict=True):
            increase = estimate_from_jackknife(compute_jackknife(column_scores) - baseline, metric, len(sampled))
            if increase:
                increases[name] = increase
    return ColumnImportance(metric, len(sampled), dict(sorted(increases.items(), key=lambda item: -item[1].value)))
