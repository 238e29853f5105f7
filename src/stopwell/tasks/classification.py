"""One class per row. A label is an index into `schema.classes`; the next index is any class that training lacks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError, StopwellError, format_unknown_choice
from stopwell.core.string_normalization import ValueIndex
from stopwell.core.text import format_list
from stopwell.metrics.calibration import fit_temperature
from stopwell.metrics.classification import (
    ClassCounts,
    compute_auc,
    compute_log_losses,
    compute_log_probabilities,
    count_classes,
)
from stopwell.metrics.registry import CLASSIFICATION_METRICS, DECISION_METRICS, MACRO_ALIASES, get_loss_sign, get_metric
from stopwell.metrics.scoring import MetricValues, compute_classification_metrics, compute_count_metric
from stopwell.metrics.weights import RowSelector, RowWeights, compute_weighted_mean, select_weights
from stopwell.records.sample_submission import PredictionType, SampleSubmission
from stopwell.records.schema import Schema
from stopwell.stopping.validation import compute_standard_errors
from stopwell.tasks.base import Task
from stopwell.tasks.class_names import LABEL_TYPES, find_classes, infer_label_type, match_class_columns
from stopwell.tasks.interfaces.labels import (
    UNLABELED,
    InferredSettings,
    LabelSummary,
    StatedSettings,
    TargetColumn,
    has_fractions,
)
from stopwell.tasks.interfaces.presentation import ConfusionIndices, RowLabel
from stopwell.tasks.interfaces.scoring import MIN_PROBABILITY, BlendObjective, MetricScorer, Offsets
from stopwell.tasks.interfaces.training import MAX_ENCODED_CLASSES
from stopwell.tasks.positive import NEGATIVE_WORDS, POSITIVE_WORDS, infer_positive_class

MIN_IMBALANCE_RATIO = 4
"""The ratio of the largest class to the median other class from which `balance` defaults to true."""
MAX_UNSEEN_FRACTION = 0.05
"""More labels than this that training lacks suggest a different spelling, not a new class."""
SMOOTHING_KERNEL = (1, 2, 3, 2, 1)
"""For a metric over neighboring thresholds, so that a few rows cannot make a peak."""


@dataclass(frozen=True)
class Classification(Task):
    counts: list[int] = field(default_factory=list)
    """The number of training rows in each class."""

    METRICS: ClassVar[tuple[str, ...]] = CLASSIFICATION_METRICS
    TRAIN_METRICS: ClassVar[tuple[str, ...]] = ("accuracy",)
    TRAINING_DEFAULTS: ClassVar[dict[str, float]] = {"label_smoothing": 0.1}
    MULTI_TARGET_TASK: ClassVar[str | None] = "multilabel"
    CHARTS = ("calibration", "confusion")
    MISTAKES_TITLE = "most confident mistakes"

    @property
    def class_count(self) -> int:
        return len(self.classes)

    @property
    def description(self) -> str:
        return f"{self.class_count:,} classes ({format_list(self.classes)})"

    def compute_probabilities(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.classes, np.exp(compute_log_probabilities(scores)).T, strict=True))

    def _find_class_indices(self, names: Iterable[str]) -> np.ndarray:
        """Return the index of the class that each of `names` spells, or `class_count` if it spells none."""
        import pandas as pd

        indices = ValueIndex(self.classes).find_indices(pd.Series(names, dtype="str").tolist())
        return np.where(indices < 0, np.int32(self.class_count), indices)

    @cached_property
    def _positive_index(self) -> int | None:
        """The index of the class that the setting `positive` names."""
        name = self.schema.positive
        if name is None:
            return None
        if self.class_count != 2:
            raise SettingError(f"this is for two classes, but {self.schema.target} has {self.description}.", "positive")
        index = int(self._find_class_indices([name])[0])
        if index < self.class_count:
            return index
        # YAML 1.1 reads an unquoted `yes` or `no` as a boolean.
        synonyms = {"True": POSITIVE_WORDS, "False": NEGATIVE_WORDS}.get(name, set())
        indices = [index for index, label in enumerate(self.classes) if label.lower() in synonyms]
        if len(indices) == 1:
            return indices[0]
        raise SettingError(format_unknown_choice("class", name, self.classes), "positive")

    def _find_positive_class(self, column_name: str) -> str | None:
        """Return the class that a single probability in the column `column_name` refers to, if that is clear."""
        if self._positive_index is not None:
            return self.classes[self._positive_index]
        return infer_positive_class(self.classes, column_name, self.schema.target)

    # LabelReader

    @classmethod
    def from_column(cls, schema: Schema, column: TargetColumn) -> tuple[Self, list[str]]:
        classes, notes = find_classes(column)
        label_type = "text" if column.is_text else infer_label_type(classes)
        return cls(replace(schema, classes=classes, label_type=label_type)), notes

    def read_labels(self, column: TargetColumn) -> tuple[np.ndarray, list[str]]:
        codes, spellings = column.cells.factorize()
        labels = np.append(self._find_class_indices(spellings), np.int32(UNLABELED))[codes]
        is_unseen = labels == self.class_count
        unseen_count = is_unseen.sum()
        if not unseen_count:
            return labels, []
        names = format_list(map(repr, column.cells[is_unseen].unique()))
        if unseen_count > max(2, MAX_UNSEEN_FRACTION * len(labels)):
            raise StopwellError(
                f"{unseen_count:,} rows have the labels {names}, but the training rows have "
                f"{format_list(map(repr, self.classes))}. Match them with the setting `label_map`."
            )
        note = f"Test rows of a class that no training row has, counted as mistakes: {unseen_count} ({names})."
        return labels, [note]

    def infer_settings(
        self, labels: np.ndarray, sample: SampleSubmission | None, stated: StatedSettings
    ) -> InferredSettings:
        is_positive_stated = self._positive_index is not None  # which also validates the setting `positive`
        row_counts = np.bincount(labels, minlength=self.class_count)
        imbalance = row_counts.max() / max(1, np.median(np.sort(row_counts)[:-1]))
        is_imbalanced = bool(imbalance >= MIN_IMBALANCE_RATIO)
        is_balancing = is_imbalanced if stated.balance is None else stated.balance
        inferred: InferredSettings = {}
        if is_balancing:
            inferred["balance"] = Candidate(True, f"the largest class is {imbalance:.3g} times the median other")
        if sample and sample.classes:
            inferred["metric"] = Candidate("loss", "the sample asks for probabilities")
        elif is_balancing:
            inferred["metric"] = Candidate("f1", "the classes are imbalanced")
        else:
            inferred["metric"] = Candidate("accuracy", "the classes are treated as balanced")

        if sample and len(sample.classes) == 1:
            inferred["positive"] = Candidate(sample.classes[0], "the sample asks for its probability")
            return inferred
        positive = self._find_positive_class(self.schema.target) if self.class_count == 2 else None
        if not positive:
            return inferred
        metric = stated.metric or inferred["metric"].value
        is_dominant = is_imbalanced and self.classes[row_counts.argmax()] == positive
        if metric == "f1" and is_dominant and not is_positive_stated:
            # The F1 of a dominant class is nearly perfect for a model that always predicts it.
            inferred["metric"] = Candidate("macro_f1", "the class that means yes is by far the larger")
        elif is_positive_stated or metric not in MACRO_ALIASES:
            inferred["positive"] = Candidate(positive, "it means yes")
        return inferred

    def validate_settings(self, labels: np.ndarray) -> None:
        """Accept every setting. `infer_settings` has already validated `positive`."""

    def get_labeled_mask(self, labels: np.ndarray) -> np.ndarray:
        return labels != UNLABELED

    def compute_strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def compute_label_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first != second

    def summarize_labels(self, labels: np.ndarray) -> LabelSummary:
        row_counts = np.bincount(labels, minlength=self.class_count).tolist()
        return {"rows_per_class": dict(zip(self.classes, row_counts, strict=False))}

    # TrainingObjective

    def fit(self, labels: np.ndarray) -> Self:
        return replace(self, counts=np.bincount(labels, minlength=self.class_count).tolist())

    @property
    def outputs(self) -> int:
        return self.class_count

    @property
    def loss_name(self) -> str:
        return "cross_entropy"

    @property
    def _builtin_training_metric(self) -> str:
        """The metric that the decision is tuned for."""
        if not self.schema.balance:
            return "accuracy"
        return self.schema.metric if self.schema.metric in DECISION_METRICS else "f1"

    @cached_property
    def _log_priors(self) -> np.ndarray:
        return np.log(np.maximum(self.counts, 1) / sum(self.counts))

    @cached_property
    def class_weights(self) -> np.ndarray | None:
        """The inverse square root of each prior, with a mean of 1 over the rows. The full inverse trains noisily."""
        if not self.schema.balance:
            return None
        weights = np.exp(-self._log_priors / 2)
        return (weights / np.average(weights, weights=self.counts)).astype(np.float32)

    def resolve_class_weights(self, weights_by_name: Mapping[str, float]) -> np.ndarray:
        weights = np.ones(self.class_count, np.float32)
        for name, index in zip(weights_by_name, self._find_class_indices(list(weights_by_name)), strict=True):
            if index == self.class_count:
                raise SettingError(format_unknown_choice("class", name, self.classes), "training", "class_weights")
            weights[index] = weights_by_name[name]
        return weights

    def compute_encoding_targets(self, labels: np.ndarray) -> np.ndarray:
        """Return indicators of the most frequent classes. One class is always left out, as the others imply it."""
        column_count = min(MAX_ENCODED_CLASSES, self.class_count - 1)
        frequent_classes = np.argsort(self.counts, kind="stable")[::-1][:column_count]
        return (labels[:, None] == frequent_classes).astype(np.float32)

    def compute_scores(self, outputs: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """Return logits without the shift that `class_weights` cause, so that the probabilities stay calibrated."""
        logits = outputs if self.class_weights is None else outputs - np.log(self.class_weights)
        return logits / temperature

    def _estimate_standard_errors(self, scores: np.ndarray, labels: np.ndarray, values: MetricValues) -> MetricValues:
        return compute_standard_errors(scores, labels, values)

    # PredictionScorer

    def _average_scores(self, member_scores: np.ndarray, member_weights: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(compute_log_probabilities(member_scores) + np.log(member_weights))

    def make_blend_objective(
        self, member_scores: list[np.ndarray], labels: np.ndarray, weights: RowWeights = None
    ) -> BlendObjective:
        likelihoods = np.stack([np.exp(-compute_log_losses(scores, labels)) for scores in member_scores])
        likelihoods += MIN_PROBABILITY
        return lambda member_weights: compute_weighted_mean(-np.log(member_weights @ likelihoods), weights)

    def fit_temperature(self, scores: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> float:
        return fit_temperature(scores, labels, weights)

    def apply_temperature(self, scores: np.ndarray, temperature: float) -> np.ndarray:
        return scores / temperature

    def fit_decision_offsets(self, scores: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> Offsets:
        """Return the offset to add to each class's logit before the argmax.

        The candidates lie on one line, from the training priors toward uniform priors and past them. With two classes
        that is a search for a threshold.
        """
        if not self.schema.balance or not np.isfinite(scores).all():
            return None
        candidates = -np.linspace(-0.5, 1.5, 41)[:, None] * self._log_priors
        candidate_decisions = ((scores + offsets).argmax(axis=1) for offsets in candidates)
        if self.schema.metric_reads == "labels":
            values = [
                self._compute_user_metric(scores, decisions, labels, weights) for decisions in candidate_decisions
            ]
            objective = np.nan_to_num(-get_loss_sign(self.schema.mode) * np.array(values), nan=-np.inf)
        else:
            counts = [self.compute_class_counts(decisions, labels, weights) for decisions in candidate_decisions]
            stacked_counts = ClassCounts(*np.stack(counts, axis=1))
            objective = compute_count_metric(self._builtin_training_metric, stacked_counts, self._positive_index)
        smoothed = np.convolve(np.pad(objective, len(SMOOTHING_KERNEL) // 2, "edge"), SMOOTHING_KERNEL, "valid")
        tie_breaker = 1e-6 * np.abs(candidates).sum(axis=1)  # prefers small offsets
        return candidates[(smoothed - tie_breaker).argmax()].tolist()

    def decide(self, scores: np.ndarray, offsets: Offsets) -> np.ndarray:
        return (scores + (offsets or 0)).argmax(axis=1)

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        values = np.array(list(map(LABEL_TYPES[self.schema.label_type].parse, self.classes)))
        if labels.max() == self.class_count:
            # A class that training lacks needs a value that equals none of the others.
            values = np.append(values, "" if values.dtype.kind == "U" else values.min() - 1.0)
        return values[labels]

    def predict_baseline(self, labels: np.ndarray) -> np.ndarray:
        priors = (np.bincount(labels, minlength=self.class_count) + 0.5) / len(labels)
        return np.tile(np.log(priors), (len(labels), 1))

    def compute_row_losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return compute_log_losses(scores, labels)

    def compute_class_counts(
        self, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights = None
    ) -> list[np.ndarray]:
        return list(count_classes(decisions, labels, self.class_count, weights))

    def _pad_unseen_class(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return `scores`, with a column of `MIN_PROBABILITY` if `labels` have a class that training lacks."""
        if labels.max() < self.class_count:
            return scores
        return np.pad(compute_log_probabilities(scores), ((0, 0), (0, 1)), constant_values=math.log(MIN_PROBABILITY))

    def compute_builtin_metrics(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, requested: set[str], weights: RowWeights
    ) -> MetricValues:
        logits = self._pad_unseen_class(scores, labels)
        values = compute_classification_metrics(logits, labels, decisions, self._positive_index, weights)
        if self.class_count == 2 or "auc" in requested:
            values["auc"] = compute_auc(logits, labels, weights)
        return values

    def make_metric_scorer(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights = None
    ) -> MetricScorer:
        metric = self.schema.metric
        logits = self._pad_unseen_class(scores, labels)
        if metric == "loss":
            losses = compute_log_losses(logits, labels)
            return lambda rows: compute_weighted_mean(losses[rows], select_weights(weights, rows))
        if metric == "auc":
            return lambda rows: compute_auc(scores[rows], labels[rows], select_weights(weights, rows))
        if metric not in DECISION_METRICS:
            return super().make_metric_scorer(scores, decisions, labels, weights)

        def score_decisions(rows: RowSelector) -> float:
            counts = count_classes(decisions[rows], labels[rows], logits.shape[1], select_weights(weights, rows))
            return float(compute_count_metric(metric, counts, self._positive_index))

        return score_decisions

    def _get_user_metric_input(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.exp(compute_log_probabilities(self._pad_unseen_class(scores, labels)))

    # SubmissionFormatter

    def parse_sample_submission(
        self, columns: Sequence[TargetColumn], metric: str | None
    ) -> tuple[PredictionType, list[str]]:
        if len(columns) > 1:
            return "probability", match_class_columns([column.name for column in columns], self.classes)
        column = columns[0]
        values = column.cells.dropna().unique()
        are_labels = (self._find_class_indices(values) < self.class_count).all()
        needs_probability = get_metric(metric or "").needs_probabilities or (has_fractions(column) and not are_labels)
        if self.class_count == 2 and column.is_numeric and needs_probability:
            positive = self._find_positive_class(column.name)
            if positive is None:
                raise StopwellError(
                    f"{column.name} could be the probability of {' or of '.join(map(repr, self.classes))}. "
                    "Say which with the setting `positive`."
                )
            return "probability", [positive]
        if not are_labels and len(values) > 1:  # a constant is a placeholder
            raise StopwellError(
                f"its values are {format_list(values)}, but the classes are {format_list(self.classes)}. "
                "Match them with the setting `label_map`, or check the setting `task`."
            )
        return "label", []

    def get_default_submission_format(self) -> tuple[list[str], PredictionType, list[str]]:
        target = self.schema.target
        if self.schema.metric == "auc" and self.class_count == 2:
            positive = self._find_positive_class(target)
            if positive:
                return [target], "probability", [positive]
        if get_metric(self.schema.metric).needs_probabilities:
            return self.classes, "probability", self.classes
        return [target], "label", []

    def format_labels(self, labels: np.ndarray) -> list[str]:
        return np.array(self.classes)[labels].tolist()

    # ResultPresenter

    @property
    def error_name(self) -> str:
        return "share wrong"

    def compute_row_errors(self, decisions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (decisions != labels).astype(float)

    def describe_label(self, label: RowLabel) -> str:
        return self.classes[int(label)]

    def describe_performance(self, decisions: np.ndarray, labels: np.ndarray) -> str:
        majority_class = np.bincount(labels).argmax()
        return (
            f"It is right on {np.mean(decisions == labels):.1%} of them, where always answering "
            f"{self.describe_label(majority_class)} would be right on {np.mean(labels == majority_class):.1%}."
        )

    def find_worst_mistakes(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, max_count: int
    ) -> dict[int, str]:
        wrong_rows = np.flatnonzero(decisions != labels)
        confidences = np.exp(-compute_log_losses(scores[wrong_rows], decisions[wrong_rows]))
        order = np.argsort(-confidences, kind="stable")[:max_count]
        return {
            row: f"{self.describe_label(decisions[row])} ({confidence:.0%})"
            for row, confidence in zip(wrong_rows[order], confidences[order], strict=True)
        }

    def get_confusion_indices(self, decisions: np.ndarray, labels: np.ndarray) -> ConfusionIndices:
        return decisions, labels, self.classes
