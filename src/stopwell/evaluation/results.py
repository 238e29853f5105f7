"""Metrics, curves and confusion counts, as the files under results/ hold them."""

import csv
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import SupportsFloat, TypedDict

import numpy as np

from stopwell.core.files import write_atomically
from stopwell.core.text import escape_csv_formula
from stopwell.evaluation.intervals import Estimate
from stopwell.metrics.classification import compute_confusion_matrix
from stopwell.metrics.formatting import format_change, get_change_unit
from stopwell.records.results import CONFUSION_FILE, CURVES_FILE, Metrics, MetricValues
from stopwell.records.run import Member
from stopwell.stopping.monitor import Outcome

DECIMALS = 6


class StopSummary(TypedDict):
    stopped_epoch: float | None
    best_epoch: float | None
    stop_reason: str


def write_csv(path: Path, header: Sequence[object], rows: Iterable[Iterable[object]]) -> None:
    with write_atomically(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(chain([header], rows))


def format_estimate(metric: str, change: Estimate) -> str:
    low, high = (format_change(metric, end) for end in change.interval)
    return f"{format_change(metric, change.value)}{get_change_unit(metric)} ({low} to {high})"


def summarize_metrics(
    runs: list[MetricValues], reduce: Callable[[list[float]], SupportsFloat] = np.mean
) -> MetricValues:
    """Reduce each metric over `runs` and round it. A metric that is undefined, as AUC is on one class, is left out."""
    summary = {}
    for name in runs[0]:
        value = float(reduce([metrics.get(name, math.nan) for metrics in runs]))
        if math.isfinite(value):
            summary[name] = round(value, DECIMALS) if abs(value) > 0.01 else float(f"{value:.5g}")
    return summary


def compute_metric_deviations(runs: list[MetricValues]) -> MetricValues:
    return summarize_metrics(runs, lambda values: np.std(values, ddof=1))


def summarize_stops(outcomes: Sequence[Outcome | Metrics]) -> StopSummary:
    """Return the fields of `Metrics` on stopping: the mean epochs of `outcomes`, and every reason."""

    def average_epochs(key: str) -> float | None:
        epochs = [getattr(outcome, key) for outcome in outcomes]
        return round(float(np.mean(epochs)), 2) if len(epochs) > 1 else epochs[0]

    return {
        "stopped_epoch": average_epochs("stopped_epoch"),
        "best_epoch": average_epochs("best_epoch"),
        "stop_reason": ", ".join(sorted({str(outcome.stop_reason) for outcome in outcomes})),
    }


def write_curves(results_directory: Path, members: list[Member]) -> None:
    points = [
        point | {"seed": member.seed} if len(members) > 1 else point for member in members for point in member.curve
    ]
    names = list(dict.fromkeys(name for point in points for name in point)) or ["step"]
    rows = ([_format_curve_value(point[name]) if name in point else "" for name in names] for point in points)
    write_csv(results_directory / CURVES_FILE, list(map(escape_csv_formula, names)), rows)


def _format_curve_value(value: float | None) -> str:
    if value is None:
        return "nan"
    return str(value) if isinstance(value, int) else f"{value:.{DECIMALS}g}"


def write_confusion(results_directory: Path, decisions: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
    counts = compute_confusion_matrix(decisions, labels, len(classes))
    names = list(map(escape_csv_formula, classes))
    cells = ((names[row], names[column], counts[row, column]) for row, column in np.argwhere(counts))
    write_csv(results_directory / CONFUSION_FILE, ["actual", "predicted", "rows"], cells)
