"""Compute the registry's metrics by name, or all those of a task at once."""

import math

import numpy as np

from stopwell.metrics.classification import ClassCounts, compute_log_losses, count_classes
from stopwell.metrics.registry import BASIC_CLASSIFICATION_METRICS, DECISION_METRICS, METRICS
from stopwell.metrics.regression import compute_r2
from stopwell.metrics.weights import RowWeights, compute_weighted_mean

type MetricValues = dict[str, float]


def compute_count_metric(metric: str, counts: ClassCounts, positive_index: int | None = None) -> np.ndarray:
    """Return `metric` from `counts`, whose leading axes are kept.

    Precision, recall and F1 are those of the class `positive_index`, or else macro averages.
    """
    count_function = METRICS[metric].count_function
    assert count_function is not None, f"class counts do not determine {metric}"
    return count_function(counts, positive_index)


def compute_decision_metrics(counts: ClassCounts, positive_index: int | None = None) -> MetricValues:
    return {name: float(compute_count_metric(name, counts, positive_index)) for name in DECISION_METRICS}


def compute_classification_metrics(
    logits: np.ndarray,
    labels: np.ndarray,
    decisions: np.ndarray | None = None,
    positive_index: int | None = None,
    weights: RowWeights = None,
) -> MetricValues:
    """Return the log loss and the decision metrics. `decisions` defaults to the most probable classes."""
    if not np.isfinite(logits).all():
        # The argmax of NaNs is a valid class index, which would give a diverged model an accuracy.
        return dict.fromkeys(BASIC_CLASSIFICATION_METRICS, math.nan)
    if decisions is None:
        decisions = logits.argmax(axis=1)
    counts = count_classes(decisions, labels, logits.shape[1], weights)
    loss = compute_weighted_mean(compute_log_losses(logits, labels), weights)
    return {"loss": loss, **compute_decision_metrics(counts, positive_index)}


def compute_metric_row_errors(metric: str, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return an error for each row. Their mean is `metric`, or its square if it is the root of a mean."""
    row_function = METRICS[metric].row_function
    assert row_function is not None, f"{metric} is not a mean over rows"
    return row_function(predicted, actual)


def reduce_row_errors(metric: str, row_errors: np.ndarray, weights: RowWeights = None) -> float:
    """Return `metric` from the result of `compute_metric_row_errors`."""
    mean_error = compute_weighted_mean(row_errors, weights)
    return mean_error**0.5 if METRICS[metric].is_root_of_mean else mean_error


def compute_row_metric(metric: str, predicted: np.ndarray, actual: np.ndarray, weights: RowWeights = None) -> float:
    return reduce_row_errors(metric, compute_metric_row_errors(metric, predicted, actual), weights)


def compute_regression_metrics(predicted: np.ndarray, actual: np.ndarray, weights: RowWeights = None) -> MetricValues:
    """Return the RMSE, the MAE and R², and the RMSLE if `actual` has no negative value."""
    mean_squared_error = compute_weighted_mean(compute_metric_row_errors("rmse", predicted, actual), weights)
    values = {
        "rmse": mean_squared_error**0.5,
        "mae": compute_row_metric("mae", predicted, actual, weights),
        "r2": compute_r2(mean_squared_error, actual, weights),
    }
    if actual.min() >= 0:
        values["rmsle"] = compute_row_metric("rmsle", predicted, actual, weights)
    return values
