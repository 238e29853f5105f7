"""How a task defines what a backend trains on, and evaluates a validation check."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict
from typing import ClassVar, Self

import numpy as np

from stopwell.core.errors import SettingError
from stopwell.metrics.registry import is_user_metric
from stopwell.metrics.scoring import MetricValues
from stopwell.metrics.weights import RowWeights
from stopwell.records.schema import Schema
from stopwell.stopping.validation import Assessment, add_valid_prefix
from stopwell.tasks.interfaces.scoring import PredictionScorer

MAX_ENCODED_CLASSES = 8
"""The limit on the columns that target encoding adds for one categorical feature."""

type FittedValue = float | list[int] | list[list[float]]
type FittedState = dict[str, FittedValue]


class TrainingObjective(PredictionScorer):
    """`encode_labels`, `class_weights`, scores and metrics are valid only on the task that `fit` returns."""

    TRAIN_METRICS: ClassVar[tuple[str, ...]] = ()
    """The metrics that a backend computes on each training batch, besides the loss."""
    TRAINING_DEFAULTS: ClassVar[dict[str, float]] = {}
    """Training settings that suit only this task. A model family may adopt them."""

    @abstractmethod
    def fit(self, labels: np.ndarray) -> Self:
        """Return this task fitted to the training `labels`."""

    @property
    def fitted_state(self) -> FittedState:
        """What `fit` has learned, under the keys that a model's files store."""
        return {name: value for name, value in asdict(self).items() if name != "schema"}

    @classmethod
    def from_state(cls, schema: Schema, state: FittedState) -> Self:
        """Return the task whose `fitted_state` is `state`. An empty `state` gives an unfitted task."""
        return cls(schema, **state)

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of a backend's outputs for one row."""

    @property
    @abstractmethod
    def loss_name(self) -> str:
        """A key in each backend's table of losses."""

    @property
    def training_metric(self) -> str:
        """The metric that training optimizes. Main metrics that map to the same one give the same model."""
        return self.schema.metric if is_user_metric(self.schema.metric) else self._builtin_training_metric

    @property
    @abstractmethod
    def _builtin_training_metric(self) -> str: ...

    @property
    def class_weights(self) -> np.ndarray | None:
        """The weight of each class in the loss, if the setting `balance` is on."""
        return None

    def resolve_class_weights(self, weights_by_name: Mapping[str, float]) -> np.ndarray:
        """Return a weight for each class from the setting `class_weights`. Classes that it omits get 1."""
        raise SettingError(
            f"requires task 'classification', got {self.schema.task!r}. Set the dataset's `weight` column instead.",
            "training",
            "class_weights",
        )

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the targets that a backend trains on. Where a row lacks some of several labels, those are NaN."""
        return labels

    def compute_encoding_targets(self, labels: np.ndarray) -> np.ndarray:
        """Return the columns that target encoding averages over the rows of each category."""
        return self.encode_labels(labels).reshape(len(labels), -1)

    @abstractmethod
    def compute_scores(self, outputs: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """Return the scores for a backend's `outputs`."""

    def assess_validation(
        self, validation: tuple[np.ndarray, np.ndarray], calibrate: bool, monitor: str = "", weights: RowWeights = None
    ) -> Assessment:
        """Return the result of a validation check. `validation` holds a backend's outputs and the labels."""
        outputs, labels = validation
        temperature = 1.0
        if calibrate and np.isfinite(outputs).all():
            temperature = self.fit_temperature(self.compute_scores(outputs), labels, weights)
        scores = self.compute_scores(outputs, temperature)
        with np.errstate(all="ignore"):
            offsets = self.fit_decision_offsets(scores, labels, weights)
            values = self.compute_metrics(scores, labels, offsets, monitor, weights)
            errors = self._estimate_standard_errors(scores, labels, values) if np.isfinite(scores).all() else {}
        if weights is not None:
            # Unequal weights reduce the effective sample size (Kish, 1965).
            design_factor = math.sqrt(np.mean(weights**2)) / float(weights.mean())
            errors = {name: design_factor * error for name, error in errors.items()}
        return Assessment(add_valid_prefix(values), add_valid_prefix(errors), temperature)

    def _estimate_standard_errors(self, scores: np.ndarray, labels: np.ndarray, values: MetricValues) -> MetricValues:
        """Return the standard errors of those of the metric `values` that have a formula, for unweighted rows."""
        return {"loss": compute_standard_error(self.compute_row_losses(scores, labels))}


def compute_standard_error(row_values: np.ndarray) -> float:
    """Return the standard error of the mean of `row_values`."""
    return float(row_values.std()) / math.sqrt(len(row_values))
