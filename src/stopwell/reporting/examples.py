"""Tables of single rows: a model's worst mistakes, and samples of the data."""

import numpy as np
import pandas as pd

from stopwell.core.text import format_number
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.rows import Rows
from stopwell.reporting.run_data import ScoredRows, get_row_names
from stopwell.reporting.tables import Cell, Table
from stopwell.tasks import Task
from stopwell.tasks.loss_only import LossOnlyTask

MAX_EXAMPLES = 12
MAX_COLUMNS = 6
MAX_TARGETS = 3


def select_columns(rows: Rows, by_importance: list[str]) -> list[str]:
    return (by_importance or list(rows.schema.columns))[:MAX_COLUMNS]


def _has_numeric_targets(task: Task) -> bool:
    return task.is_multi_output and not task.classes


def _get_id_header(rows: Rows) -> str:
    return rows.schema.id_column if rows.schema.id_column in rows.schema.file_columns else "Row"


def _format_inputs(rows: Rows, columns: list[str], index: int) -> list[Cell]:
    cells = []
    for name in columns:
        column_type = COLUMN_TYPES[rows.schema.columns[name]]
        value = rows.inputs[name].iloc[index : index + 1]
        text = "" if pd.isna(value).all() else column_type.format_value(value, rows.schema)
        cells.append(Cell(image=text) if column_type.encoding in ("pixels", "photos") else Cell(text))
    return cells


def _describe_columns(rows: Rows, columns: list[str], is_ranked: bool) -> str:
    if len(columns) == len(rows.schema.columns):
        return ""
    selection = f"{len(columns)} columns that matter most" if is_ranked else f"first {len(columns)} columns"
    return f"With the {selection}, of {len(rows.schema.columns):,}."


def build_sample_table(rows: Rows, by_importance: list[str]) -> Table:
    """Return validation rows from across the labels."""
    task = rows.task
    row_names = get_row_names(rows)
    is_gallery = rows.modality.is_visual
    columns = select_columns(rows, by_importance)
    labels = rows.labels.reshape(len(rows), -1)
    count = min(len(rows), MAX_EXAMPLES if is_gallery else MAX_EXAMPLES // 2)
    targets = task.schema.targets[:MAX_TARGETS] if _has_numeric_targets(task) else [task.schema.target]
    lines = []
    for index in np.lexsort(labels.T)[np.linspace(0, len(rows) - 1, count).astype(int)]:
        texts = [task.describe_label(rows.labels[index])]
        if _has_numeric_targets(task):
            texts = ["" if np.isnan(value) else format_number(value) for value in labels[index, :MAX_TARGETS]]
        label_cells = [Cell(text, style="strong") for text in texts]
        lines.append([Cell(str(row_names[index])), *label_cells, *_format_inputs(rows, columns, index)])
    description = f"Validation rows from across the labels. {_describe_columns(rows, columns, bool(by_importance))}"
    header = [_get_id_header(rows), *targets, *columns]
    return Table("Sample inputs", description.strip(), header, lines, is_gallery=is_gallery)


def _find_target_errors(scored: ScoredRows) -> dict[tuple[int, int], str]:
    """Return the row and the target of the largest errors, each in its target's standard deviations."""
    deviations = np.ma.masked_invalid(scored.labels).std(axis=0).filled(1) + 1e-300
    errors = scored.decisions - scored.labels
    scaled_errors = np.nan_to_num(np.abs(errors) / deviations)
    worst = np.argsort(-scaled_errors, axis=None, kind="stable")[: min(MAX_EXAMPLES, np.count_nonzero(scaled_errors))]
    positions = [divmod(index, errors.shape[1]) for index in worst.tolist()]
    signs = np.where(errors > 0, "+", "")
    return {
        position: f"{format_number(scored.decisions[position])} ({signs[position]}{format_number(errors[position])})"
        for position in positions
    }


def _list_mistakes(scored: ScoredRows) -> tuple[str, str, list[str], list[tuple[int, list[Cell]]]]:
    """Return a title, a description, the header of the cells of each mistake, and each mistake's row and cells."""
    task = scored.task
    if isinstance(task, LossOnlyTask):
        worst = np.argsort(-scored.decisions, kind="stable")[:MAX_EXAMPLES].tolist()
        return "highest losses", "", ["Loss"], [(row, [Cell(format_number(scored.decisions[row]))]) for row in worst]
    header = ["Actual", "Predicted"]
    if _has_numeric_targets(task):
        mistakes = [
            (
                row,
                [
                    Cell(task.schema.targets[target]),
                    Cell(format_number(scored.labels[row, target]), style="strong"),
                    Cell(predicted, style="worse"),
                ],
            )
            for (row, target), predicted in _find_target_errors(scored).items()
        ]
        description = "Ranked in standard deviations of each target. The error is in parentheses."
        return task.MISTAKES_TITLE, description, ["Target", *header], mistakes
    title = task.MISTAKES_TITLE
    errors = task.compute_row_errors(scored.decisions, scored.labels)
    description = f"{np.count_nonzero(errors):,} of the {len(errors):,} rows have a mistake."
    if not scored.has_probabilities:
        title = "mistakes"
        description += " The script gave no probabilities to rank them by."
        wrong = np.flatnonzero(errors)
        selected = wrong[np.linspace(0, len(wrong) - 1, min(len(wrong), MAX_EXAMPLES)).astype(int)]
        predictions = {row: task.describe_label(scored.decisions[row]) for row in selected.tolist()}
    else:
        predictions = task.find_worst_mistakes(scored.scores, scored.decisions, scored.labels, MAX_EXAMPLES)
        if not task.classes:
            description = "The error is in parentheses."
        elif not task.is_multi_output:
            description += " The probability of the predicted class is in parentheses."
    mistakes = [
        (row, [Cell(task.describe_label(scored.labels[row]), style="strong"), Cell(predicted, style="worse")])
        for row, predicted in predictions.items()
        if errors[row]
    ]
    return title, description, header, mistakes


def build_mistake_table(scored: ScoredRows, rows: Rows | None, by_importance: list[str]) -> Table:
    """Return the worst mistakes in `scored`, with their inputs from `rows`, which a script does not have."""
    title, description, header, mistakes = _list_mistakes(scored)
    lines = [cells for _, cells in mistakes]
    id_header = "Id"
    if rows:
        id_header = _get_id_header(rows)
        columns = select_columns(rows, by_importance)
        header += columns
        description += f" {_describe_columns(rows, columns, bool(by_importance))}"
        lines = [[*cells, *_format_inputs(rows, columns, row)] for row, cells in mistakes]
    elif scored.names is not None and set(scored.names) == set(map(str, range(len(scored.names)))):
        id_header = "Id or index"
        description += " Without ids, a row has its index, from 0, in the order in which the rows were scored."
    if scored.names is not None:
        header = [id_header, *header]
        lines = [[Cell(str(scored.names[row])), *cells] for (row, _), cells in zip(mistakes, lines, strict=True)]
    is_gallery = bool(rows and rows.modality.is_visual)
    if is_gallery:
        description += " Under each image are its id, its label and, in red, the prediction."
    title = f"The {title} on the {scored.description}"
    return Table(title, description.strip(), header, lines, "There are none.", is_gallery)
