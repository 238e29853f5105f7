"""Charts of a model's predictions for held-out rows, for report.html and for MLflow."""

from collections.abc import Callable

import numpy as np

from stopwell.core.text import format_number
from stopwell.metrics.classification import compute_log_losses
from stopwell.reporting.confusion import ConfusionMatrix, draw_confusion
from stopwell.reporting.svg import BLUE, DASHES, MUTED, Drawing, Plot, Span
from stopwell.tasks import Task

BIN_COUNT = 10
MAX_POINTS = 600


def _draw_confusion(task: Task, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray) -> Drawing:
    return draw_confusion(ConfusionMatrix.from_rows(task, decisions, labels))


def _draw_class_calibration(task: Task, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray) -> Plot:
    """It is of the predicted classes, which under a tuned threshold need not be the likeliest."""
    probabilities = np.exp(-compute_log_losses(scores, decisions))
    is_correct = decisions == labels
    subtitle = f"fraction correct; {(~is_correct).sum():,} of {len(labels):,} rows are wrong"
    plot = Plot("Calibration", "probability of the predicted class", (0, 1.03), (0, 1.05), subtitle)
    plot.draw_line((0, 1), (0, 1), MUTED, stroke_dasharray=DASHES, stroke_width=1)
    bins = np.minimum(BIN_COUNT - 1, probabilities * BIN_COUNT).astype(int)
    for index in np.unique(bins):
        mask = bins == index
        probability = probabilities[mask].mean()
        accuracy = is_correct[mask].mean()
        tooltip = f"{mask.sum():,} rows: mean probability {probability:.1%}, {accuracy:.1%} correct"
        plot.draw_point(probability, accuracy, 2.5 + 9 * float(mask.mean()) ** 0.5, tooltip, fill=BLUE, opacity=0.75)
    plot.add_legend("dot", BLUE, "a bin of rows; a larger dot has more")
    plot.add_legend("dashes", MUTED, "perfect calibration")
    return plot


def _compute_span(*arrays: np.ndarray) -> Span:
    low = float(min(map(np.min, arrays)))
    high = float(max(map(np.max, arrays)))
    return low - (high - low) / 25, high + (high - low) / 25


def _draw_residuals(task: Task, scores: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> Plot:
    residuals = actual - predicted
    spans = _compute_span(predicted), _compute_span(residuals, np.zeros(1))
    plot = Plot("Residuals: actual minus predicted", "predicted", *spans, task.schema.target)
    plot.draw_line(plot.x_span, (0, 0), MUTED, stroke_dasharray=DASHES, stroke_width=1)
    order = np.argsort(-np.abs(residuals), kind="stable")
    legend = "a row"
    if len(order) > MAX_POINTS:
        half = MAX_POINTS // 2
        legend += f": the {half} largest errors, and {half} of the {len(order) - half:,} others"
        order = order[np.r_[:half, np.linspace(half, len(order) - 1, half).astype(int)]]
    for index in order:
        tooltip = f"actual {format_number(actual[index])}, predicted {format_number(predicted[index])}"
        plot.draw_point(predicted[index], residuals[index], 2.6, tooltip, fill=BLUE, opacity=0.45)
    plot.add_legend("dot", BLUE, legend)
    plot.add_legend("dashes", MUTED, "no error")
    return plot


def _draw_number_calibration(task: Task, scores: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> Plot:
    bins = np.array_split(np.argsort(predicted, kind="stable"), min(BIN_COUNT, len(actual)))
    predicted_means, actual_means = (np.array([values[rows].mean() for rows in bins]) for values in (predicted, actual))
    span = _compute_span(predicted_means, actual_means)
    plot = Plot("Calibration: the actual mean", "the predicted mean", span, span, task.schema.target)
    plot.draw_line(plot.x_span, plot.y_span, MUTED, stroke_dasharray=DASHES, stroke_width=1)
    for rows, x, y in zip(bins, predicted_means, actual_means, strict=True):
        plot.draw_point(
            x, y, 4.5, f"{len(rows):,} rows: predicted {format_number(x)}, actual {format_number(y)}", fill=BLUE
        )
    plot.add_legend("dot", BLUE, f"one of {len(bins)} bins of rows, by prediction")
    plot.add_legend("dashes", MUTED, "perfect calibration")
    return plot


CHARTS: dict[str, Callable[[Task, np.ndarray, np.ndarray, np.ndarray], Drawing]] = {
    "calibration": _draw_class_calibration,
    "confusion": _draw_confusion,
    "calibration of numbers": _draw_number_calibration,
    "residuals": _draw_residuals,
}


def draw_prediction_charts(
    task: Task, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray
) -> dict[str, Drawing]:
    """Draw the charts that `task` names, by name; with several targets, for each of those that it has views of."""
    return {
        f"{name} {suffix}".strip(): CHARTS[name](target_task, *arrays)
        for suffix, target_task, arrays in task.iterate_chart_views(scores, decisions, labels)
        for name in target_task.CHARTS
    }
