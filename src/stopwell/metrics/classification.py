"""The formulas of the classification metrics. They use only NumPy, because every validation check runs them."""

import math
from typing import NamedTuple

import numpy as np

from stopwell.metrics.weights import RowWeights, compute_weighted_mean, select_weights


class ClassCounts(NamedTuple):
    """Weighted row counts, with the classes on the last axis."""

    true_positives: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray


def compute_log_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the log-softmax of `logits` over their last axis, in float64."""
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def compute_log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the cross-entropy of each row."""
    return -compute_log_probabilities(logits)[np.arange(len(labels)), labels]


def compute_confusion_matrix(
    decisions: np.ndarray, labels: np.ndarray, class_count: int, weights: RowWeights = None
) -> np.ndarray:
    """Return the counts by actual class (rows) and predicted class (columns)."""
    cell_indices = labels.astype(np.int64) * class_count + decisions
    return np.bincount(cell_indices, weights, class_count**2).reshape(class_count, class_count)


def count_classes(
    decisions: np.ndarray, labels: np.ndarray, class_count: int, weights: RowWeights = None
) -> ClassCounts:
    is_correct = decisions == labels
    return ClassCounts(
        np.bincount(labels[is_correct], select_weights(weights, is_correct), class_count),
        np.bincount(labels, weights, class_count),
        np.bincount(decisions, weights, class_count),
    )


def _average_class_ratios(
    numerators: np.ndarray, denominators: np.ndarray, counts: ClassCounts, positive_index: int | None
) -> np.ndarray:
    """Return the ratio of the class `positive_index`, or else the mean over the classes that occur or are predicted."""
    ratios = numerators / np.where(denominators, denominators, 1)
    if positive_index is not None:
        return ratios[..., positive_index]
    return ratios.sum(axis=-1) / (counts.actual + counts.predicted > 0).sum(axis=-1)


def compute_accuracy(counts: ClassCounts, positive_index: int | None = None) -> np.ndarray:
    return counts.true_positives.sum(axis=-1) / counts.actual.sum(axis=-1)


def compute_precision(counts: ClassCounts, positive_index: int | None = None) -> np.ndarray:
    return _average_class_ratios(counts.true_positives, counts.predicted, counts, positive_index)


def compute_recall(counts: ClassCounts, positive_index: int | None = None) -> np.ndarray:
    return _average_class_ratios(counts.true_positives, counts.actual, counts, positive_index)


def compute_f1(counts: ClassCounts, positive_index: int | None = None) -> np.ndarray:
    return _average_class_ratios(2 * counts.true_positives, counts.actual + counts.predicted, counts, positive_index)


def compute_micro_f1(counts: ClassCounts, positive_index: int | None = None) -> np.ndarray:
    return 2 * counts.true_positives.sum(axis=-1) / (counts.actual + counts.predicted).sum(axis=-1)


def compute_quadratic_kappa(confusion_matrix: np.ndarray) -> float:
    """Return Cohen's kappa with quadratic weights, or NaN if no disagreement is expected by chance."""
    ranks = np.arange(len(confusion_matrix))
    costs = np.subtract.outer(ranks, ranks) ** 2
    chance_counts = np.outer(confusion_matrix.sum(axis=1), confusion_matrix.sum(axis=0)) / confusion_matrix.sum()
    return 1 - float((costs * confusion_matrix).sum()) / (float((costs * chance_counts).sum()) or math.nan)


def compute_macro_auc(
    scores: np.ndarray, is_positive: np.ndarray, weights: RowWeights = None, is_labeled: np.ndarray | None = None
) -> float:
    """Return the mean ROC AUC of the columns of `scores` that have both positive and negative rows.

    Only the cells where `is_labeled` count.
    """
    areas = []
    row_weights = np.ones(len(scores)) if weights is None else weights
    for index, (column, positive_mask) in enumerate(zip(scores.T, is_positive.T, strict=True)):
        cell_weights = row_weights if is_labeled is None else row_weights * is_labeled[:, index]
        positive_weights = cell_weights[positive_mask]
        negative_weights = cell_weights[~positive_mask]
        if positive_weights.any() and negative_weights.any():
            areas.append(
                _compute_binary_auc(column[positive_mask], positive_weights, column[~positive_mask], negative_weights)
            )
    return float(np.mean(areas)) if areas and np.isfinite(scores).all() else math.nan


def _compute_binary_auc(
    positive_scores: np.ndarray, positive_weights: np.ndarray, negative_scores: np.ndarray, negative_weights: np.ndarray
) -> float:
    """Return the probability that a positive row outscores a negative one. A tie counts half."""
    order = negative_scores.argsort()
    sorted_scores = negative_scores[order]
    cumulative_weights = np.append(0, negative_weights[order].cumsum())
    weights_below = cumulative_weights[sorted_scores.searchsorted(positive_scores, "left")]
    weights_up_to = cumulative_weights[sorted_scores.searchsorted(positive_scores, "right")]
    return compute_weighted_mean((weights_below + weights_up_to) / 2, positive_weights) / cumulative_weights[-1]


def compute_auc(logits: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> float:
    """Return the mean one-vs-rest ROC AUC."""
    scores = compute_log_probabilities(logits) if logits.shape[1] > 2 else logits[:, :1] - logits[:, 1:]
    return compute_macro_auc(scores, labels[:, None] == np.arange(scores.shape[1]), weights)
