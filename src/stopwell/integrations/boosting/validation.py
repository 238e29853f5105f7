"""A booster's predictions for its validation rows, in the form from which a tracked run gets its verdict."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy  # Its submodules load on first use, and `special` takes a quarter of a second.

from stopwell.stopping.validation import PerRowValidation, score_logits

type PredictionType = Literal["probabilities", "numbers"]

MIN_PROBABILITY = 1e-15


@dataclass(frozen=True)
class RegressionValidation(PerRowValidation):
    """Its `losses` are the squared errors of `predictions` against `labels`."""

    predictions: np.ndarray | None = None


def convert_logits(logits: np.ndarray) -> np.ndarray:
    """Return the probabilities for a column of `logits` for each class, or for only the second of two."""
    return (
        scipy.special.expit(logits.astype(float))
        if logits.ndim == 1
        else scipy.special.softmax(logits.astype(float), axis=1)
    )


def score_predictions(
    prediction_type: PredictionType, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray | None
) -> PerRowValidation | None:
    """Return each row's result, or None unless each row has one number or one class index as its label.

    For two classes, `predictions` may hold only the probability of the second. Empty `weights` are equal weights.
    """
    predictions = np.asarray(predictions, float)
    labels = np.ravel(labels).astype(float)
    if len(labels) != len(predictions):
        return None
    row_weights = np.asarray(weights, float) if weights is not None and len(weights) else np.ones(len(labels))
    if prediction_type == "numbers":
        losses = (predictions.ravel() - labels) ** 2
        if np.ptp(row_weights):
            return PerRowValidation(losses * row_weights / row_weights.mean())
        return RegressionValidation(losses, labels=labels, predictions=predictions.ravel())
    if (labels % 1).any():  # probabilities as labels
        return None
    probabilities = np.column_stack([1 - predictions, predictions]) if predictions.ndim == 1 else predictions
    return score_logits(np.log(probabilities.clip(MIN_PROBABILITY)), labels, row_weights=row_weights)
