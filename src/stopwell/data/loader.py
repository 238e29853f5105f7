"""Load a dataset's rows from a built-in source or from the user's files."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError, prefix_errors
from stopwell.data.forecasting.scaling import weight_by_naive_errors
from stopwell.data.loading import forecasts, ids, joins
from stopwell.data.loading.column_roles import align_test_columns, assign_column_roles, match_sample_id
from stopwell.data.loading.features import Features, assign_id_column, select_features
from stopwell.data.loading.files import DatasetFiles, InferredSettings, read_dataset_files
from stopwell.data.loading.labeled_rows import (
    build_test_rows,
    build_train_rows,
    find_missing_marker,
    parse_sample,
    read_sample_answers,
)
from stopwell.data.read_settings import list_read_settings
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.data.side_tables import SideTable
from stopwell.data.sources import SOURCES
from stopwell.data.splitting.test_shift import infer_split_settings
from stopwell.metrics.registry import MACRO_ALIASES
from stopwell.records.sample_submission import SampleSubmission
from stopwell.records.schema import Schema
from stopwell.tasks import create_task


@dataclass(frozen=True)
class LoadedDataset:
    parts: dict[str, Rows]
    """`train`, and `test` if the source has a test split."""
    sample: SampleSubmission | None
    notes: list[str]
    """Messages for the user about what was left out, and how values were read."""
    dropped_columns: dict[str, str] = field(default_factory=dict)
    """The columns that are not features, each with its reason."""
    infer_split_settings: Callable[[], dict[str, Candidate[str]]] = dict
    """Returns the `time` and `group` under which validation imitates the test file. Only `init` pays for the call."""
    inferred_settings: InferredSettings = field(default_factory=dict)
    used_files: dict[str, list[PurePosixPath]] = field(default_factory=dict)
    """For each setting that names a directory or archive, the files in it that were read."""
    side_tables: list[SideTable] = field(default_factory=list)


def load_dataset(dataset: Dataset, inferring: bool = False) -> LoadedDataset:
    """Return the rows of `dataset`, with its `metric` and `balance` in their schema.

    With `inferring`, it also infers `key`, `images`, `id_format` and a forecast, which the caller must store.
    """
    if dataset.source:
        loaded = LoadedDataset(SOURCES[dataset.source](), sample=None, notes=[])
    else:
        loaded = load_user_files(dataset, inferring)
    schema = _apply_metric_settings(loaded.parts["train"], dataset)
    parts = {name: replace(rows, schema=schema) for name, rows in loaded.parts.items()}
    return replace(loaded, parts=weight_by_naive_errors(parts) if schema.metric == "mase" else parts)


def load_user_files(dataset: Dataset, inferring: bool = False) -> LoadedDataset:
    """Return the rows in the files that `dataset` names. See `load_dataset` for `inferring`."""
    files = read_dataset_files(dataset)
    if inferring and (composed_id_settings := ids.infer_id_settings(dataset, files)):
        return _reload_with_settings(dataset, composed_id_settings)
    files, join_settings = joins.join_side_tables(dataset, files)
    if id_format := dataset.id_format:
        id_name = ids.get_composed_id_name(dataset, files)
        dataset = dataset.model_copy(update={"id": id_name})
        files = ids.add_id_column(ids.add_id_column(files, "train", id_name, id_format), "test", id_name, id_format)
    roles, target_settings = assign_column_roles(dataset, files)
    joins.check_no_joined_target(dataset, files, roles.targets)
    files = align_test_columns(files, roles.targets)
    if inferring and (forecast_settings := forecasts.infer_forecast_settings(dataset, files, roles)):
        return _reload_with_settings(dataset, forecast_settings)
    panel = None
    if dataset.is_forecast:
        has_test_file = files.test is not None
        files, roles, panel = forecasts.prepare_forecast(dataset, files, roles)
        if id_format and not has_test_file:
            files = ids.add_id_column(files, "test", id_name, id_format)
        dataset = dataset.model_copy(update={"key": dataset.key or panel.key_columns})
    roles, sample_id = match_sample_id(files, roles)
    sample_answers = read_sample_answers(files, sample_id)

    features = select_features(dataset, files, roles, inferring)
    roles, id_settings = assign_id_column(files, roles, features)
    if inferring and (marker := find_missing_marker(dataset, files, roles, features)):
        return _reload_with_missing_marker(dataset, marker)

    train, train_notes, row_settings = build_train_rows(dataset, files, roles, features, sample_answers, inferring)
    sample = parse_sample(dataset, files, sample_id, sample_answers, train.task)
    task_settings = train.task.infer_settings(train.labels, sample, dataset)
    schema = replace(train.schema, **{key: candidate.value for key, candidate in task_settings.items()})
    side_tables = joins.select_used_columns(files.side_tables, schema.columns)
    schema = replace(schema, joins=joins.describe_joins(side_tables), forecast=panel.to_fields() if panel else {})
    parts = {"train": replace(train, schema=schema, series=panel.hash_series(train.inputs) if panel else None)}

    notes = [*forecasts.describe_forecast(parts["train"]), *files.notes, *train_notes]
    if files.test:
        parts["test"], test_notes = build_test_rows(dataset, files, roles, features, parts["train"], sample)
        notes += test_notes
    if sample:
        with prefix_errors(files.paths["sample"]):
            sample.find_row_order(
                parts["test"].ids, len(parts["test"])
            )  # raises unless the sample matches the test rows
    notes += [*_describe_positive_class(schema), *features.selection.format_notes()]

    inferred_settings = join_settings | target_settings | id_settings | features.inferred_settings | row_settings
    inferred_settings |= {(key,): candidate for key, candidate in task_settings.items()}
    inferred_settings |= {("types", name): candidate for name, candidate in features.selection.inferred_types.items()}
    if panel:
        inferred_settings["horizon",] = Candidate(panel.horizon, "the test file reaches so many steps ahead")
    if not files.train.id_column:
        inferred_settings |= list_read_settings(files.train, files.test, files.value_format)

    return LoadedDataset(
        parts,
        sample,
        notes,
        dropped_columns=features.selection.dropped_columns,
        infer_split_settings=dict if panel else partial(_infer_split_settings, files, roles.by_setting, features),
        inferred_settings=inferred_settings,
        used_files=features.used_files | files.used_files,
        side_tables=side_tables,
    )


def _reload_with_settings(dataset: Dataset, settings: dict[str, Candidate[object]]) -> LoadedDataset:
    values = {key: candidate.value for key, candidate in settings.items()}
    loaded = load_user_files(dataset.replace_settings(values), inferring=True)
    loaded.inferred_settings.update({(key,): candidate for key, candidate in settings.items()})
    return loaded


def _reload_with_missing_marker(dataset: Dataset, marker: Candidate[str]) -> LoadedDataset:
    markers = [*dataset.read.missing, marker.value]
    read_options = dataset.read.model_copy(update={"missing": markers})
    loaded = load_user_files(dataset.model_copy(update={"read": read_options}), inferring=True)
    loaded.inferred_settings["read", "missing"] = Candidate(markers, marker.evidence)
    return loaded


def _infer_split_settings(
    files: DatasetFiles, role_columns: dict[str, str], features: Features
) -> dict[str, Candidate[str]]:
    if files.test is None:
        return {}
    selection = features.selection
    id_names = {*selection.id_columns, role_columns.get("id", "")}
    id_pairs = {
        name: (files.train.table[name], files.test.table[name])
        for name in sorted(id_names - selection.test_values.keys())
        if name in files.train.table and name in files.test.table
    }
    feature_pairs = {name: (selection.train_values[name], values) for name, values in selection.test_values.items()}
    photo_names = [name for name, type_name in selection.types.items() if type_name == "photo"]
    return infer_split_settings(feature_pairs, id_pairs, photo_names, stated_keys=role_columns.keys())


def _describe_positive_class(schema: Schema) -> list[str]:
    if schema.positive is not None:
        return [f"Precision, recall and F1 are those of the class {schema.positive}."]
    if len(schema.classes) == 2:
        return ["Precision, recall and F1 are macro averages over both classes, unless `positive` is set."]
    return []


def _apply_metric_settings(train: Rows, dataset: Dataset) -> Schema:
    """Return the schema of `train` with the metric settings and `balance` of `dataset`, validated for its task."""
    settings = dataset.model_dump(include={"metric_mode", "metric_reads", "balance"}, exclude_none=True)
    metric = dataset.metric or train.schema.metric
    # Without a positive class, the plain metric is the macro average.
    schema = replace(train.schema, metric=MACRO_ALIASES.get(metric, metric), **settings)
    task = create_task(schema)
    if not dataset.user_metric and schema.metric not in task.METRICS:
        choices = ", ".join(task.METRICS)
        raise SettingError(f"{schema.metric} cannot score {task.description}. Choose from: {choices}.", "metric")
    task.validate_settings(train.labels)
    return schema
