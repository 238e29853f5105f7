"""A run's scores by class, by label and by target, and its test predictions beside the training labels."""

import numpy as np

from stopwell.core.text import format_list, format_number
from stopwell.metrics.formatting import format_metric
from stopwell.metrics.registry import REGRESSION_METRICS
from stopwell.metrics.scoring import compute_regression_metrics
from stopwell.metrics.weights import RowWeights, select_weights
from stopwell.records.results import ExperimentResult, MetricValues
from stopwell.reporting.confusion import ConfusionMatrix
from stopwell.reporting.run_data import DatasetRows, RunData
from stopwell.reporting.tables import Cell, Table
from stopwell.tasks import Task

CLASS_METRICS = ("precision", "recall", "f1")
NUMBER_METRICS = ("rmse", "mae", "r2")
MAX_TIED_NAMES = 3


def describe_averaging(result: ExperimentResult) -> str:
    """Return what the run's precision, recall and F1 are of."""
    pairing = result.pairing
    if pairing and pairing.positive:
        return f"Its overall precision, recall and F1 are those of the class {pairing.positive}."
    unit = "labels" if pairing and pairing.meaning.get("targets") else "classes"
    return f"Its overall precision, recall and F1 are macro averages over the {unit}."


def count_classes(run: RunData) -> tuple[list[str], list[np.ndarray]] | None:
    """Return the classes and, for each, its rows that are predicted correctly, that have it, and that are given it."""
    if run.rows and run.rows.task.classes:
        return run.rows.task.classes, run.rows.task.compute_class_counts(run.rows.decisions, run.rows.labels)
    # The cells of a multi-label matrix are pairs of mistakes, which do not add up to counts of rows.
    if run.confusion and run.result.pairing and run.result.pairing.classes:
        counts = run.confusion.counts
        return run.confusion.names, [counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)]
    return None


def _format_rate(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.2f}" if denominator else ""


def _format_confusions(matrix: ConfusionMatrix, mistakes: np.ndarray) -> str:
    """Return the classes with the largest count in `mistakes`, which is a row of `matrix`."""
    if not mistakes.any():
        return ""
    names = [matrix.names[index] for index in np.flatnonzero(mistakes == mistakes.max())]
    listed = ", ".join(names) if len(names) <= MAX_TIED_NAMES else f"{len(names):,} others"
    return f"{listed} ({mistakes.max():,}{' each' if len(names) > 1 else ''})"


def _compute_class_fractions(task: Task, labels: np.ndarray) -> np.ndarray:
    """Return each class's fraction of the rows, counting for a label only those in which it is known."""
    return task.compute_class_counts(labels, labels)[1] / np.maximum(1, (labels >= 0).sum(axis=0))


def build_class_table(run: RunData, dataset: DatasetRows | None) -> Table | None:
    counted = count_classes(run)
    if counted is None or run.confusion is None:
        return None
    names, counts = counted
    row_counts = counts[1]
    rows = run.rows
    description = f"On the {rows.description if rows else 'validation rows'}."
    if rows and rows.predictions.weights is not None:
        counts = rows.task.compute_class_counts(rows.decisions, rows.labels, rows.predictions.weights)
        description += " Precision, recall and F1 count each row by its weight."
    elif not rows:
        description = f"From the unweighted counts {describe_committed_confusion(run.result)}."
    is_multilabel = run.confusion.is_multilabel
    header = ["Label" if is_multilabel else "Class", "Rows", "Precision", "Recall", "F1"]
    header.append("When missed, most often given" if is_multilabel else "Most often taken for")
    fractions = []
    if dataset and rows and run.test_decisions is not None:
        header += ["Of train and valid", "Of its test predictions"]
        fractions = [
            _compute_class_fractions(rows.task, side) for side in (dataset.training_labels, run.test_decisions)
        ]
    hits, actual, predicted = counts
    mistakes = run.confusion.mistakes
    f1_scores = np.where(actual + predicted > 0, 2 * hits / np.maximum(actual + predicted, 1e-300), np.inf)
    lines: list[list[str | Cell]] = [
        [
            Cell(names[index], style="name"),
            f"{row_counts[index]:,}",
            _format_rate(hits[index], predicted[index]),
            _format_rate(hits[index], actual[index]),
            _format_rate(2 * hits[index], actual[index] + predicted[index]),
            _format_confusions(run.confusion, mistakes[index]),
            *(f"{side[index]:.1%}" for side in fractions),
        ]
        for index in np.argsort(f1_scores, kind="stable")
    ]
    title = f"{'Labels' if is_multilabel else 'Classes'}, lowest F1 first"
    return Table(title, f"{description} {describe_averaging(run.result)}", header, lines)


def describe_committed_confusion(result: ExperimentResult) -> str:
    is_one_seed = result.script and len(result.script.seeds) > 1
    return f"in confusion.csv{', of the seed that ran last' if is_one_seed else ''}"


def _score_targets(
    task: Task, predicted: np.ndarray, actual: np.ndarray, weights: RowWeights
) -> dict[str, MetricValues]:
    """Return the metrics of each target, on the rows that have its label."""
    scores = {}
    for name, predicted_column, actual_column in zip(task.schema.targets, predicted.T, actual.T, strict=True):
        mask = ~np.isnan(actual_column) & (True if weights is None else weights > 0)
        if mask.any():
            values = compute_regression_metrics(
                predicted_column[mask], actual_column[mask], select_weights(weights, mask)
            )
            scores[name] = {"rows": int(mask.sum())} | {
                key: value for key, value in values.items() if np.isfinite(value)
            }
    return scores


def get_target_metric(result: ExperimentResult) -> str:
    """Return the metric by which each of several numeric targets is scored."""
    return result.metric if result.metric in REGRESSION_METRICS[1:] else "rmse"


def score_valid_targets(run: RunData, out_of_fold: bool) -> dict[str, MetricValues]:
    """Return the validation metrics of each of several numeric targets; without rows, the mean of the seeds'."""
    pairing = run.result.pairing
    if run.rows:
        if run.rows.task.classes or not run.rows.task.is_multi_output:
            return {}
        return _score_targets(run.rows.task, run.rows.decisions, run.rows.labels, run.rows.predictions.weights)
    if not pairing or pairing.meaning.get("task") == "multilabel":
        return {}
    targets = (pairing if out_of_fold else pairing.valid_split or pairing).targets
    return {
        target: {name: float(np.mean([seed.score for seed in evidence.seeds])) for name, evidence in by_metric.items()}
        for target, by_metric in targets.items()
    }


def build_target_comparison(runs: list[RunData], out_of_fold: bool) -> Table | None:
    """Return each target's validation score under each of `runs`."""
    scores = {run.name: score_valid_targets(run, out_of_fold) for run in runs}
    targets = dict.fromkeys(target for by_target in scores.values() for target in by_target)
    if not targets:
        return None
    metric = get_target_metric(runs[0].result)
    if not all(metric in values for by_target in scores.values() for values in by_target.values()):
        metric = "rmse"
    description = f"The leaderboard's {metric} is the mean over the targets." if metric == runs[0].result.metric else ""
    description += " A verdict also judges each target on its own scale."
    if averaged := [run.name for run in runs if not run.rows and run.result.metrics.seeds > 1]:
        description += f" For {format_list(averaged)}, these are the means of the seeds' scores."
    lines: list[list[str | Cell]] = [
        [
            Cell(target, style="name"),
            *(format_metric(metric, scores[name].get(target, {}).get(metric)) for name in scores),
        ]
        for target in targets
    ]
    return Table(f"Valid {metric} by target", description.strip(), ["Target", *scores], lines)


def build_target_table(run: RunData, dataset: DatasetRows | None) -> Table | None:
    """Return the metrics of each of several numeric targets, on validation and on any labelled test rows."""
    if not run.rows:
        return None
    valid_scores = score_valid_targets(run, out_of_fold=False)
    if not valid_scores:
        return None
    metric = get_target_metric(run.result)
    names = list(dict.fromkeys([metric, *NUMBER_METRICS]))
    test_scores = {}
    if dataset and run.test_decisions is not None:
        test_scores = _score_targets(run.rows.task, run.test_decisions, dataset.test.labels, dataset.test.weights)
    header = ["Target", "Valid rows", *(f"Valid {name}" for name in names)]
    lines: list[list[str | Cell]] = [
        [Cell(target, style="name"), f"{values['rows']:,}", *(format_metric(name, values.get(name)) for name in names)]
        for target, values in valid_scores.items()
    ]
    if test_scores:
        header.append(f"Test {metric}")
        for line, target in zip(lines, valid_scores, strict=True):
            line.append(format_metric(metric, test_scores.get(target, {}).get(metric)))
    return Table("Targets", "Each is scored on the rows that have its label.", header, lines)


def build_distribution_table(run: RunData, dataset: DatasetRows | None) -> Table | None:
    """Return the mean and the standard deviation of each numeric target, in training and as predicted for the test."""
    if not dataset or run.test_decisions is None or dataset.evaluator.task.classes:
        return None
    sides = {"train and valid labels": dataset.training_labels, "test predictions": run.test_decisions}
    lines: list[list[str | Cell]] = []
    for index, target in enumerate(dataset.evaluator.task.schema.target_columns):
        for side, array in sides.items():
            values = array.reshape(len(array), -1)[:, index]
            values = values[~np.isnan(values)]
            if len(values):
                moments = format_number(values.mean()), format_number(values.std())
                lines.append([Cell(target, style="name"), side, f"{len(values):,}", *moments])
    header = ["Target", "Values", "Rows", "Mean", "Standard deviation"]
    return Table("The labels beside its test predictions", "", header, lines)
