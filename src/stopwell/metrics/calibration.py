"""Temperature scaling of a classifier's logits."""

import math

import numpy as np

from stopwell.metrics.weights import RowWeights, compute_weighted_mean

MAX_TEMPERATURE = 50.0
"""The minimum is its reciprocal."""
MAX_NEWTON_STEPS = 30
RELATIVE_TOLERANCE = 1e-3


def fit_temperature(logits: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> float:
    """Return the divisor of `logits` that minimizes the cross-entropy, by Newton's method within a bracket.

    As in Platt scaling, targets are smoothed by 1 / (rows + 2). Otherwise a small validation set with no
    misclassified row would drive the temperature to zero.
    """
    scores = np.ascontiguousarray((logits - logits.max(axis=1, keepdims=True)).T, np.float32)
    smoothing = 1 / (len(labels) + 2)
    target_scores = (1 - smoothing) * scores[labels, np.arange(len(labels))] + smoothing * scores.mean(axis=0)
    mean_target_score = compute_weighted_mean(target_scores, weights)
    # The loss is convex in the inverse temperature, so the search is over that.
    inverse_temperature = 1.0
    lower_bound = 1 / MAX_TEMPERATURE
    upper_bound = MAX_TEMPERATURE
    for _ in range(MAX_NEWTON_STEPS):
        terms = np.exp(inverse_temperature * scores)
        normalizers = terms.sum(axis=0)
        terms *= scores
        expected_scores = terms.sum(axis=0) / normalizers
        slope = compute_weighted_mean(expected_scores, weights) - mean_target_score
        curvature = compute_weighted_mean((terms * scores).sum(axis=0) / normalizers - expected_scores**2, weights)
        if abs(slope) <= RELATIVE_TOLERANCE * inverse_temperature * curvature:
            break
        if slope > 0:
            upper_bound = inverse_temperature
        else:
            lower_bound = inverse_temperature
        proposal = inverse_temperature - slope / curvature if curvature > 0 else math.inf
        inverse_temperature = proposal if lower_bound < proposal < upper_bound else math.sqrt(lower_bound * upper_bound)
    return 1 / inverse_temperature
