"""One or several numbers per row. Scores have a column for each target: its prediction, in the target's units.

With one target, labels and decisions are vectors. With several, which `schema.targets` names, they have a column for
each. Each target is then learned as it would be alone, and a metric is the mean over the targets. A row may lack some
of them: those are NaN in its labels, and count in no loss or metric.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError, StopwellError
from stopwell.core.names import match_names, split_words
from stopwell.core.text import format_list, format_number
from stopwell.metrics.registry import REGRESSION_METRICS, get_metric
from stopwell.metrics.scoring import (
    MetricValues,
    compute_metric_row_errors,
    compute_regression_metrics,
    reduce_row_errors,
)
from stopwell.metrics.weights import RowWeights, average_labeled_cells, compute_weighted_mean, select_weights
from stopwell.records.sample_submission import PredictionType, SampleSubmission
from stopwell.records.schema import Schema
from stopwell.tasks.base import Task
from stopwell.tasks.interfaces.base import TaskBase
from stopwell.tasks.interfaces.labels import (
    InferredSettings,
    LabelSummary,
    StatedSettings,
    TargetColumn,
    describe_missing_labels,
)
from stopwell.tasks.interfaces.presentation import ChartArrays, ConfusionIndices, RowLabel
from stopwell.tasks.interfaces.scoring import MIN_PROBABILITY, BlendObjective, MetricScorer, Offsets
from stopwell.tasks.interfaces.submission import format_numbers
from stopwell.tasks.interfaces.training import FittedState, compute_standard_error
from stopwell.tasks.regression_target import RegressionTarget, has_long_positive_tail, read_numbers

MULTI_TARGET_NAME = "regressions"
"""The stored `schema.task` of a regression with several targets."""
QUANTILE_COUNT = 10
MAX_REPORTED_TARGETS = 6
"""The limit on the targets that get a separate metric and separate charts."""
MAX_DESCRIBED_TARGETS = 3


@dataclass(frozen=True)
class Regression(Task):
    scales: list[list[float]] = field(default_factory=list)
    """The centre and the spread of each target."""

    METRICS: ClassVar[tuple[str, ...]] = REGRESSION_METRICS
    MULTI_TARGET_TASK: ClassVar[str | None] = MULTI_TARGET_NAME
    CHARTS: ClassVar[tuple[str, ...]] = ("calibration of numbers", "residuals")
    MISTAKES_TITLE = "largest errors"

    @property
    def description(self) -> str:
        return f"{self.outputs:,} numbers" if self.is_multi_output else "a number"

    @cached_property
    def _targets(self) -> list[RegressionTarget]:
        names = self.schema.target_columns
        scales = self.scales or [[0.0, 1.0] for _ in names]
        is_logarithmic = self.schema.metric == "rmsle"
        return [
            RegressionTarget(name, centre, spread, is_logarithmic, name in self.schema.non_negative_targets)
            for name, (centre, spread) in zip(names, scales, strict=True)
        ]

    @cached_property
    def _target_suffixes(self) -> dict[str, str]:
        """By target, the suffix of the names of its separate metric and charts."""
        suffixes = ["_".join(split_words(name))[:60] for name in self.schema.targets[:MAX_REPORTED_TARGETS]]
        if not all(suffixes) or len(set(suffixes)) < len(suffixes):
            suffixes = [str(index + 1) for index in range(len(suffixes))]
        return dict(zip(self.schema.targets, suffixes, strict=False))

    def _to_label_shape(self, columns: np.ndarray) -> np.ndarray:
        """Return `columns`, which has one for each target, in the shape of labels."""
        return columns if self.is_multi_output else columns[:, 0]

    def _map_targets(
        self, function: Callable[[RegressionTarget, np.ndarray], np.ndarray], values: np.ndarray
    ) -> np.ndarray:
        """Apply `function` to each target's part of `values`. Several targets lie on the last axis."""
        if not self.is_multi_output:
            return function(self._targets[0], values)
        return np.stack([function(target, values[..., index]) for index, target in enumerate(self._targets)], axis=-1)

    def _transform(self, values: np.ndarray) -> np.ndarray:
        return self._map_targets(RegressionTarget.transform, values)

    def _iterate_labeled(
        self, labels: np.ndarray, *arrays: np.ndarray
    ) -> Iterator[tuple[RegressionTarget, list[np.ndarray]]]:
        """Yield each target that has labels, with its labeled rows of `labels` and of each of `arrays`."""
        matrices = [_to_matrix(array) for array in (labels, *arrays)]
        for index, target in enumerate(self._targets):
            is_labeled = ~np.isnan(matrices[0][:, index])
            if is_labeled.any():
                yield target, [matrix[:, index][is_labeled] for matrix in matrices]

    # LabelReader

    @classmethod
    def from_column(cls, schema: Schema, column: TargetColumn) -> tuple[Self, list[str]]:
        if len(column.parts) > 1:
            for part in column.parts:
                if not part.is_numeric:
                    raise SettingError(
                        f"several targets must all be numbers, or all be yes or no, but {part.name} holds classes. "
                        "Give it a dataset of its own.",
                        "target",
                    )
            schema = replace(schema, targets=[part.name for part in column.parts])
        elif schema.task == MULTI_TARGET_NAME:
            raise SettingError(f"{schema.task!r} needs several target columns, got only {column.name}.", "task")
        non_negative_targets = [
            name
            for name, part in zip(schema.target_columns, column.parts, strict=True)
            if not (part.parse_numbers() < 0).any()
        ]
        return cls(replace(schema, non_negative_targets=non_negative_targets)), []

    def read_labels(self, column: TargetColumn) -> tuple[np.ndarray, list[str]]:
        columns = np.column_stack([read_numbers(part) for part in column.parts])
        return self._to_label_shape(columns), describe_missing_labels(np.isnan(columns))

    def infer_settings(
        self, labels: np.ndarray, sample: SampleSubmission | None, stated: StatedSettings
    ) -> InferredSettings:
        has_long_tails = [has_long_positive_tail(values) for _, (values,) in self._iterate_labeled(labels)]
        if not any(has_long_tails):
            return {"metric": Candidate("rmse", "the target has no long positive tail")}
        if all(has_long_tails):
            return {"metric": Candidate("rmsle", "the target is positive, with a long tail")}
        return {"metric": Candidate("rmse", "not every target has a long positive tail")}

    def validate_settings(self, labels: np.ndarray) -> None:
        self._reject_class_settings()
        for target, (values,) in self._iterate_labeled(labels):
            if target.is_logarithmic and values.min() < 0:
                raise SettingError(
                    f"rmsle needs targets of 0 or more, but {target.name} goes down to {values.min():g}.", "metric"
                )

    def get_labeled_mask(self, labels: np.ndarray) -> np.ndarray:
        return ~np.isnan(_to_matrix(labels)).all(axis=1)

    def compute_strata(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's quantile of the first target."""
        ranks = _to_matrix(labels)[:, 0].argsort(kind="stable").argsort()
        return ranks * min(QUANTILE_COUNT, len(labels) // 10 + 1) // len(labels)

    def compute_label_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the squared difference in rank, averaged over the targets."""
        distances = []
        for first_values, second_values in zip(_to_matrix(first).T, _to_matrix(second).T, strict=True):
            sorted_values = np.sort(first_values)
            distances.append(
                (sorted_values.searchsorted(first_values) - sorted_values.searchsorted(second_values)) ** 2
            )
        return average_labeled_cells(np.column_stack(distances), _to_matrix(~np.isnan(first) & ~np.isnan(second)))

    def summarize_labels(self, labels: np.ndarray) -> LabelSummary:
        moments = {
            target.name: {"mean": float(f"{values.mean():.6g}"), "spread": float(f"{values.std():.6g}")}
            for target, (values,) in self._iterate_labeled(labels)
        }
        if self.is_multi_output:
            return {"targets": {name: moments.get(name) for name in self.schema.targets}}
        return {"target": moments[self.schema.target]} if moments else {}

    # TrainingObjective

    def fit(self, labels: np.ndarray) -> Self:
        scales = {target.name: target.fit_scale(values) for target, (values,) in self._iterate_labeled(labels)}
        return replace(
            self, scales=[scales.get(target.name, [target.centre, target.spread]) for target in self._targets]
        )

    @property
    def fitted_state(self) -> FittedState:
        """A single target's scale is stored as `centre` and `spread`, in place of `scales`."""
        state = super().fitted_state
        if self.is_multi_output:
            return state
        del state["scales"]
        return {"centre": self._targets[0].centre, "spread": self._targets[0].spread, **state}

    @classmethod
    def from_state(cls, schema: Schema, state: FittedState) -> Self:
        match state:
            case {"centre": float() | int() as centre, "spread": float() | int() as spread, **other_fields}:
                state = {"scales": [[centre, spread]], **other_fields}
        return super().from_state(schema, state)

    @property
    def outputs(self) -> int:
        return len(self._targets)

    @property
    def loss_name(self) -> str:
        return "absolute" if self.schema.metric == "mae" else "squared"

    @property
    def _builtin_training_metric(self) -> str:
        return self.schema.metric if self.schema.metric in ("mae", "rmsle") else "rmse"

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return self._transform(labels).astype(np.float32)

    def compute_scores(self, outputs: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        return self._map_targets(RegressionTarget.inverse_transform, outputs)

    def _estimate_standard_errors(self, scores: np.ndarray, labels: np.ndarray, values: MetricValues) -> MetricValues:
        loss_error = super()._estimate_standard_errors(scores, labels, values)
        if self.is_multi_output:
            return loss_error
        errors = {
            name: compute_standard_error(compute_metric_row_errors(name, scores[:, 0], labels))
            for name in dict.fromkeys(("rmse", *self.METRICS))
            if get_metric(name).row_function
        }
        # At this point `errors["rmse"]` is still that of the mean squared error.
        errors["r2"] = errors["rmse"] / (float(labels.var()) or 1)
        for name in errors:
            if get_metric(name).is_root_of_mean:
                errors[name] /= 2 * values.get(name, 0) or 1  # the delta method
        return errors | loss_error

    # PredictionScorer

    def is_comparable_to(self, other: TaskBase) -> bool:
        return super().is_comparable_to(other) and other.schema.targets == self.schema.targets

    def _average_scores(self, member_scores: np.ndarray, member_weights: np.ndarray) -> np.ndarray:
        return self.compute_scores((self._transform(member_scores) * member_weights).sum(axis=0))

    def make_blend_objective(
        self, member_scores: list[np.ndarray], labels: np.ndarray, weights: RowWeights = None
    ) -> BlendObjective:
        """Assume normal errors, or Laplace errors under the absolute loss, with a fitted scale for each target."""
        power = 1 if self.loss_name == "absolute" else 2
        target_errors = []
        for index, (target, actual) in enumerate(zip(self._targets, _to_matrix(labels).T, strict=True)):
            is_labeled = ~np.isnan(actual)
            if is_labeled.any():
                predicted = np.stack([target.transform(scores[is_labeled, index]) for scores in member_scores])
                errors = predicted - target.transform(actual[is_labeled])
                target_errors.append((errors, select_weights(weights, is_labeled)))

        def compute_objective(member_weights: np.ndarray) -> float:
            losses = [
                compute_weighted_mean(np.abs(member_weights @ errors) ** power, row_weights)
                for errors, row_weights in target_errors
            ]
            return float(np.mean([math.log(loss + MIN_PROBABILITY) / power for loss in losses]))

        return compute_objective

    def decide(self, scores: np.ndarray, offsets: Offsets) -> np.ndarray:
        return self._to_label_shape(scores)

    def decode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def predict_baseline(self, labels: np.ndarray) -> np.ndarray:
        means = np.ma.masked_invalid(labels).mean(axis=0).filled(0) if self.is_multi_output else labels.mean()
        return np.full((len(labels), self.outputs), means)

    def _compute_cell_losses(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Return the training loss of each element of `predicted`. Both arguments have the shape of labels."""
        errors = self._transform(predicted) - self._transform(actual)
        return np.abs(errors) if self.loss_name == "absolute" else errors**2

    def compute_row_losses(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        losses = self._compute_cell_losses(self._to_label_shape(scores), labels)
        return average_labeled_cells(losses, ~np.isnan(labels)) if self.is_multi_output else losses

    def compute_builtin_metrics(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, requested: set[str], weights: RowWeights
    ) -> MetricValues:
        losses = self._compute_cell_losses(decisions, labels)
        if not self.is_multi_output:
            return _compute_target_metrics(losses, decisions, labels, weights)
        values_by_target = {}
        for target, *columns in zip(self._targets, losses.T, decisions.T, labels.T, strict=True):
            target_losses, predicted, actual = columns
            mask = ~np.isnan(actual) if weights is None else ~np.isnan(actual) & (weights > 0)
            if mask.any():
                values_by_target[target.name] = _compute_target_metrics(
                    target_losses[mask], predicted[mask], actual[mask], select_weights(weights, mask)
                )
        return self._average_target_metrics(values_by_target)

    def _average_target_metrics(self, values_by_target: dict[str, MetricValues]) -> MetricValues:
        """Return the mean of each metric that all targets have, and each reported target's main metric."""
        if not values_by_target:
            return dict.fromkeys(self.METRICS, math.nan)
        means = {
            name: float(np.mean([values[name] for values in values_by_target.values()]))
            for name in self.METRICS
            if all(name in values for values in values_by_target.values())
        }
        main_metric = self.schema.metric if self.schema.metric in means else "rmse"
        return means | {
            f"{main_metric}_{suffix}": values_by_target.get(target, {}).get(main_metric, math.nan)
            for target, suffix in self._target_suffixes.items()
        }

    def make_metric_scorer(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, weights: RowWeights = None
    ) -> MetricScorer:
        metric = self.schema.metric
        is_undefined = metric == "rmsle" and labels.min() < 0
        if self.is_multi_output or not get_metric(metric).row_function or is_undefined:
            return super().make_metric_scorer(scores, decisions, labels, weights)
        errors = compute_metric_row_errors(metric, decisions, labels)
        return lambda rows: reduce_row_errors(metric, errors[rows], select_weights(weights, rows))

    def _get_user_metric_input(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self._to_label_shape(scores)

    # SubmissionFormatter

    def parse_sample_submission(
        self, columns: Sequence[TargetColumn], metric: str | None
    ) -> tuple[PredictionType, list[str]]:
        names = [column.name for column in columns]
        if not self.is_multi_output:
            if len(names) > 1:
                raise StopwellError(
                    f"its columns {format_list(names)} should be one for each class, but the target is a number."
                )
            return "number", []
        matches = match_names(names, self.schema.targets)
        if len(matches) < len(names):
            raise StopwellError(
                f"its columns {format_list(names)} should be the targets {format_list(self.schema.targets)}."
            )
        return "number", list(matches.values())

    def get_default_submission_format(self) -> tuple[list[str], PredictionType, list[str]]:
        return self.schema.target_columns, "number", self.schema.targets

    def format_labels(self, labels: np.ndarray) -> list[str]:
        return [" ".join(format_numbers(row)) for row in labels] if self.is_multi_output else format_numbers(labels)

    def format_columns(self, labels: np.ndarray) -> dict[str, list[str]]:
        if not self.is_multi_output:
            return super().format_columns(labels)
        return {
            name: ["" if cell == "nan" else cell for cell in format_numbers(values)]
            for name, values in zip(self.schema.targets, labels.T, strict=True)
        }

    # ResultPresenter

    @property
    def error_name(self) -> str:
        return "scaled error" if self.is_multi_output else "mean error"

    def compute_row_errors(self, decisions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the absolute error. Those of several targets are averaged in units of their standard deviations."""
        errors = np.abs(decisions - labels)
        if not self.is_multi_output:
            return errors
        standard_deviations = np.ma.masked_invalid(labels).std(axis=0).filled(1)
        return average_labeled_cells(errors / (standard_deviations + 1e-300), ~np.isnan(labels))

    def describe_label(self, label: RowLabel) -> str:
        if not self.is_multi_output:
            return format_number(float(label))
        return format_list("?" if np.isnan(value) else format_number(value) for value in np.asarray(label))

    def describe_performance(self, decisions: np.ndarray, labels: np.ndarray) -> str:
        sentences = []
        for target, (actual, predicted) in self._iterate_labeled(labels, decisions):
            errors = np.abs(predicted - actual)
            median = np.median(actual)
            sentences.append(
                f"Its {target.name} is off by {format_number(errors.mean())} on average, "
                f"and by {format_number(np.median(errors))} or less for half of them. Always answering "
                f"{format_number(median)} would be off by {format_number(np.abs(actual - median).mean())}."
            )
        return " ".join(sentences[:MAX_DESCRIBED_TARGETS])

    def find_worst_mistakes(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray, max_count: int
    ) -> dict[int, str]:
        descriptions = {}
        for row in np.argsort(-self.compute_row_errors(decisions, labels), kind="stable")[:max_count]:
            descriptions[row] = self.describe_label(decisions[row])
            if not self.is_multi_output:
                error = decisions[row] - labels[row]
                sign = "+" if error > 0 else ""
                descriptions[row] += f" ({sign}{format_number(error)})"
        return descriptions

    def get_confusion_indices(self, decisions: np.ndarray, labels: np.ndarray) -> ConfusionIndices:
        """Bin by the deciles of `labels`. Several targets share one matrix, each binned by its own deciles."""
        probabilities = np.linspace(0, 1, QUANTILE_COUNT + 1)[:-1]
        if not self.is_multi_output:
            edges = np.unique(np.quantile(labels, probabilities))
            names = [f"{number:02}: from {edge:.4g}" for number, edge in enumerate(edges, start=1)]
            return edges[1:].searchsorted(decisions, "right"), edges[1:].searchsorted(labels, "right"), names
        target_bins = [
            np.quantile(actual, probabilities[1:]).searchsorted([predicted, actual], "right")
            for _, (actual, predicted) in self._iterate_labeled(labels, decisions)
        ]
        predicted_bins, actual_bins = np.hstack(target_bins)
        return predicted_bins, actual_bins, [f"tenth {index + 1:02}" for index in range(QUANTILE_COUNT)]

    def iterate_chart_views(
        self, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray
    ) -> Iterator[tuple[str, Self, ChartArrays]]:
        if not self.is_multi_output:
            yield from super().iterate_chart_views(scores, decisions, labels)
            return
        for target, (actual, target_scores, predicted) in self._iterate_labeled(labels, scores, decisions):
            if target.name in self._target_suffixes:
                schema = replace(self.schema, task="regression", target=target.name, targets=[])
                task = replace(self, schema=schema, scales=[[target.centre, target.spread]])
                yield self._target_suffixes[target.name], task, (target_scores[:, None], predicted, actual)


def _to_matrix(values: np.ndarray) -> np.ndarray:
    """Return `values`, which have the shape of labels or of scores, with a column for each target."""
    return values[:, None] if values.ndim == 1 else values


def _compute_target_metrics(
    losses: np.ndarray, predicted: np.ndarray, actual: np.ndarray, weights: RowWeights
) -> MetricValues:
    return {"loss": compute_weighted_mean(losses, weights), **compute_regression_metrics(predicted, actual, weights)}
