"""Counts and other non-negative amounts. A model outputs the log of their mean, under a Poisson or Tweedie loss."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError
from stopwell.metrics.scoring import MetricValues, compute_metric_row_errors, compute_row_metric
from stopwell.metrics.weights import RowWeights, compute_weighted_mean
from stopwell.records.sample_submission import SampleSubmission
from stopwell.tasks.interfaces.labels import InferredSettings, StatedSettings, TargetColumn
from stopwell.tasks.interfaces.scoring import MIN_PROBABILITY, BlendObjective
from stopwell.tasks.regression import Regression

MAX_LOG_MEAN = 30
DEVIANCE_METRICS = ("poisson", "tweedie")


@dataclass(frozen=True)
class Counts(Regression):
    METRICS = ("loss", *DEVIANCE_METRICS, "rmse", "mae", "r2")
    MULTI_TARGET_TASK = None

    @property
    def description(self) -> str:
        return "a count"

    # LabelReader

    def read_labels(self, column: TargetColumn) -> tuple[np.ndarray, list[str]]:
        is_negative = column.parse_numbers() < 0
        if is_negative.any():
            line = is_negative.idxmax()
            raise SettingError(
                f"counts are 0 or more, but {column.name} is {column.cells[line]} in line {line}.", "task"
            )
        return super().read_labels(column)

    def infer_settings(
        self, labels: np.ndarray, sample: SampleSubmission | None, stated: StatedSettings
    ) -> InferredSettings:
        if (labels % 1).any():
            return {"metric": Candidate("tweedie", "the amounts have fractions")}
        return {"metric": Candidate("poisson", "the amounts are whole numbers")}

    # TrainingObjective

    def fit(self, labels: np.ndarray) -> Self:
        """Scale the target to a mean of 1 without centering it, so that an output of 0 predicts the mean."""
        return replace(self, scales=[[0.0, float(labels.mean()) or 1.0]])

    @property
    def loss_name(self) -> str:
        return "tweedie" if self.schema.metric == "tweedie" else "poisson"

    @property
    def _builtin_training_metric(self) -> str:
        return self.loss_name

    def compute_scores(self, outputs: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        return np.exp(outputs.astype(np.float64).clip(-MAX_LOG_MEAN, MAX_LOG_MEAN)) * self._targets[0].spread

    # PredictionScorer

    def _average_scores(self, member_scores: np.ndarray, member_weights: np.ndarray) -> np.ndarray:
        return (member_scores * member_weights).sum(axis=0)

    def make_blend_objective(
        self, member_scores: list[np.ndarray], labels: np.ndarray, weights: RowWeights = None
    ) -> BlendObjective:
        """Use the quasi-likelihood, with the dispersion estimated from the rows."""
        member_means = np.stack(member_scores)[..., 0]

        def compute_objective(member_weights: np.ndarray) -> float:
            deviance = compute_weighted_mean(self._compute_cell_losses(member_weights @ member_means, labels), weights)
            return math.log(deviance + MIN_PROBABILITY) / 2

        return compute_objective

    def _compute_cell_losses(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return compute_metric_row_errors(self.loss_name, self._transform(predicted), self._transform(actual))

    def compute_builtin_metrics(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, requested: set[str], weights: RowWeights
    ) -> MetricValues:
        values = super().compute_builtin_metrics(scores, decisions, labels, requested, weights)
        values |= {name: compute_row_metric(name, decisions, labels, weights) for name in DEVIANCE_METRICS}
        return {name: values[name] for name in self.METRICS}
