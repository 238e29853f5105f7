"""Step 3: determine the modality and the features, and extract the inputs of the training and test rows."""

from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

import pandas as pd

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError, StopwellError, prefix_errors
from stopwell.core.text import format_list
from stopwell.data.columns import COLUMN_TYPES, list_best_types
from stopwell.data.image_directories import choose_image_directories
from stopwell.data.inputs import extract_inputs
from stopwell.data.loading.column_roles import ColumnRoles
from stopwell.data.loading.files import DatasetFiles, InferredSettings
from stopwell.data.readers.image_paths import ImagePathResolver, is_image_path_column
from stopwell.data.readers.images import infer_shape_from_columns
from stopwell.data.roles import ID_NAME, choose_id_column, is_unnamed
from stopwell.data.selection import IGNORED, FeatureSelection, drop_shifted_columns, select_columns
from stopwell.data.settings import Dataset
from stopwell.records.schema import PIXELS, Schema

PIXEL_MAX = 255
PIXEL_COLUMNS_EVIDENCE = "the features are numbered bytes that fill a square; naming one under `types` undoes this"


@dataclass(frozen=True)
class Features:
    schema: Schema
    """Only its fields that describe the inputs are set. The task comes from the labels, in the next step."""
    train_inputs: pd.DataFrame
    test_inputs: pd.DataFrame | None
    selection: FeatureSelection
    """For images it has no features, only dropped columns."""
    inferred_settings: InferredSettings = field(default_factory=dict)
    used_files: dict[str, list[PurePosixPath]] = field(default_factory=dict)
    """For `images` and `test_images`, the files that the tables name."""


def select_features(dataset: Dataset, files: DatasetFiles, roles: ColumnRoles, inferring: bool) -> Features:
    train = files.train
    if train.images is not None:
        return _extract_images(files, _build_image_schema(files, train.images.shape[1:]), FeatureSelection())
    if train.text_column:
        name = train.text_column
        text_roles = replace(roles, types={name: "text"} | roles.types)
        return _extract_columns(files, text_roles, [name], {}, Schema("", {name: "text"}), resolvers={})

    with prefix_errors(files.paths["train"]):
        names, dropped_columns = _list_candidate_columns(dataset, files, roles)
    roles, directories = _find_image_directories(dataset, files, roles, names, inferring)
    resolvers = {key: candidate.value for key, candidate in directories.items()}
    features = _extract_pixel_columns(dataset, files, roles, names, dropped_columns)
    if features is None:
        photo_types = {name: type_name for name, type_name in roles.types.items() if type_name == "photo"}
        features = _extract_columns(files, roles, names, dropped_columns, Schema("", photo_types), resolvers)

    directory_settings: InferredSettings = {
        (key,): Candidate(str(candidate.value.path), candidate.evidence)
        for key, candidate in directories.items()
        if key not in files.paths
    }
    return replace(
        features,
        inferred_settings=directory_settings | features.inferred_settings,
        used_files={key: list(resolver.resolved_files) for key, resolver in resolvers.items()},
    )


def assign_id_column(
    files: DatasetFiles, roles: ColumnRoles, features: Features
) -> tuple[ColumnRoles, InferredSettings]:
    """Return `roles`, whose `id` defaults to the best of the columns that were dropped as ids, and that setting."""
    id_columns = features.selection.id_columns
    if roles.id is not None or not id_columns:
        return roles, {}
    name, alternatives = choose_id_column(files.train.table[id_columns])
    evidence = features.selection.dropped_columns[name]
    if alternatives:
        evidence += f"; {format_list(alternatives)} would identify the rows as well"
    return replace(roles, id=name), {("id",): Candidate(name, evidence)}


def _list_candidate_columns(
    dataset: Dataset, files: DatasetFiles, roles: ColumnRoles
) -> tuple[list[str], dict[str, str]]:
    """Return the columns whose names and roles allow them to be features, and a reason for each of the others."""
    table = files.train.table
    reasons = {name: "it has no name" for name in table.columns[1:] if is_unnamed(name)}
    if dataset.id and roles.id:
        id_types = list_best_types(table[roles.id], files.value_format)
        if not all(COLUMN_TYPES[type_name].is_temporal for type_name in id_types):
            reasons[roles.id] = "it names the rows"
    if roles.group:
        reasons[roles.group] = "it groups the rows"
    if roles.weight:
        reasons[roles.weight] = "it weighs the rows"
    reasons = {name: reason for name, reason in reasons.items() if name not in roles.types}
    reasons |= dict.fromkeys(roles.ignored, IGNORED)
    names = [name for name in table.columns if name not in roles.targets and name not in reasons]
    if files.test is None:
        return names, reasons

    test_names = files.test.table.columns
    missing_names = [name for name in names if name not in test_names]
    extra_names = [
        name
        for name in test_names
        if name not in table.columns and name != roles.id and not is_unnamed(name) and not ID_NAME.fullmatch(name)
    ]
    if missing_names and extra_names:
        raise StopwellError(
            f"it has {format_list(missing_names)} where the test file has {format_list(extra_names)}. Name them alike, "
            "or list them under the setting `ignore`. If the first line is no header, use `skip` and `header`."
        )
    reasons |= dict.fromkeys(missing_names, "the test file lacks it")
    return [name for name in names if name not in reasons], reasons


def _find_image_directories(
    dataset: Dataset, files: DatasetFiles, roles: ColumnRoles, names: list[str], inferring: bool
) -> tuple[ColumnRoles, dict[str, Candidate[ImagePathResolver]]]:
    """Return `roles` with the type `photo` for columns of image paths, and the files of `images` and `test_images`."""
    if not dataset.images and not inferring:
        return roles, {}
    table = files.train.table
    path_names = [
        name
        for name in names
        if (roles.types[name] == "photo" if name in roles.types else is_image_path_column(table[name]))
    ]
    test_paths = files.test.table[path_names] if files.test else None
    directories = choose_image_directories(dataset, table[path_names], test_paths, inferring)
    if directories:
        roles = replace(roles, types=roles.types | dict.fromkeys(path_names, "photo"))
    return roles, directories


def _extract_inputs(files: DatasetFiles, part: str, schema: Schema, resolver: ImagePathResolver | None) -> pd.DataFrame:
    """Return the inputs of the file `part`, which is `train` or `test`. `resolver` has the images that it names."""

    def get_resolver(paths: pd.DataFrame) -> ImagePathResolver:
        if resolver is None:
            raise SettingError(f"name the directory that holds the files of {paths.columns[0]}.", "images")
        return resolver

    raw = files.train if part == "train" else files.test
    value_format = files.value_format if part == "train" else files.test_value_format
    assert raw is not None
    with prefix_errors(files.paths[part]):
        return extract_inputs(raw, schema, value_format, get_resolver)


def _build_image_schema(files: DatasetFiles, shape: tuple[int, ...]) -> Schema:
    train = files.train
    return Schema(
        task="",
        columns={PIXELS: "image"},
        image_shape=list(shape),
        has_originals=train.is_downscaled and not train.pixel_range,
        pixel_max=PIXEL_MAX,
        pixel_span=list(train.pixel_range),
    )


def _extract_images(files: DatasetFiles, schema: Schema, selection: FeatureSelection) -> Features:
    train_inputs = _extract_inputs(files, "train", schema, resolver=None)
    test_inputs = _extract_inputs(files, "test", schema, resolver=None) if files.test else None
    return Features(schema, train_inputs, test_inputs, selection)


def _extract_pixel_columns(
    dataset: Dataset, files: DatasetFiles, roles: ColumnRoles, names: list[str], dropped_columns: dict[str, str]
) -> Features | None:
    """Return the images whose pixels are the columns `names`, or None if those columns are ordinary features."""
    pixel_names = [name for name in names if not ID_NAME.fullmatch(name) and name != roles.id]
    if not dataset.image_shape and not roles.types.keys().isdisjoint(pixel_names):
        return None
    with prefix_errors(files.paths["train"]):
        shape = infer_shape_from_columns(files.train.table[pixel_names], dataset.image_shape)
    if not shape:
        return None
    id_columns = sorted(set(names) - set(pixel_names))
    selection = FeatureSelection(
        dropped_columns=dropped_columns | dict.fromkeys(id_columns, "it is named as an id"), id_columns=id_columns
    )
    schema = replace(_build_image_schema(files, shape), pixel_columns=pixel_names)
    inferred_settings: InferredSettings = {("image_shape",): Candidate(list(shape), PIXEL_COLUMNS_EVIDENCE)}
    return replace(_extract_images(files, schema, selection), inferred_settings=inferred_settings)


def _extract_columns(
    files: DatasetFiles,
    roles: ColumnRoles,
    names: list[str],
    dropped_columns: dict[str, str],
    file_schema: Schema,
    resolvers: dict[str, ImagePathResolver],
) -> Features:
    """Return the features among the columns `names`. `file_schema` has the columns whose values come from files."""
    table = _extract_inputs(files, "train", file_schema, resolvers.get("images"))
    with prefix_errors(files.paths["train"]):
        selection = select_columns(table, names, files.value_format, roles.types, roles.id)
    selection = replace(selection, dropped_columns=dropped_columns | selection.dropped_columns)

    test_inputs = None
    if files.test:
        test_table = _extract_inputs(files, "test", file_schema, resolvers.get("test_images", resolvers.get("images")))
        with prefix_errors(files.paths["test"]):
            selection = drop_shifted_columns(selection, test_table, files.test_value_format, roles.types)
            test_inputs = selection.build_table(selection.test_values)
    with prefix_errors(files.paths["train"]):
        train_inputs = selection.build_table(selection.train_values)
    return Features(Schema("", selection.types), train_inputs, test_inputs, selection)
