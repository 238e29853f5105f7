"""A forecast's part of the report: its gain over seasonal naive, its errors, and charts of its series."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stopwell.core.text import format_count, format_number
from stopwell.data.composite_keys import describe_key
from stopwell.data.forecasting.panel import Panel
from stopwell.data.forecasting.scaling import compute_row_scales
from stopwell.data.rows import Rows
from stopwell.reporting.leaderboard import Leaderboard
from stopwell.reporting.run_data import DatasetRows, RunData
from stopwell.reporting.sections import Section
from stopwell.reporting.svg import BLUE, DASHES, GREEN, GRID, INK, ORANGE, Plot
from stopwell.reporting.tables import Cell, Table

NAIVE_MODEL = "seasonal-naive"
CHARTED_SERIES_COUNT = 2
"""Of the largest series, and again of those with the largest errors."""
MAX_CHARTED_HORIZONS = 4
"""Of history before the first backtest, unless two seasons are longer."""
MAX_TOOLTIP_COUNT = 120


@dataclass(frozen=True)
class ForecastView:
    charts: list[Plot]
    note: str
    table: Table


def describe_naive_gain(leaderboard: Leaderboard) -> str:
    """Return how much of the seasonal naive forecast's error the chosen model saves, if the leaderboard has one."""
    naive = next((result for result in leaderboard.ranking.ranked if result.settings.get("model") == NAIVE_MODEL), None)
    if naive is None or naive is leaderboard.chosen or leaderboard.chosen.sign < 0:
        return ""
    score, naive_score = map(leaderboard.get_score, (leaderboard.chosen, naive))
    if score is None or not naive_score:
        return ""
    change = "saves" if score <= naive_score else "adds"
    preposition = "of" if score <= naive_score else "to"
    return (
        f"In the backtests it {change} {abs(1 - score / naive_score):.1%} {preposition} the {leaderboard.metric} "
        "of seasonal naive, which repeats the last season."
    )


def _format_errors(predicted: np.ndarray | None, rows: Rows, scales: np.ndarray) -> list[str]:
    """Return the MAE, the WAPE and the MASE on the labelled `rows`."""
    mask = rows.labeled_mask
    if predicted is None or not mask.any():
        return ["", "", ""]
    errors = np.abs(predicted - rows.labels)[mask]
    wape = errors.sum() / (np.abs(rows.labels[mask]).sum() or np.nan)
    return [format_number(errors.mean()), f"{wape:.1%}", f"{(errors / scales[mask]).mean():.3f}"]


def _build_error_table(runs: list[RunData], dataset: DatasetRows, history: Rows) -> Table:
    valid = dataset.evaluator.valid
    valid_scales = compute_row_scales(history, valid, is_backtest=True)
    test_scales = compute_row_scales(history, dataset.test, is_backtest=False)
    has_test_labels = dataset.test.labeled_mask.any()
    lines: list[list[str | Cell]] = []
    for run in runs:
        errors = _format_errors(run.rows.decisions if run.rows else None, valid, valid_scales)
        if has_test_labels:
            errors += _format_errors(run.test_decisions, dataset.test, test_scales)
        lines.append([Cell(run.name, style="name"), *errors])
    splits = ("Backtest", "Test") if has_test_labels else ("Backtest",)
    header = ["Experiment", *(f"{split} {metric}" for split in splits for metric in ("MAE", "WAPE", "MASE"))]
    description = (
        "WAPE is the total error over the total of the values. MASE divides each error by that series' mean change "
        "over one season in its earlier history. No row is weighted here."
    )
    return Table("Errors", description, header, lines)


def _list_points(panel: Panel, rows: Rows, values: np.ndarray, line: str | np.ndarray) -> pd.DataFrame:
    series, indices = panel.locate_rows(rows.inputs)
    return pd.DataFrame({"series": series, "index": indices, "value": values, "line": line}).dropna()


def _draw_series(title: str, subtitle: str, points: pd.DataFrame, panel: Panel, end_index: int) -> Plot:
    """Draw the sum of `points` at each time. A backtest's `line` is the number of its window."""
    totals = {str(line): group.groupby("index")["value"].sum() for line, group in points.groupby("line")}
    low, high = (float(function(pd.concat(totals.values()))) for function in (np.min, np.max))
    x_span = (float(points["index"].min() - end_index), float(panel.horizon))
    x_title = f"steps of {panel.frequency.description} from {panel.frequency.format_index(end_index)}"
    plot = Plot(title, x_title, x_span, (low - (high - low) / 20, high + (high - low) / 20), subtitle, min_x_step=1)
    plot.draw_band((0, panel.horizon), GRID)
    names = {line: "backtest" if line.isdigit() else line for line in totals}
    colors = {"history": INK, "backtest": ORANGE, "forecast": BLUE, "test": GREEN}
    for line in sorted(totals, key=lambda line: list(colors).index(names[line])):
        style = {"stroke_dasharray": DASHES} if line == "test" else {}
        width = 1.1 if line in ("history", "test") else 1.8
        plot.draw_line(totals[line].index - end_index, totals[line], colors[names[line]], stroke_width=width, **style)
    for name in (name for name in colors if name in names.values()):
        plot.add_legend("dashes" if name == "test" else "line", colors[name], name)
    indices = np.unique(points["index"])
    indices = indices[:: len(indices) // MAX_TOOLTIP_COUNT + 1].tolist()
    tooltips = [
        [
            panel.frequency.format_index(index),
            *(f"{names[line]} {format_number(values[index])}" for line, values in totals.items() if index in values),
        ]
        for index in indices
    ]
    plot.add_tooltips([index - end_index for index in indices], tooltips)
    return plot


def _draw_charts(run: RunData, dataset: DatasetRows, history: Rows, panel: Panel) -> list[Plot]:
    valid = dataset.evaluator.valid
    assert run.rows is not None and run.test_decisions is not None and valid.times is not None
    points = pd.concat(
        [
            _list_points(panel, history, history.labels, "history"),
            _list_points(panel, valid, run.rows.decisions, panel.assign_windows(valid.times).astype(str)),
            _list_points(panel, dataset.test, run.test_decisions, "forecast"),
            _list_points(panel, dataset.test, dataset.test.labels, "test"),
        ]
    )
    end_index = int(points["index"][points["line"] == "history"].max())
    history_length = max(MAX_CHARTED_HORIZONS * panel.horizon, 2 * panel.seasons[0])
    points = points[points["index"] > end_index - panel.window_count * panel.horizon - history_length]

    target = valid.schema.target
    series = panel.hash_series(valid.inputs)
    series_count = points["series"].nunique()
    if series_count == 1:
        return [_draw_series(target, "", points, panel, end_index)]
    charts = [_draw_series(f"Total {target}", f"of {series_count:,} series", points, panel, end_index)]
    rankings = {"Largest": valid.labels, "Largest error": run.rows.decisions - valid.labels}
    charted_series: list[int] = []
    for title, values in rankings.items():
        totals = pd.Series(np.abs(values)).groupby(series).sum().drop(charted_series)
        for key in totals.nlargest(CHARTED_SERIES_COUNT).index:
            name = describe_key(valid.inputs, panel.series, int((series == key).argmax()))
            charts.append(_draw_series(f"{title}: {target}", name, points[points["series"] == key], panel, end_index))
            charted_series.append(key)
    return charts


def build_forecast_view(section: Section) -> ForecastView | None:
    """Return None unless the dataset of `section` is a forecast whose rows this machine has."""
    dataset = section.dataset
    panel = Panel.from_schema(dataset.test.schema) if dataset else None
    if not dataset or not panel or not section.chosen.rows:
        return None
    history = Rows.load(*section.paths.get_train_valid_files(dataset.evaluator.dataset))
    note = (
        f"Each backtest forecasts {format_count(panel.horizon, 'step')} from the values before it alone. "
        "Series are ranked by their totals in the backtests, and none is drawn twice."
    )
    table = _build_error_table(list(section.runs.values()), dataset, history)
    return ForecastView(_draw_charts(section.chosen, dataset, history, panel), note, table)
