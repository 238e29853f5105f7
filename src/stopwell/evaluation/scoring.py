"""From the scores of an experiment or a blend to its predictions and results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from stopwell.core.files import read_json, write_arrays
from stopwell.core.text import escape_csv_formula
from stopwell.data.rows import Rows
from stopwell.data.splitting.folds import get_held_out_mask
from stopwell.evaluation.correctness import pack_correctness
from stopwell.evaluation.evidence import RunDetails, build_pairing
from stopwell.evaluation.results import compute_metric_deviations, summarize_metrics, write_confusion, write_csv
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.metrics.formatting import format_metric
from stopwell.metrics.weights import select_weights
from stopwell.records.formats import migrate_record
from stopwell.records.pairing import Pairing
from stopwell.records.results import METRICS_FILE, PAIRING_FILE, Metrics, MetricValues
from stopwell.records.study_paths import StudyPaths
from stopwell.tasks.base import Task
from stopwell.tasks.interfaces.scoring import Offsets
from stopwell.tasks.interfaces.submission import format_numbers

MAX_PROBABILITY_COLUMNS = 100


@dataclass(frozen=True)
class Evaluator:
    dataset: str
    paths: StudyPaths
    task: Task
    valid: Rows
    """The rows that were held out: the valid split or, out of fold, train and then valid."""
    split_row_count: int
    """Of the valid split."""

    @classmethod
    def load(cls, dataset: str, paths: StudyPaths, out_of_fold: bool, inputs: bool = True) -> Self:
        train_file, valid_file = paths.get_train_valid_files(dataset)
        train = Rows.load(train_file, inputs=False)
        valid = Rows.load(valid_file, inputs=False)
        held_out_files = [train_file, valid_file] if out_of_fold else [valid_file]
        rows = Rows.load(*held_out_files, inputs=inputs)
        if out_of_fold and rows.times is not None:
            rows = rows.take(np.flatnonzero(get_held_out_mask(rows, len(valid))))
        summary = migrate_record("summary", read_json(paths.get_summary_file(dataset)))
        rows = replace(rows, schema=replace(rows.schema, metric=summary["metric"]))
        return cls(dataset, paths, rows.task.fit(train.labels), rows, len(valid))

    def select_valid_rows(self, values: np.ndarray) -> np.ndarray:
        """Return the entries of `values` for `valid`. Out-of-fold predictions end with the valid split."""
        return values[-len(self.valid) :]

    def fit_offsets(self, scores: np.ndarray) -> Offsets:
        return self.task.fit_decision_offsets(scores, self.valid.labels, self.valid.weights)

    def collect_predictions(
        self, seed_scores: list[np.ndarray], folds: np.ndarray | None = None
    ) -> ValidationPredictions:
        """Return the predictions of each seed's validation scores, each with its own decision threshold."""
        members = [(scores, self.task.decide(scores, self.fit_offsets(scores))) for scores in seed_scores]
        return replace(ValidationPredictions.from_rows(self.task, members, self.valid), folds=folds)

    def build_pairing(self, predictions: ValidationPredictions, run_details: Sequence[RunDetails]) -> Pairing:
        pairing = build_pairing(predictions, run_details)
        if self.split_row_count < len(predictions):
            split_predictions = replace(predictions, folds=None).take(
                np.arange(len(predictions))[-self.split_row_count :]
            )
            split_details = [RunDetails(details.check_deviations) for details in run_details]
            pairing.valid_split = build_pairing(split_predictions, split_details)
        return pairing

    def write_results(
        self,
        name: str,
        predictions_file: Path,
        valid_scores: list[np.ndarray],
        test_scores: list[np.ndarray],
        offsets: Offsets,
        details: Mapping[str, object],
        monitor: str = "",
        folds: np.ndarray | None = None,
        run_details: Sequence[RunDetails] = (),
        sources: dict[str, str] | None = None,
    ) -> None:
        """Write the predictions and results/`name`/ from each seed's scores.

        `offsets` tune the decision of the seeds' mean, and `details` are further fields of `Metrics`.
        """
        seed_scores = {"valid": valid_scores, "test": test_scores}
        arrays = {}
        for split, scores in seed_scores.items():
            arrays[split] = self.task.combine_scores(scores)
            arrays[f"{split}_decided"] = self.task.decide(arrays[split], offsets)
        metrics = self._compute_metrics(seed_scores, arrays, offsets, details, monitor, folds)
        validation = self.collect_predictions(valid_scores, folds)
        pairing = self.build_pairing(validation, run_details)
        pairing.sources = sources or {}

        results_directory = self.paths.get_results_directory(name)
        write_arrays(predictions_file, arrays | pack_correctness(validation))
        self._write_rows(predictions_file.with_suffix(".csv"), arrays["valid"], arrays["valid_decided"], folds)
        metrics.write(results_directory / METRICS_FILE)
        pairing.write(results_directory / PAIRING_FILE)
        # Of validation rows: looking at test mistakes and then changing the model would tune on them.
        write_confusion(results_directory, *self.task.get_confusion_indices(arrays["valid_decided"], self.valid.labels))
        print(f"{name}: {_describe_scores(metrics, self.task.schema.metric_name)}")

    def _compute_metrics(
        self,
        seed_scores: dict[str, list[np.ndarray]],
        mean_scores: dict[str, np.ndarray],
        offsets: Offsets,
        details: Mapping[str, object],
        monitor: str,
        folds: np.ndarray | None,
    ) -> Metrics:
        test_rows = Rows.load(self.paths.get_split_file(self.dataset, "test"), inputs=False)
        rows = {"valid": self.valid, "test": test_rows}

        def measure_rows(
            split: str, scores: np.ndarray, offsets: Offsets, selection: np.ndarray | slice
        ) -> MetricValues:
            labels = rows[split].labels[selection]
            weights = select_weights(rows[split].weights, selection)
            return self.task.compute_metrics(scores[selection], labels, offsets, monitor, weights)

        seed_offsets = [self.fit_offsets(scores) for scores in seed_scores["valid"]]
        seed_metrics = {}
        ensemble_metrics = {}
        for split, split_rows in rows.items():
            mask = split_rows.labeled_mask
            if mask.any():
                seeds = zip(seed_scores[split], seed_offsets, strict=True)
                seed_metrics[split] = [measure_rows(split, *seed, mask) for seed in seeds]
                ensemble_metrics[split] = summarize_metrics([measure_rows(split, mean_scores[split], offsets, mask)])
        means = {split: summarize_metrics(runs) for split, runs in seed_metrics.items()}
        metrics = Metrics.model_validate(
            {**means, **details, "seeds": len(seed_offsets), "tuned_on_valid": bool(offsets)}
        )
        if metrics.seeds > 1:
            metrics.spread = {split: compute_metric_deviations(runs) for split, runs in seed_metrics.items()}
            metrics.ensemble = ensemble_metrics
        if folds is not None:
            metrics.folds = int(folds.max())
            fold_metrics = [
                measure_rows("valid", mean_scores["valid"], offsets, folds == fold) for fold in np.unique(folds)
            ]
            metrics.fold_spread = compute_metric_deviations(fold_metrics)
        if self.split_row_count < len(self.valid):
            valid_split = slice(-self.split_row_count, None)
            metrics.valid_split = summarize_metrics([measure_rows("valid", mean_scores["valid"], offsets, valid_split)])
        return metrics

    def _write_rows(self, path: Path, scores: np.ndarray, decisions: np.ndarray, folds: np.ndarray | None) -> None:
        rows = self.valid
        columns: list[tuple[str, Iterable[object]]] = []
        if rows.ids is None:
            columns.append(("row", range(1, len(rows) + 1)))
        else:
            columns.append((rows.schema.id_column, map(escape_csv_formula, map(str, rows.ids))))
        if folds is not None:
            columns.append(("fold", folds.tolist()))
        for prefix, labels in (("actual", rows.labels), ("predicted", decisions)):
            label_columns = self.task.format_columns(labels)
            for name, cells in label_columns.items():
                header = f"{prefix} {name}" if len(label_columns) > 1 else prefix
                columns.append((header, map(escape_csv_formula, cells)))
        probabilities = self.task.compute_probabilities(scores)
        if len(probabilities) <= MAX_PROBABILITY_COLUMNS:
            columns += [(name, format_numbers(values)) for name, values in probabilities.items()]
        headers = [escape_csv_formula(name) for name, _ in columns]
        write_csv(path, headers, zip(*(values for _, values in columns), strict=True))


def _describe_scores(metrics: Metrics, metric: str) -> str:
    valid_label = "out of fold" if metrics.valid_split else "on valid"
    text = f"{metric} {format_metric(metric, metrics.get_submitted_metrics('valid').get(metric))} {valid_label}"
    if metrics.test:
        text += f", {format_metric(metric, metrics.get_submitted_metrics('test').get(metric))} on test"
    return text
