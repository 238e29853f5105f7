"""Keep missing labels out of every loss. With several targets or labels, a missing one is NaN in the label matrix."""

from typing import NamedTuple

import numpy as np

from stopwell.features.base import Inputs
from stopwell.metrics.weights import RowWeights


class ExactPrediction(NamedTuple):
    """An output and a label whose loss is zero.

    A network's backend substitutes these constants at each missing label. That removes the label from the value and
    the gradient of any elementwise loss, including a user's loss that returns only a mean.
    """

    output: float
    label: float


EXACT_PREDICTIONS = {
    "squared": ExactPrediction(0.0, 0.0),
    "absolute": ExactPrediction(0.0, 0.0),
    "binary": ExactPrediction(-30.0, 0.0),
    "poisson": ExactPrediction(0.0, 1.0),
    "tweedie": ExactPrediction(0.0, 1.0),
}


def select_labeled_rows(
    inputs: Inputs, labels: np.ndarray, weights: RowWeights, loss: str
) -> tuple[Inputs, np.ndarray, RowWeights]:
    """Return `inputs`, `labels` and `weights` without the rows that are NaN in `labels`, one output's column.

    If no labeled row has any weight, return all rows with the constant label of `loss`, which fits a constant.
    """
    is_labeled = ~np.isnan(labels)
    if is_labeled.all():
        return inputs, labels, weights
    labeled_weights = None if weights is None else weights[is_labeled]
    if not is_labeled.any() or (labeled_weights is not None and not labeled_weights.any()):
        return inputs, np.full_like(labels, EXACT_PREDICTIONS[loss].label), weights
    return inputs[is_labeled], labels[is_labeled], labeled_weights
