"""One number for each series and future time. It is a regression with two more metrics."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError
from stopwell.metrics.registry import REGRESSION_METRICS
from stopwell.metrics.scoring import MetricValues
from stopwell.metrics.weights import RowWeights, compute_weighted_mean
from stopwell.records.sample_submission import SampleSubmission
from stopwell.tasks.interfaces.labels import InferredSettings, StatedSettings
from stopwell.tasks.regression import Regression

ABSOLUTE_METRICS = ("mae", "wape", "mase")


@dataclass(frozen=True)
class Forecast(Regression):
    """Under the metric `mase`, a row's weight is one over its series' scale, and counts in that metric and the loss."""

    METRICS: ClassVar[tuple[str, ...]] = (*REGRESSION_METRICS, "wape", "mase")
    MULTI_TARGET_TASK: ClassVar[str | None] = None
    MIN_BLEND_PRIOR: ClassVar[float] = 0.01
    """The best model differs between windows, however many rows each has. Backtests that left one out chose this."""

    def infer_settings(
        self, labels: np.ndarray, sample: SampleSubmission | None, stated: StatedSettings
    ) -> InferredSettings:
        return {"metric": Candidate("mae", "a few peaks would dominate a forecast's squared error")}

    def validate_settings(self, labels: np.ndarray) -> None:
        super().validate_settings(labels)
        if self.schema.metric == "wape" and not labels.any():
            raise SettingError("wape needs a target that is not always 0.", "metric")

    @property
    def loss_name(self) -> str:
        return "absolute" if self.schema.metric in ABSOLUTE_METRICS else "squared"

    @property
    def _builtin_training_metric(self) -> str:
        return {"wape": "mae", "mase": "mase"}.get(self.schema.metric) or super()._builtin_training_metric

    def to_learned_scale(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, or under the metric `rmsle` their logarithms."""
        return self._targets[0].apply_logarithm(values)

    def standardize(self, learned_values: np.ndarray) -> np.ndarray:
        """Return the outputs for which `compute_scores` gives `learned_values`."""
        return (learned_values - self._targets[0].centre) / self._targets[0].spread

    def compute_builtin_metrics(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, requested: set[str], weights: RowWeights
    ) -> MetricValues:
        scaled_values = {}
        if self.schema.metric == "mase" and weights is not None:
            scaled_values["loss"] = compute_weighted_mean(self.compute_row_losses(scores, labels), weights)
            scaled_values["mase"] = float(np.mean(weights * np.abs(decisions - labels)))
            weights = None
        values = super().compute_builtin_metrics(scores, decisions, labels, requested, weights)
        wape = values["mae"] / (compute_weighted_mean(np.abs(labels), weights) or math.nan)
        return values | {"wape": wape} | scaled_values
