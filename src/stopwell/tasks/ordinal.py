"""Ordered classes. A model outputs one number, the rank, and a class's probability falls with its distance from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import ClassVar, Self

import numpy as np

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError
from stopwell.core.text import format_list
from stopwell.metrics.classification import compute_confusion_matrix, compute_log_probabilities, compute_quadratic_kappa
from stopwell.metrics.registry import CLASSIFICATION_METRICS
from stopwell.metrics.scoring import MetricValues
from stopwell.metrics.weights import RowWeights
from stopwell.records.sample_submission import SampleSubmission
from stopwell.records.schema import Schema
from stopwell.tasks.base import Task
from stopwell.tasks.classification import Classification
from stopwell.tasks.interfaces.labels import InferredSettings, StatedSettings, TargetColumn
from stopwell.tasks.interfaces.scoring import Offsets

THRESHOLD_SCALES = np.linspace(1, 2.5, 16)
THRESHOLD_SHIFTS = np.linspace(-0.3, 0.3, 7)


@dataclass(frozen=True)
class Ordinal(Classification):
    METRICS = (*CLASSIFICATION_METRICS, "qwk")
    TRAIN_METRICS = ()
    TRAINING_DEFAULTS: ClassVar[dict[str, float]] = {}
    MULTI_TARGET_TASK = None

    @property
    def description(self) -> str:
        return f"{self.class_count:,} ordered classes ({format_list(self.classes)})"

    # LabelReader

    @classmethod
    def from_column(cls, schema: Schema, column: TargetColumn) -> tuple[Self, list[str]]:
        task, notes = super().from_column(schema, column)
        if not column.order:
            if column.is_numeric:
                return task, notes
            raise SettingError(f"name the classes {format_list(task.classes)} from the lowest to the highest.", "order")
        listed_indices = dict.fromkeys(task._find_class_indices(column.order).tolist())
        missing = [name for index, name in enumerate(task.classes) if index not in listed_indices]
        if missing:
            raise SettingError(f"this lacks {format_list(map(repr, missing))}.", "order")
        classes = [task.classes[index] for index in listed_indices if index < task.class_count]
        return cls(replace(task.schema, classes=classes)), notes

    def read_labels(self, column: TargetColumn) -> tuple[np.ndarray, list[str]]:
        """Map a class that training lacks to the nearest class that it has, since only those have a rank."""
        labels, notes = super().read_labels(column)
        is_unseen = labels == self.class_count
        if not is_unseen.any():
            return labels, notes
        cells = column.cells[is_unseen]
        if column.order:
            ranks = {name.lower(): rank for rank, name in enumerate(column.order)}
            unseen_ranks = cells.str.lower().map(ranks)
            class_ranks = [ranks.get(name.lower(), np.inf) for name in self.classes]
        else:
            unseen_ranks = column.parse_numbers()[is_unseen]
            class_ranks = [float(name.replace(",", ".")) for name in self.classes]
        if unseen_ranks.hasnans:
            raise SettingError(f"this lacks {cells[unseen_ranks.isna()].iloc[0]!r}.", "order")
        labels[is_unseen] = np.abs(np.subtract.outer(unseen_ranks.to_numpy(float), class_ranks)).argmin(axis=1)
        return labels, [f"Test rows of a class that no training row has, counted as the nearest: {len(cells)}."]

    def infer_settings(
        self, labels: np.ndarray, sample: SampleSubmission | None, stated: StatedSettings
    ) -> InferredSettings:
        if sample and sample.classes:
            return {"metric": Candidate("loss", "the sample asks for probabilities")}
        return {"metric": Candidate("qwk", "the classes are ordered")}

    def validate_settings(self, labels: np.ndarray) -> None:
        self._reject_class_settings()

    def compute_label_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (first.astype(float) - second) ** 2

    # TrainingObjective. It is that of a regression, so some methods bypass those of `Classification`.

    @property
    def outputs(self) -> int:
        return 1

    @property
    def loss_name(self) -> str:
        return "squared"

    @property
    def _builtin_training_metric(self) -> str:
        return "qwk" if self.schema.metric == "qwk" else "accuracy"

    @cached_property
    def _standardized_ranks(self) -> np.ndarray:
        ranks = np.arange(self.class_count)
        deviations = ranks - np.average(ranks, weights=self.counts)
        return (deviations / (np.sqrt(np.average(deviations**2, weights=self.counts)) or 1)).astype(np.float32)

    def resolve_class_weights(self, weights_by_name: Mapping[str, float]) -> np.ndarray:
        return Task.resolve_class_weights(self, weights_by_name)

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return self._standardized_ranks[labels]

    def compute_encoding_targets(self, labels: np.ndarray) -> np.ndarray:
        return Task.compute_encoding_targets(self, labels)

    def compute_scores(self, outputs: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """Return each class's logit under a normal error whose variance is `temperature`."""
        return (outputs - self._standardized_ranks / 2) * self._standardized_ranks / temperature

    # PredictionScorer

    def _compute_expected_ranks(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(compute_log_probabilities(scores)) @ np.arange(self.class_count)

    def _compute_kappa(self, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights) -> float:
        return compute_quadratic_kappa(compute_confusion_matrix(decisions, labels, self.class_count, weights))

    def fit_decision_offsets(self, scores: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> Offsets:
        """Return the thresholds on the expected rank.

        Kappa rewards decisions that vary as much as the labels, which is more than expectations do. One scale and one
        shift determine all thresholds, since a separate threshold for a rare class would overfit its few rows.
        """
        if self._builtin_training_metric != "qwk" or not np.isfinite(scores).all():
            return None
        expected_ranks = self._compute_expected_ranks(scores)
        mean_rank = float(expected_ranks.mean())
        midpoints = np.arange(self.class_count - 1) + 0.5
        candidates = [
            mean_rank + (midpoints - mean_rank + shift) / scale
            for scale, shift in product(THRESHOLD_SCALES, THRESHOLD_SHIFTS)
        ]
        kappas = [
            self._compute_kappa(thresholds.searchsorted(expected_ranks), labels, weights) for thresholds in candidates
        ]
        return candidates[np.nan_to_num(kappas, nan=-1).argmax()].tolist()

    def decide(self, scores: np.ndarray, offsets: Offsets) -> np.ndarray:
        return np.searchsorted(offsets, self._compute_expected_ranks(scores)) if offsets else scores.argmax(axis=1)

    def compute_builtin_metrics(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, requested: set[str], weights: RowWeights
    ) -> MetricValues:
        values = super().compute_builtin_metrics(scores, decisions, labels, requested, weights)
        values["qwk"] = self._compute_kappa(decisions, labels, weights) if np.isfinite(scores).all() else math.nan
        return values

    # ResultPresenter

    @property
    def error_name(self) -> str:
        return "mean steps off"

    def compute_row_errors(self, decisions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.abs(decisions.astype(float) - labels)

    def describe_performance(self, decisions: np.ndarray, labels: np.ndarray) -> str:
        rank_errors = self.compute_row_errors(decisions, labels)
        return (
            f"It is right on {np.mean(rank_errors == 0):.1%} of them, "
            f"and at most one class off on {np.mean(rank_errors < 2):.1%}."
        )
