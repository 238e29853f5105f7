"""Step 4: choose the task, and combine the inputs with labels, ids, weights and row keys."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from stopwell.core.candidates import Candidate
from stopwell.core.errors import prefix_errors
from stopwell.core.names import match_names
from stopwell.core.text import format_list
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.labels import LabelColumn, choose_task, infer_missing_marker, read_weights
from stopwell.data.loading.column_roles import ColumnRoles
from stopwell.data.loading.features import Features
from stopwell.data.loading.files import DatasetFiles, InferredSettings
from stopwell.data.parsing import ValueFormat, to_stripped_strings
from stopwell.data.readers.dispatch import RawDataset
from stopwell.data.readers.label_files import make_file_keys
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.splitting import row_keys
from stopwell.data.splitting.duplicate_groups import find_rows_in_training
from stopwell.data.splitting.times import read_times
from stopwell.records.sample_submission import SampleSubmission
from stopwell.records.schema import PIXELS
from stopwell.tasks import TASKS, Task


def read_sample_answers(files: DatasetFiles, sample_id: str | None) -> list[LabelColumn]:
    """Return the columns of the sample submission other than `sample_id`."""
    if files.sample is None:
        return []
    table = files.sample.drop(columns=sample_id or [])
    return [LabelColumn(column, ValueFormat().infer_from(table)) for _, column in table.items()]


def parse_sample(
    dataset: Dataset, files: DatasetFiles, sample_id: str | None, answers: list[LabelColumn], task: Task
) -> SampleSubmission | None:
    table = files.sample
    if table is None:
        return None
    with prefix_errors(files.paths["sample"]):
        ids = to_stripped_strings(table[sample_id or table.columns[0]]).fillna("").tolist()
        return SampleSubmission(
            list(table.columns), sample_id, ids, *task.parse_sample_submission(answers, dataset.base_metric)
        )


def find_missing_marker(
    dataset: Dataset, files: DatasetFiles, roles: ColumnRoles, features: Features
) -> Candidate[str] | None:
    """Return the label that the setting `missing` should list too, if there is one."""
    table = files.train.table
    numeric_columns = (table[name] for name, type_name in features.selection.types.items() if type_name == "number")
    with prefix_errors(files.paths["train"]):
        column = LabelColumn(table[roles.targets[0]], files.value_format, dataset.label_map)
        return infer_missing_marker(column, numeric_columns)


def build_train_rows(
    dataset: Dataset,
    files: DatasetFiles,
    roles: ColumnRoles,
    features: Features,
    sample_answers: list[LabelColumn],
    inferring: bool,
) -> tuple[Rows, list[str], InferredSettings]:
    """Return the training rows that have a label, notes for the user, and the settings `task` and `key`."""
    table = files.train.table
    value_format = files.value_format
    with prefix_errors(files.paths["train"]):
        column = LabelColumn.from_table(
            table, roles.targets, value_format, dataset.label_map, files.has_typed_cells, dataset.order
        )
        for part in (column, *column.parts):
            part.features = {name: features.selection.train_values[name] for name in features.selection.types}
        task_settings = choose_task(column, sample_answers, dataset, _is_comma_decimal(dataset, files, roles))
        if "label_separator" in task_settings:
            column.separator = task_settings["label_separator"].value

        group_names = to_stripped_strings(table[roles.group]) if roles.group else None
        groups = None if group_names is None else pd.factorize(group_names, sort=True)[0]
        ids = _read_ids(files.train, roles) if roles.id else np.arange(1, len(table) + 1)
        # This adds the time column's format to `value_format`, so it precedes the copy of that into the schema.
        times = read_times(table[roles.time], value_format) if roles.time else None
        schema = replace(
            features.schema,
            task=task_settings["task"].value,
            target=format_list(roles.targets),
            positive=dataset.positive,
            id_column=roles.id or "Id",
            file_columns=[name for name in table if name not in files.added_columns],
            id_format=dataset.id_format,
            notation=asdict(value_format),
        )
        task, task_notes = TASKS[schema.task].from_column(schema, column)
        labels, label_notes = task.read_labels(column)
        is_labeled = task.get_labeled_mask(labels)
        weights = _read_row_weights(table, roles.weight, is_labeled, value_format)
        rows = Rows(task.schema, features.train_inputs, labels, ids, groups, times, weights=weights)
        rows, key_notes, key_settings = _add_row_keys(rows, dataset, files, roles, features, group_names, inferring)

    notes = [*key_notes, *task_notes, *label_notes]
    if not is_labeled.all():
        notes.append(f"Training rows without a label, left out: {(~is_labeled).sum():,}.")
        rows = rows.take(np.flatnonzero(is_labeled))
    inferred_settings: InferredSettings = {(key,): candidate for key, candidate in task_settings.items()}
    return rows, notes, inferred_settings | key_settings


def build_test_rows(
    dataset: Dataset,
    files: DatasetFiles,
    roles: ColumnRoles,
    features: Features,
    train: Rows,
    sample: SampleSubmission | None,
) -> tuple[Rows, list[str]]:
    """Return the test rows, and notes for the user. A row that is also in `train` loses its label."""
    test = files.test
    assert test is not None and features.test_inputs is not None
    task = train.task

    def read_labels(table: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
        column = LabelColumn.from_table(
            table, roles.targets, files.test_value_format, dataset.label_map, order=dataset.order
        )
        return task.read_labels(column)

    ids = _read_ids(test, roles)
    if sample and sample.id_column and test.id_column:  # a sample may name files with or without their suffixes
        sample_ids = dict(zip(make_file_keys(pd.Series(sample.ids)), sample.ids, strict=True))
        ids = make_file_keys(pd.Series(ids)).map(lambda key: sample_ids.get(key, key)).to_numpy(object)
    with prefix_errors(files.paths["test"]):
        labels, label_notes = read_labels(test.table)
        is_labeled = task.get_labeled_mask(labels)
        weights = _read_row_weights(test.table, roles.weight, is_labeled, files.test_value_format)
    rows = Rows(train.schema, features.test_inputs, labels, ids, weights=weights)
    if not is_labeled.any():
        return rows, label_notes

    notes = []
    if roles.weight and weights is None:
        notes.append(f"The test file has no {roles.weight}, so its rows count alike.")
    notes += label_notes
    if not is_labeled.all():
        notes.append(f"Test rows without a label, predicted and not scored: {(~is_labeled).sum():,}.")
    is_in_training = find_rows_in_training(train, rows) & is_labeled
    if is_in_training.any():
        notes.append(f"Test rows that are also training rows, predicted and not scored: {is_in_training.sum():,}.")
        missing_labels, _ = read_labels(test.table[[]])
        rows = replace(rows, labels=np.where(is_in_training, missing_labels.T, labels.T).T)
    return rows, notes


def _is_comma_decimal(dataset: Dataset, files: DatasetFiles, roles: ColumnRoles) -> bool:
    """Return whether the settings, or columns other than the targets, make the comma a decimal mark."""
    if files.value_format.decimal != ",":
        return False
    return (
        dataset.read.decimal or ValueFormat().infer_from(files.train.table.drop(columns=roles.targets)).decimal
    ) == ","


def _read_ids(raw: RawDataset, roles: ColumnRoles) -> np.ndarray | None:
    name = raw.id_column or roles.id
    return to_stripped_strings(raw.table[name]).fillna("").to_numpy(object) if name in raw.table.columns else None


def _read_row_weights(
    table: pd.DataFrame, name: str | None, is_labeled: np.ndarray, value_format: ValueFormat
) -> np.ndarray | None:
    """Return the weights in the column `name`, if `table` has it. A row without a label needs none, and gets 0."""
    if name is None or name not in table or not is_labeled.any():
        return None
    weights = np.zeros(len(table))
    weights[is_labeled] = read_weights(table[name][is_labeled], value_format)
    return weights


def _add_row_keys(
    rows: Rows,
    dataset: Dataset,
    files: DatasetFiles,
    roles: ColumnRoles,
    features: Features,
    group_names: pd.Series | None,
    inferring: bool,
) -> tuple[Rows, list[str], InferredSettings]:
    """Return `rows` with their keys, notes for the user, and the setting `key` if it was inferred.

    A row is identified by the columns of `key`, else by its id, else by its image or all of its cells.
    """
    table = files.train.table
    has_columns = bool(features.selection.types)
    key = dataset.key
    ids = None if key else row_keys.read_row_ids(table, roles.id, are_paths=bool(files.train.id_column))
    inferred_settings: InferredSettings = {}
    if inferring and has_columns and not key and ids is None:
        key = row_keys.find_minimal_key(row_keys.select_content_columns(table, roles.targets), files.value_format)
        if key:
            inferred_settings["key",] = Candidate(key, "")
    key_columns = match_names(key, table.columns.drop(roles.targets))
    missing_names = sorted(set(key) - set(key_columns))
    notes = (
        [f"The file lacks {format_list(missing_names)} of `key`, so its rows count as new."] if missing_names else []
    )

    def hash_content() -> np.ndarray:
        if key_columns:
            return row_keys.hash_columns(table[list(key_columns.values())], files.value_format)
        if has_columns:
            return row_keys.hash_columns(row_keys.select_content_columns(table, roles.targets), files.value_format)
        return COLUMN_TYPES["image"].compute_hashes(rows.inputs[PIXELS])

    return row_keys.assign_row_keys(rows, ids, hash_content, group_names), notes, inferred_settings
