"""Any number of labels per row. Labels and decisions have a 0 or 1 for each of `schema.targets`, and scores a logit.

A label that a row leaves unknown is `UNLABELED`, and counts in no loss, threshold or metric.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy  # Its submodules load on first use, and `special` takes a quarter of a second.

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError, StopwellError
from stopwell.core.string_normalization import ValueIndex, compute_value_keys
from stopwell.core.text import format_list
from stopwell.metrics.calibration import fit_temperature
from stopwell.metrics.classification import ClassCounts, compute_macro_auc
from stopwell.metrics.registry import CLASSIFICATION_METRICS, get_metric
from stopwell.metrics.scoring import MetricValues, compute_count_metric, compute_decision_metrics
from stopwell.metrics.weights import RowWeights, average_labeled_cells, compute_weighted_mean
from stopwell.records.sample_submission import PredictionType, SampleSubmission
from stopwell.records.schema import Schema
from stopwell.tasks import flags, label_sets
from stopwell.tasks.base import Task
from stopwell.tasks.class_names import MAX_CLASSES, match_class_columns
from stopwell.tasks.classification import MAX_UNSEEN_FRACTION, SMOOTHING_KERNEL
from stopwell.tasks.interfaces.base import TaskBase
from stopwell.tasks.interfaces.labels import (
    UNLABELED,
    InferredSettings,
    LabelSummary,
    StatedSettings,
    TargetColumn,
    describe_missing_labels,
    has_fractions,
)
from stopwell.tasks.interfaces.presentation import ConfusionIndices, RowLabel
from stopwell.tasks.interfaces.scoring import BlendObjective, Offsets
from stopwell.tasks.interfaces.training import MAX_ENCODED_CLASSES

CANDIDATE_THRESHOLDS = np.linspace(-7, 3, 101)
"""On a label's logit."""
EPSILON = 1e-9
"""Keeps logits, logarithms and ratios finite."""
DEFAULT_SEPARATOR = ";"
NO_LABELS = "(none)"


@dataclass(frozen=True)
class MultiLabel(Task):
    METRICS = (*CLASSIFICATION_METRICS, "micro_f1")
    MULTI_TARGET_TASK = "multilabel"
    CHARTS = ("confusion",)
    MISTAKES_TITLE = "most confident mistakes"

    @property
    def classes(self) -> list[str]:
        return self.schema.targets

    @property
    def description(self) -> str:
        return f"any of {self.outputs:,} labels ({format_list(self.classes)})"

    def compute_probabilities(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.classes, scipy.special.expit(scores.astype(float)).T, strict=True))

    def _list_label_names(self, row_labels: RowLabel) -> list[str]:
        return [self.classes[index] for index in np.flatnonzero(row_labels == 1)]

    # LabelReader

    @classmethod
    def from_column(cls, schema: Schema, column: TargetColumn) -> tuple[Self, list[str]]:
        notes = []
        if column.separator is None:
            tick_columns = [part.name for part in column.parts if flags.is_tick_column(part)]
            names = [part.name for part in column.parts]
            schema = replace(schema, targets=names, tick_columns=tick_columns, label_type="whole")
            if tick_columns:
                notes.append(
                    f"Empty cells are read as 0 in the columns that never say no: {format_list(tick_columns)}."
                )
        else:
            spellings = label_sets.split_cells(column.cells, column.separator).value_counts().index.to_series()
            names = sorted(spellings[~compute_value_keys(spellings).duplicated()])
            schema = replace(schema, targets=names, separator=column.separator)
            empty_count = int((column.cells.isna() & ~column.is_unknown).sum())
            if empty_count:
                notes.append(f"Rows with an empty {column.name}, taken to have none of the labels: {empty_count:,}.")
        if not 2 <= len(names) <= MAX_CLASSES:
            raise SettingError(f"there are {len(names):,} labels, but there must be 2 to {MAX_CLASSES:,}.", "target")
        return cls(schema), notes

    def read_labels(self, column: TargetColumn) -> tuple[np.ndarray, list[str]]:
        if not any(part.cells.notna().any() for part in column.parts):
            return np.full((len(column.cells), self.outputs), UNLABELED, np.int8), []
        if self.schema.separator:
            return self._read_label_lists(column, self.schema.separator)
        columns = [flags.read_flags(part, part.name in self.schema.tick_columns) for part in column.parts]
        labels = np.column_stack(columns)
        return labels, describe_missing_labels(labels == UNLABELED)

    def _read_label_lists(self, column: TargetColumn, separator: str) -> tuple[np.ndarray, list[str]]:
        import pandas as pd

        entries = label_sets.split_cells(column.cells.reset_index(drop=True), separator)
        codes, spellings = entries.factorize()
        indices = ValueIndex(self.classes).find_indices(pd.Series(spellings, dtype="str").tolist())[codes]
        is_unseen = indices < 0
        labels = np.zeros((len(column.cells), self.outputs), np.int8)
        labels[column.is_unknown.to_numpy()] = UNLABELED
        labels[entries.index[~is_unseen], indices[~is_unseen]] = 1
        if not is_unseen.any():
            return labels, []
        names = format_list(map(repr, entries[is_unseen].unique()))
        if is_unseen.sum() > max(2, MAX_UNSEEN_FRACTION * len(entries)):
            raise StopwellError(f"it lists the labels {names}, but the training rows have {format_list(self.classes)}.")
        return labels, [f"Labels that no training row has, left out: {names}."]

    def infer_settings(
        self, labels: np.ndarray, sample: SampleSubmission | None, stated: StatedSettings
    ) -> InferredSettings:
        if sample and sample.answer == "probability":
            return {"metric": Candidate("loss", "the sample asks for probabilities")}
        return {"metric": Candidate("f1", "each label counts alike, however rare")}

    def validate_settings(self, labels: np.ndarray) -> None:
        self._reject_class_settings("Remove it: each label already gets a threshold of its own.")

    def get_labeled_mask(self, labels: np.ndarray) -> np.ndarray:
        return (labels != UNLABELED).any(axis=1)

    def compute_strata(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's rarest label."""
        is_positive = labels == 1
        order = is_positive.sum(axis=0).argsort(kind="stable")
        return np.where(is_positive.any(axis=1), order[is_positive[:, order].argmax(axis=1)], self.outputs)

    def compute_label_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return average_labeled_cells(first != second, (first != UNLABELED) & (second != UNLABELED))

    def summarize_labels(self, labels: np.ndarray) -> LabelSummary:
        return {"rows_per_class": dict(zip(self.classes, (labels == 1).sum(axis=0).tolist(), strict=True))}

    # TrainingObjective

    def fit(self, labels: np.ndarray) -> Self:
        return self

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def loss_name(self) -> str:
        return "binary"

    @property
    def _builtin_training_metric(self) -> str:
        return self.schema.metric if self.schema.metric in ("accuracy", "micro_f1") else "f1"

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.where(labels == UNLABELED, np.float32(np.nan), labels.astype(np.float32))

    def compute_encoding_targets(self, labels: np.ndarray) -> np.ndarray:
        frequent_labels = (labels == 1).sum(axis=0).argsort(kind="stable")[-MAX_ENCODED_CLASSES:]
        return self.encode_labels(labels[:, frequent_labels])

    def compute_scores(self, outputs: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        return outputs / temperature

    # PredictionScorer

    def is_comparable_to(self, other: TaskBase) -> bool:
        return super().is_comparable_to(other) and not set(other.classes).isdisjoint(self.classes)

    def _average_scores(self, member_scores: np.ndarray, member_weights: np.ndarray) -> np.ndarray:
        return scipy.special.logit(
            (scipy.special.expit(member_scores) * member_weights).sum(axis=0).clip(EPSILON, 1 - EPSILON)
        )

    def make_blend_objective(
        self, member_scores: list[np.ndarray], labels: np.ndarray, weights: RowWeights = None
    ) -> BlendObjective:
        likelihoods = np.stack(
            [scipy.special.expit(np.where(labels, scores, -scores), dtype=float) for scores in member_scores], -1
        )
        likelihoods += EPSILON
        likelihoods[labels == UNLABELED] = 1
        return lambda member_weights: compute_weighted_mean(-np.log(likelihoods @ member_weights).sum(axis=1), weights)

    def fit_temperature(self, scores: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> float:
        """Treat each labeled cell as a row of a binary classification."""
        is_labeled = labels != UNLABELED
        logits = np.column_stack([np.zeros(is_labeled.sum(), scores.dtype), scores[is_labeled]])
        cell_weights = None if weights is None else weights.repeat(is_labeled.sum(axis=1))
        return fit_temperature(logits, labels[is_labeled], cell_weights)

    def apply_temperature(self, scores: np.ndarray, temperature: float) -> np.ndarray:
        return scores / temperature

    def fit_decision_offsets(self, scores: np.ndarray, labels: np.ndarray, weights: RowWeights = None) -> Offsets:
        """Return the threshold on each label's logit that maximizes its F1. For `micro_f1`, all labels share one.

        A rare label has too few rows for a stable choice. So each row counts half by its label and half by the model's
        probability, which has the same expectation and less variance.
        """
        metric = self._builtin_training_metric
        if metric == "accuracy" or not np.isfinite(scores).all():
            return None
        cell_weights = (labels != UNLABELED) * (1.0 if weights is None else weights[:, None])
        bin_indices = CANDIDATE_THRESHOLDS.searchsorted(scores) * self.outputs + np.arange(self.outputs)

        def sum_above_thresholds(values: np.ndarray) -> np.ndarray:
            """Return each label's total of `values` in row 0, and its total above each threshold in the next rows."""
            sums = np.bincount(bin_indices.ravel(), values.ravel(), (len(CANDIDATE_THRESHOLDS) + 1) * self.outputs)
            sums = sums.reshape(-1, self.outputs)[::-1].cumsum(axis=0)[::-1]
            return sums.sum(axis=1, keepdims=True) if metric == "micro_f1" else sums

        positive_counts = sum_above_thresholds(cell_weights * (labels + scipy.special.expit(scores)) / 2)
        row_counts = sum_above_thresholds(cell_weights)
        half_f1 = positive_counts[1:] / (row_counts[1:] + positive_counts[0] + EPSILON)
        margin = len(SMOOTHING_KERNEL) // 2
        padded = np.pad(half_f1, ((margin, margin), (0, 0)), "edge")
        smoothed = np.lib.stride_tricks.sliding_window_view(padded, len(SMOOTHING_KERNEL), axis=0) @ SMOOTHING_KERNEL
        # A label that is unknown in every row keeps the default threshold.
        thresholds = np.where(row_counts[0] > 0, CANDIDATE_THRESHOLDS[smoothed.argmax(axis=0)], 0)
        return np.broadcast_to(thresholds, self.outputs).round(2).tolist()

    def decide(self, scores: np.ndarray, offsets: Offsets) -> np.ndarray:
        return (scores > (offsets or 0)).astype(np.int8)

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        if self.schema.separator:
            return np.array(self.format_labels(labels))
        return labels if np.isnan(labels).any() else labels.astype(np.int64)

    def predict_baseline(self, labels: np.ndarray) -> np.ndarray:
        priors = ((labels == 1).sum(axis=0) + 0.5) / ((labels != UNLABELED).sum(axis=0) + 1)
        return np.tile(scipy.special.logit(priors), (len(labels), 1))

    def compute_row_losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return average_labeled_cells(np.logaddexp(0, np.where(labels, -scores, scores)), labels != UNLABELED)

    def compute_class_counts(
        self, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights = None
    ) -> list[np.ndarray]:
        is_actual = labels == 1
        is_predicted = (decisions == 1) & (labels != UNLABELED)
        masks = (is_actual & is_predicted, is_actual, is_predicted)
        return [mask.sum(axis=0) if weights is None else weights @ mask for mask in masks]

    def compute_builtin_metrics(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, requested: set[str], weights: RowWeights
    ) -> MetricValues:
        if not np.isfinite(scores).all():
            return dict.fromkeys(self.METRICS, math.nan)
        values = {"loss": compute_weighted_mean(self.compute_row_losses(scores, labels), weights)}
        counts = ClassCounts(*self.compute_class_counts(decisions, labels, weights))
        with np.errstate(invalid="ignore"):
            values |= compute_decision_metrics(counts)
            values["micro_f1"] = float(compute_count_metric("micro_f1", counts))
        # Subset accuracy: a row is correct only if all its labels are.
        values["accuracy"] = compute_weighted_mean(1 - self.compute_row_errors(decisions, labels), weights)
        if "auc" in requested:
            values["auc"] = compute_macro_auc(scores, labels == 1, weights, labels != UNLABELED)
        return values

    def _compute_user_metric(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights
    ) -> float:
        """Pass a missing label to the user's function as NaN."""
        if (labels == UNLABELED).any():
            labels = self.encode_labels(labels)
        return super()._compute_user_metric(scores, decisions, labels, weights)

    def _get_user_metric_input(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return scipy.special.expit(scores)

    # SubmissionFormatter

    def parse_sample_submission(
        self, columns: Sequence[TargetColumn], metric: str | None
    ) -> tuple[PredictionType, list[str]]:
        if len(columns) == 1:
            return "label", []
        needs_probabilities = get_metric(metric or "").needs_probabilities or any(map(has_fractions, columns))
        classes = match_class_columns([column.name for column in columns], self.classes)
        return "probability" if needs_probabilities else "label", classes

    def get_default_submission_format(self) -> tuple[list[str], PredictionType, list[str]]:
        if get_metric(self.schema.metric).needs_probabilities:
            return self.classes, "probability", self.classes
        return self.schema.target_columns, "label", [] if self.schema.separator else self.classes

    def format_labels(self, labels: np.ndarray) -> list[str]:
        separator = self.schema.separator or DEFAULT_SEPARATOR
        return [separator.join(self._list_label_names(row_labels)) for row_labels in labels]

    def _format_flag_columns(self, labels: np.ndarray) -> dict[str, list[str]]:
        cells = np.where(labels == UNLABELED, "", labels.astype(str))
        return dict(zip(self.classes, cells.T.tolist(), strict=True))

    def format_columns(self, labels: np.ndarray) -> dict[str, list[str]]:
        return super().format_columns(labels) if self.schema.separator else self._format_flag_columns(labels)

    def format_submission(self, sample: SampleSubmission, scores: np.ndarray, decisions: np.ndarray) -> list[list[str]]:
        if sample.answer == "probability":
            return super().format_submission(sample, scores, decisions)
        if not sample.classes:
            return [self.format_labels(decisions)]
        columns = self._format_flag_columns(decisions)
        return [columns[name] for name in sample.classes]

    def find_unknown_labels(self, sample: SampleSubmission, columns: list[list[str]]) -> set[str]:
        if sample.classes:  # a column for each label
            return set()
        separator = self.schema.separator or DEFAULT_SEPARATOR
        labels = [label for cell in set(columns[0]) if cell for label in cell.split(separator)]
        return super().find_unknown_labels(sample, [labels])

    # ResultPresenter

    @property
    def error_name(self) -> str:
        return "share not wholly right"

    def compute_row_errors(self, decisions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return ((decisions != labels) & (labels != UNLABELED)).any(axis=1).astype(float)

    def describe_label(self, label: RowLabel) -> str:
        return format_list(self._list_label_names(label)) or NO_LABELS

    def describe_performance(self, decisions: np.ndarray, labels: np.ndarray) -> str:
        counts = self.compute_class_counts(decisions, labels)
        true_positives, actual, predicted = (max(class_counts.sum(), EPSILON) for class_counts in counts)
        return (
            f"It finds {true_positives / actual:.1%} of their labels, "
            f"and {true_positives / predicted:.1%} of those that it gives are right."
        )

    def find_worst_mistakes(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, max_count: int
    ) -> dict[int, str]:
        wrong_rows = np.flatnonzero(self.compute_row_errors(decisions, labels))
        order = np.argsort(-self.compute_row_losses(scores[wrong_rows], labels[wrong_rows]), kind="stable")
        return {row: self.describe_label(decisions[row]) for row in wrong_rows[order[:max_count]]}

    def get_confusion_indices(self, decisions: np.ndarray, labels: np.ndarray) -> ConfusionIndices:
        """Pair each missed label of a row with each wrongly predicted one, or with `NO_LABELS` if there is none."""
        is_missed = (labels == 1) & (decisions == 0)
        is_spurious = (labels == 0) & (decisions == 1)
        has_missed = is_missed.any(axis=1)
        has_spurious = is_spurious.any(axis=1)
        actual = np.column_stack([is_missed, has_spurious & ~has_missed])
        predicted = np.column_stack([is_spurious, has_missed & ~has_spurious])
        row_indices, actual_indices = np.nonzero(actual)
        pair_indices, predicted_indices = np.nonzero(predicted[row_indices])
        _, correct_indices = np.nonzero((labels == 1) & (decisions == 1))
        return (
            np.append(correct_indices, predicted_indices),
            np.append(correct_indices, actual_indices[pair_indices]),
            [*self.classes, NO_LABELS],
        )
