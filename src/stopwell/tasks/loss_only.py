"""The task of a tracked script that reports a loss for each row, and no labels. A row's score is its loss."""

from dataclasses import dataclass

import numpy as np

from stopwell.metrics.scoring import MetricValues
from stopwell.metrics.weights import RowWeights, compute_weighted_mean
from stopwell.tasks.regression import Regression


@dataclass(frozen=True)
class LossOnlyTask(Regression):
    METRICS = ("loss", "perplexity")
    CHARTS = ()

    def compute_builtin_metrics(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, requested: set[str], weights: RowWeights
    ) -> MetricValues:
        values = {"loss": compute_weighted_mean(decisions, weights)}
        if "perplexity" in requested:
            values["perplexity"] = float(np.exp(values["loss"]))
        return values

    def describe_performance(self, decisions: np.ndarray, labels: np.ndarray) -> str:
        return ""
