"""How a task combines and calibrates scores, turns them into decisions, and computes metrics."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from stopwell.core import user_code
from stopwell.core.errors import StopwellError
from stopwell.metrics.registry import is_user_metric
from stopwell.metrics.scoring import MetricValues
from stopwell.metrics.weights import RowSelector, RowWeights, select_weights
from stopwell.tasks.interfaces.base import TaskBase

MIN_PROBABILITY = 1e-15
"""Keeps logarithms finite."""

type Offsets = list[float] | None
"""The parameters of a tuned decision, such as thresholds. None gives the task's default decision."""
type BlendObjective = Callable[[np.ndarray], float]
type MetricScorer = Callable[[RowSelector], float]


class PredictionScorer(TaskBase):
    METRICS: ClassVar[tuple[str, ...]]
    """The names in `metrics.registry` that can score this task."""
    MIN_BLEND_PRIOR: ClassVar[float] = 0.0
    """The least weight, against the mean log-likelihood, of the prior that a blend's parts weigh the same."""

    def is_comparable_to(self, other: TaskBase) -> bool:
        """Return whether a model of this task and a model of `other` can be scored on the same file."""
        return other.schema.task == self.schema.task

    # Ensembles and calibration.

    def combine_scores(self, member_scores: list[np.ndarray], member_weights: Sequence[float] = ()) -> np.ndarray:
        """Return the scores of the members' mean prediction. Without `member_weights`, all weigh the same."""
        if len(member_scores) == 1:
            return member_scores[0]
        weights = np.array(member_weights or np.ones(len(member_scores)), float)[:, None, None]
        return self._average_scores(np.stack(member_scores), weights / weights.sum())

    @abstractmethod
    def _average_scores(self, member_scores: np.ndarray, member_weights: np.ndarray) -> np.ndarray:
        """Average over the first axis of `member_scores`. `member_weights` broadcast to them and sum to 1."""

    @abstractmethod
    def make_blend_objective(
        self, member_scores: list[np.ndarray], labels: np.ndarray, weights: RowWeights = None
    ) -> BlendObjective:
        """Return a blend's negative log-likelihood per row, as a function of the weights of `member_scores`."""

    def fit_temperature(self, scores: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> float:
        """Return the temperature that calibrates `scores`, or 1 if the task has no probabilities."""
        return 1.0

    def apply_temperature(self, scores: np.ndarray, temperature: float) -> np.ndarray:
        return scores

    # Decisions.

    def fit_decision_offsets(self, scores: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> Offsets:
        """Return the `offsets` for `decide` that optimize the training metric on these validation rows."""
        return None

    @abstractmethod
    def decide(self, scores: np.ndarray, offsets: Offsets) -> np.ndarray:
        """Return each row's decision, in the same form as its label."""

    @abstractmethod
    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return `labels`, or decisions, with the values and the type that they have in the user's file."""

    @abstractmethod
    def predict_baseline(self, labels: np.ndarray) -> np.ndarray:
        """Return the scores of a constant model that is fitted to `labels`."""

    # Metrics.

    @abstractmethod
    def compute_row_losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray: ...

    def compute_class_counts(
        self, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights = None
    ) -> list[np.ndarray]:
        """Return the true positive, the actual and the predicted count of each of `classes`."""
        return []

    def compute_metrics(
        self, scores: np.ndarray, labels: np.ndarray, offsets: Offsets, monitor: str = "", weights: RowWeights = None
    ) -> MetricValues:
        """Return every metric, but an expensive one only if it is the schema's metric or `monitor`."""
        decisions = self.decide(scores, offsets)
        requested = {self.schema.metric, monitor.removeprefix("valid_")}
        values = self.compute_builtin_metrics(scores, decisions, labels, requested, weights)
        if is_user_metric(self.schema.metric):
            values[self.schema.metric_name] = self._compute_user_metric(scores, decisions, labels, weights)
        return values

    @abstractmethod
    def compute_builtin_metrics(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, requested: set[str], weights: RowWeights
    ) -> MetricValues:
        """Return the values of `METRICS`, but an expensive one only if it is in `requested`."""

    def replace_metric(self, metric: str) -> Self:
        """Return this task with `metric`, which is one of `METRICS`, as its main metric."""
        if metric == self.schema.metric:
            return self
        return replace(self, schema=replace(self.schema, metric=metric, metric_mode=None))

    def make_metric_scorer(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights = None
    ) -> MetricScorer:
        """Return the main metric as a function of the selected rows. A jackknife calls it once for each block."""
        metric = self.schema.metric

        def score_rows(rows: RowSelector) -> float:
            row_weights = select_weights(weights, rows)
            if is_user_metric(metric):
                return self._compute_user_metric(scores[rows], decisions[rows], labels[rows], row_weights)
            values = self.compute_builtin_metrics(scores[rows], decisions[rows], labels[rows], {metric}, row_weights)
            return values.get(metric, math.nan)

        return score_rows

    def _compute_user_metric(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights
    ) -> float:
        if not np.isfinite(scores).all():
            return math.nan
        if self.schema.metric_reads == "labels":
            arguments = (self.decode_labels(labels), self.decode_labels(decisions))
        else:
            arguments = (labels, self._get_user_metric_input(scores, labels))
        function = user_code.import_callable(self.schema.metric)
        if weights is None:
            value = function(*arguments)
        elif "sample_weight" in inspect.signature(function).parameters:
            value = function(*arguments, sample_weight=weights)
        else:
            raise StopwellError(f"the rows have weights, so {self.schema.metric} must take them as sample_weight.")
        if np.ndim(value) or not isinstance(value, int | float | np.number):
            raise StopwellError(f"{self.schema.metric} must return one number, not {type(value).__name__}.")
        return float(value)

    @abstractmethod
    def _get_user_metric_input(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the second argument of a user's metric: the probabilities, or the predicted numbers."""
