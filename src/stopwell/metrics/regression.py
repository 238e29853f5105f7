"""The formulas of the regression metrics. Most return an error for each row, and the metric is their mean."""

import math

import numpy as np

from stopwell.metrics.weights import RowWeights, compute_weighted_mean

MIN_PREDICTED_MEAN = 1e-15
"""A deviance is infinite at a predicted mean of 0."""


def compute_squared_errors(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    return (predicted - actual) ** 2


def compute_absolute_errors(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    return np.abs(predicted - actual)


def compute_squared_log_errors(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the squared errors of `log(1 + value)`. Negative values count as 0."""
    return (np.log1p(np.maximum(predicted, 0)) - np.log1p(np.maximum(actual, 0))) ** 2


def compute_poisson_deviances(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    from scipy.special import xlogy  # slow to import, and early stopping in a user's script never needs it

    predicted = np.maximum(predicted, MIN_PREDICTED_MEAN)
    return 2 * (xlogy(actual, actual / predicted) - actual + predicted)


def compute_tweedie_deviances(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the deviances at the power 1.5, which suits amounts that are often exactly 0, such as insurance claims."""
    predicted_roots = np.sqrt(np.maximum(predicted, MIN_PREDICTED_MEAN))
    return 4 * (np.sqrt(actual) - predicted_roots) ** 2 / predicted_roots


def compute_r2(mean_squared_error: float, actual: np.ndarray, weights: RowWeights = None) -> float:
    """Return the coefficient of determination, or NaN if `actual` is constant."""
    variance = compute_weighted_mean((actual - compute_weighted_mean(actual, weights)) ** 2, weights)
    return 1 - mean_squared_error / (variance or math.nan)
