"""A training curve to replay, from a run or a CSV file."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from stopwell.core.errors import StopwellError, format_unknown_choice, prefix_errors
from stopwell.core.names import NAME
from stopwell.data import parsing
from stopwell.data.columns import number
from stopwell.data.headers import has_header
from stopwell.data.readers.tables import read_table
from stopwell.data.settings import ReadOptions
from stopwell.records.results import CURVES_FILE
from stopwell.records.run import RECORD_FILE, Record, locate_model_directory
from stopwell.records.scripts import ScriptRecord, build_curve, list_script_runs, read_journal
from stopwell.records.study_paths import StudyPaths

MAX_FILE_BYTES = 50_000_000
NOT_FINITE = ("nan", "inf", "-inf")
VALID_LOSS = ("valid_loss", "val_loss", "validation_loss", "eval_loss")
TRAIN_LOSS = ("train_loss", "train_loss_epoch", "training_loss", "loss")
AXES = ("epoch", "epochs", "step", "seconds", "wall_time", "timestamp")


@dataclass(frozen=True)
class Curve:
    monitor: str
    values: list[float]
    epochs: list[float]
    train_losses: list[float] | None
    seconds: list[float] | None


def load_curve(source: str, monitor: str | None, paths: StudyPaths) -> Curve:
    """Load `source`: a CSV, a model's directory or record, an experiment of this study, or an MLflow run id."""
    with prefix_errors(source):
        return _extract_curve(_load_curve_table(source, monitor, paths), monitor)


def normalize_column_name(header: str) -> str:
    """Return `valid_loss` for `Valid loss` and `valid/loss` alike."""
    return re.sub(r"[\W_]+", "_", header.lower()).strip("_")


def _read_curve_file(path: Path, monitor: str | None) -> pd.DataFrame:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise StopwellError(f"the file is too large: the limit is {MAX_FILE_BYTES / 10**6:g} MB.")
    table = read_table(path, ReadOptions(), [*VALID_LOSS, *TRAIN_LOSS, *AXES, *filter(None, [monitor])])
    if not has_header(table):
        return table
    table = table.rename(columns=normalize_column_name).loc[:, lambda named: ~named.columns.str.startswith("unnamed_")]
    is_duplicate = table.columns.duplicated()
    if is_duplicate.any():
        raise StopwellError(f"there are two columns named {table.columns[is_duplicate][0]}.")
    if parsing.to_stripped_strings(table.iloc[0]).dropna().str.match(r"[(\[]").all():  # units under the names
        table = table.iloc[1:]
    return table[table["seed"] == table["seed"].iloc[0]].drop(columns="seed") if "seed" in table else table


def read_number_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name` by line, without empty cells. A value that is not finite counts as a check."""
    values = number.parse_numbers(table[name], parsing.ValueFormat().infer_from(table))
    return values[values.notna() | parsing.to_stripped_strings(table[name]).str.lower().isin(NOT_FINITE)]


def _load_curve_table(source: str, monitor: str | None, paths: StudyPaths) -> pd.DataFrame:
    path = Path(source)
    committed = paths.get_results_directory(source) / CURVES_FILE
    if not committed.is_file():
        committed = StudyPaths(paths.workspace_root).get_results_directory(source) / CURVES_FILE
    if path.is_file() and path.name != RECORD_FILE:
        return _read_curve_file(path, monitor)
    if directory := locate_model_directory(source, paths):
        if not (record := Record.load(directory)).members:
            raise StopwellError(f"a blend has no curve. Replay one of: {', '.join(record.weights)}.")
        return _tabulate_points(record.members[0].curve)
    if NAME.fullmatch(source) and committed.is_file():
        finished = (
            directory
            for directory in reversed(list_script_runs(paths, source))
            if ScriptRecord.read(directory / RECORD_FILE).state == "finished"
        )
        if directory := next(finished, None):  # Its journal has every point, and git only some.
            return _tabulate_points(build_curve(read_journal(directory)[0]))
    if committed.is_file():
        return _read_curve_file(committed, monitor)
    if re.fullmatch(r"[0-9a-f]{32}", source):
        from stopwell.tracking.store import read_curve

        return _tabulate_points(read_curve(source, paths))
    names = sorted(file.parent.name for file in paths.results_directory.glob(f"*/{CURVES_FILE}"))
    hint = f" The experiments here are: {', '.join(names)}." if names else ""
    raise StopwellError(f"this is not a file, a trained experiment or an MLflow run id.{hint}")


def _tabulate_points(points: list[dict[str, float | None]]) -> pd.DataFrame:
    """Return `points` as text, in which a value that was not finite differs from one that was not measured."""
    rows = [
        {normalize_column_name(name): "nan" if value is None else str(value) for name, value in point.items()}
        for point in points
    ]
    return pd.DataFrame(rows, range(1, len(rows) + 1))


def _choose_monitor(table: pd.DataFrame, monitor: str | None) -> str:
    metrics = [name for name in table if name not in AXES]
    if monitor is not None:
        if normalize_column_name(monitor) not in metrics:
            raise StopwellError(format_unknown_choice("metric", monitor, metrics))
        return normalize_column_name(monitor)
    for name in VALID_LOSS:
        if name in metrics:
            return name
    if len(metrics) == 1:
        return metrics[0]
    raise StopwellError(f"there is no validation loss. Name a column with --monitor: {', '.join(metrics)}.")


def _extract_curve(table: pd.DataFrame, monitor: str | None) -> Curve:
    if 0 in table:
        if len(table.columns) > 1 or table[0].astype(str).str.contains(",").any():
            raise StopwellError("the file needs a header that names its columns, such as epoch,valid_loss.")
        table = table.rename(columns={0: normalize_column_name(monitor or "value")})
    monitor = _choose_monitor(table, monitor)
    values = read_number_column(table, monitor)
    if values.empty:
        raise StopwellError(f"{monitor} holds no values.")

    def find_column(*names: str) -> pd.Series | None:
        return next((read_number_column(table, name) for name in names if name in table), None)

    def sample_at_checks(series: pd.Series | None) -> list[float] | None:
        """Loggers may write training and validation on separate lines, so take the nearest that is filled."""
        if series is None or series.empty:
            return None
        return series.reindex(values.index, method="nearest").tolist()

    epochs = find_column("epoch", "epochs")
    order = find_column("epoch", "epochs", "step")
    if order is not None and not order.is_monotonic_increasing:
        line = (~(order.diff() >= 0)).iloc[1:].idxmax()
        step_back = f"from {order.shift()[line]:g} to {order[line]:g}"
        raise StopwellError(f"line {line} goes back {step_back}. Keep one run, in order.")
    if epochs is not None and epochs.min() <= 0:
        epochs = epochs - epochs.min() + 1  # Keras and Lightning count from 0
    numbered = sample_at_checks(epochs) or [float(check) for check in range(1, len(values) + 1)]
    return Curve(
        monitor,
        values.tolist(),
        numbered,
        sample_at_checks(find_column(*TRAIN_LOSS)),
        sample_at_checks(find_column("seconds")),
    )
