"""A blend's weights, and its scores on rows that the weights were not fitted on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from stopwell.evaluation.intervals import estimate_from_jackknife
from stopwell.evaluation.validation_predictions import Prediction, ValidationPredictions
from stopwell.metrics.registry import get_loss_sign, get_metric
from stopwell.tasks import Task

CROSS_FIT_FOLDS = 10
DECIMALS = 4
MIN_PART_WEIGHT = 0.05
"""A part that would get less adds nothing that is worth loading it for."""
MAX_FITTED_SCORES = 300_000
"""Of each part, to fit on. A few weights need no more."""
MIN_GAIN_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class BlendWeights:
    weights: list[float]
    """0 for a part that is dropped."""
    temperature: float = 1.0

    def blend_scores(self, task: Task, parts: list[np.ndarray]) -> np.ndarray:
        used_parts = [scores for scores, weight in zip(parts, self.weights, strict=True) if weight]
        scores = task.combine_scores(used_parts, list(filter(None, self.weights)))
        return task.apply_temperature(scores, self.temperature)

    @classmethod
    def fit(cls, rows: ValidationPredictions) -> Self:
        """Fit the weights and the temperature. The members of `rows` are the parts."""
        stride = rows.members[0][0].size // MAX_FITTED_SCORES + 1
        rows = rows.take(np.arange(len(rows))[::stride])
        blend = cls(_fit_likelihood_weights(rows))
        if not get_metric(rows.task.schema.metric).is_likelihood:
            blend = blend._adjust_for_metric(rows)
        scores = blend.blend_scores(rows.task, _get_part_scores(rows))
        temperature = rows.task.fit_temperature(scores, rows.labels, rows.weights)
        return replace(blend, temperature=round(temperature, DECIMALS))

    def _adjust_for_metric(self, rows: ValidationPredictions) -> Self:
        """Move halfway or all the way to one part, if that improves the main metric significantly.

        A count of mistakes is too noisy an objective for a finer search.
        """
        task = rows.task
        sign = get_loss_sign(task.schema.mode)

        def predict_rows(blend: Self) -> Prediction:
            scores = blend.blend_scores(task, _get_part_scores(rows))
            return scores, task.decide(scores, task.fit_decision_offsets(scores, rows.labels, rows.weights))

        def compute_error(blend: Self) -> float:
            with np.errstate(all="ignore"):
                value = task.make_metric_scorer(*predict_rows(blend), rows.labels, rows.weights)(slice(None))
            return float(np.nan_to_num(sign * value, nan=np.inf))

        candidates = [
            replace(self, weights=weights.round(DECIMALS).tolist())
            for single_part in np.eye(len(self.weights))
            for weights in ((single_part + self.weights) / 2, single_part)
        ]
        best = min(candidates, key=compute_error)
        before, after = (rows.compute_jackknife(predict_rows(blend)) for blend in (self, best))
        gain = estimate_from_jackknife(after - before, task.schema.metric_name, len(rows))
        is_significant = gain and -sign * gain.value > MIN_GAIN_STANDARD_ERRORS * gain.standard_error
        return best if is_significant else self


def _get_part_scores(rows: ValidationPredictions) -> list[np.ndarray]:
    return [scores for scores, _ in rows.members]


def _fit_likelihood_weights(rows: ValidationPredictions) -> list[float]:
    """Return weights that sum to 1, dropping the lightest part and refitting until none is below `MIN_PART_WEIGHT`."""
    parts = _get_part_scores(rows)
    weights = np.ones(len(parts))
    while np.count_nonzero(weights) > 1:
        indices = np.flatnonzero(weights)
        weights[indices] = _maximize_likelihood([parts[index] for index in indices], rows)
        if weights[indices].min() >= min(MIN_PART_WEIGHT, 0.5 / len(indices)):
            break
        weights[indices[weights[indices].argmin()]] = 0
    return (weights / weights.sum()).round(DECIMALS).tolist()


def _maximize_likelihood(parts: list[np.ndarray], rows: ValidationPredictions) -> np.ndarray:
    """Return the weights of `parts` under a prior of one more row for each, so that few rows leave them near equal."""
    objective = rows.task.make_blend_objective(parts, rows.labels, rows.weights)
    prior = max(1 / len(rows), rows.task.MIN_BLEND_PRIOR)

    def compute_loss(logits: np.ndarray) -> float:
        weights = softmax(logits)
        return objective(weights) - np.log(weights).sum() * prior

    return softmax(minimize(compute_loss, np.zeros(len(parts)), method="L-BFGS-B", bounds=[(-10, 10)] * len(parts)).x)


def cross_fit_blend(rows: ValidationPredictions) -> np.ndarray:
    """Return each row's blended scores, under weights that were fitted without its block."""
    blended = np.empty(rows.members[0][0].shape)
    folds = rows.block_ids % CROSS_FIT_FOLDS
    for fold in np.unique(folds):
        mask = folds == fold
        blend = BlendWeights.fit(rows.take(np.flatnonzero(~mask)))
        blended[mask] = blend.blend_scores(rows.task, [scores[mask] for scores in _get_part_scores(rows)])
    return blended
