"""Convert the arguments of `fit` to a dataset's section of params.yaml, with a file for each DataFrame."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast, get_origin

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from pandas.api.types import is_list_like

from stopwell.core.candidates import Candidate
from stopwell.core.errors import StopwellError, format_unknown_choice, prefix_errors
from stopwell.core.files import JsonObject
from stopwell.core.names import match_names
from stopwell.data.data_frames import flatten_data_frame, list_index_columns, write_data_frame
from stopwell.data.dtype_evidence import infer_dtype_settings
from stopwell.data.loading.column_roles import ROLE_KEYS
from stopwell.data.loading.files import InferredSettings
from stopwell.data.parsing import is_untyped
from stopwell.data.readers.image_paths import SAMPLE_ROWS, is_image_path_column
from stopwell.data.readers.image_search import find_image_files
from stopwell.data.roles import find_column, infer_targets
from stopwell.data.settings import FILE_KEYS, JOIN_KEY_PREFIX, Dataset, ReadOptions, replace_file_settings

type PathLike = str | os.PathLike[str]
type Table = pd.DataFrame | pd.Series | np.ndarray | PathLike
type Labels = pd.Series | pd.DataFrame | np.ndarray | ExtensionArray | list[object]
type Target = str | int | list[str] | list[int] | Labels

TABLE_KEYS = ("train", "test", "sample", "labels", "test_labels")
KEYWORDS = [key for key in (*Dataset.model_fields, *ReadOptions.model_fields) if key != "source"]
LIST_KEYS = [
    key
    for key, model_field in (Dataset.model_fields | ReadOptions.model_fields).items()
    if get_origin(model_field.annotation) is list
]
DEFAULT_TARGET_NAME = "target"


def convert_to_plain_value(value: object) -> object:
    """Return `value` with the types that YAML has, in place of NumPy's, pandas' and paths."""
    if isinstance(value, Mapping):
        return {convert_to_plain_value(key): convert_to_plain_value(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | range | np.ndarray | pd.Index | pd.Series):
        return list(map(convert_to_plain_value, value))
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def convert_table(value: object) -> pd.DataFrame | None:
    """Return `value` as a DataFrame, if it is one, one column, or a matrix."""
    if isinstance(value, pd.Series) or (isinstance(value, np.ndarray) and value.ndim == 2):
        return pd.DataFrame(value)
    return convert_to_data_frame(value)


def _holds_labels(target: object, train: pd.DataFrame | None) -> bool:
    """Return whether `target` holds a label for each row, and not the names of columns."""
    if isinstance(target, list | tuple):
        return train is not None and len(target) == len(train) > train.shape[1]
    return isinstance(target, pd.Series | pd.DataFrame | np.ndarray | ExtensionArray)


def convert_to_data_frame(value: object) -> pd.DataFrame | None:
    """Return `value` as a DataFrame if it is one, or is a table of a library such as Polars or Arrow."""
    if not isinstance(value, pd.DataFrame) and hasattr(value, "to_pandas"):
        value = value.to_pandas()
    return value if isinstance(value, pd.DataFrame) else None


@contextmanager
def create_table_directory() -> Iterator[Path]:
    """Yield a temporary directory for DataFrames. An error in the block names each file by its argument."""
    with TemporaryDirectory() as temporary_directory:
        # The search for a table's images includes the parent directory, which must not be the system's shared one.
        directory = Path(temporary_directory, "tables")
        try:
            yield directory
        except StopwellError as error:
            error.args = (shorten_table_paths(str(error), directory),)
            raise


def shorten_table_paths(text: str, directory: Path) -> str:
    """Return `text` with the path of each DataFrame's file in `directory` replaced by the name of its argument."""
    for file in directory.glob("*.parquet"):
        text = text.replace(str(file), file.stem)
    return text


def find_image_directory(frame: pd.DataFrame, role: str = "") -> Path | None:
    """Return the directory of the images that `frame` names, searched from the working directory."""
    # A cell may be a list, which only its text makes hashable.
    samples = {
        name: column.dropna().head(SAMPLE_ROWS).astype("str") for name, column in frame.items() if is_untyped(column)
    }
    names = [name for name, sample in samples.items() if is_image_path_column(sample)]
    candidate = find_image_files(Path.cwd(), frame[names], role) if names else None
    return candidate.value.path if candidate else None


def attach_labels(rows: object, labels: Labels, names: list[str] | None = None) -> tuple[pd.DataFrame, list[str]]:
    """Return a new frame that has `labels` as further columns of `rows`, and their names.

    Those are `names` if `labels` is not a DataFrame, else their own, else `target`.
    """
    frame = convert_table(rows)
    if frame is None:
        raise StopwellError(f"labels can be passed apart only from a DataFrame, got {type(rows).__name__}.")
    if len(labels) != len(frame):
        raise StopwellError(f"there are {len(labels):,} labels for {len(frame):,} rows.")
    if isinstance(labels, pd.Series | pd.DataFrame) and not labels.index.equals(frame.index):
        raise StopwellError(
            "the labels and the rows have different indexes. Align them, or match by position with `.to_numpy()`."
        )
    label_frame = pd.DataFrame(labels)
    if names and not isinstance(labels, pd.DataFrame) and len(names) == label_frame.shape[1]:
        label_frame = label_frame.set_axis(names, axis=1)
    elif isinstance(label_frame.columns, pd.RangeIndex):
        numbered_names = [f"{DEFAULT_TARGET_NAME}{index + 1}" for index in label_frame.columns]
        label_frame = label_frame.set_axis(numbered_names if len(numbered_names) > 1 else [DEFAULT_TARGET_NAME], axis=1)
    label_frame = label_frame.rename(columns=str)
    frame = frame.rename(columns=str)
    for name, column in label_frame.items():
        if name in frame and not frame[name].equals(column.set_axis(frame.index)):
            raise StopwellError(f"the rows have a column {name} that differs from the labels. Rename one.")
        frame[name] = column.array
    return frame, list(label_frame.columns)


@dataclass
class DatasetArguments:
    settings: JsonObject
    """The keys that the caller has stated, but for the DataFrames."""
    frames: dict[str, pd.DataFrame] = field(default_factory=dict)
    """The DataFrame for each key that has one, as `flatten_data_frame` returns it."""
    index_columns: list[str] = field(default_factory=list)
    """The columns of the training frame that were its index."""

    @property
    def stated_keys(self) -> set[str]:
        return {*self.settings, *self.frames}

    def write_frames(self, directory: Path) -> JsonObject:
        """Write each DataFrame into `directory`, and return `settings` with the paths of those files."""
        files = {key: directory / f"{key}.parquet" for key in self.frames}
        for key, file in files.items():
            with prefix_errors(key):
                write_data_frame(self._clear_ignored_records(self.frames[key]), file)
        paths = {key: str(file) for key, file in files.items()}
        return replace_file_settings({key: paths[key] for key in FILE_KEYS if key in paths} | self.settings, paths)

    def _clear_ignored_records(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return `frame` with its ignored columns of vectors or records emptied, since the reader refuses those."""
        ignored_names = match_names(map(str, self.settings.get("ignore", ())), frame.columns).values()
        nested_names = [
            name for name in ignored_names if frame[name].dtype == object and any(map(is_list_like, frame[name]))
        ]
        return frame.assign(**dict.fromkeys(nested_names))

    def infer_settings(self, dataset: Dataset) -> InferredSettings:
        """Return what the frames' dtypes, index and image paths imply. `dataset` holds the stated settings."""
        train = self.frames.get("train")
        if train is None:
            return self._infer_image_directories(dataset)
        role_names = [name for key in ROLE_KEYS if (name := getattr(dataset, key))]
        stated_names = [*role_names, *dataset.ignore, *dataset.types, *dataset.value_map]
        stated_columns = set(match_names(stated_names, train.columns).values())
        targets = [find_column(train, name, "target") for name in dataset.targets]
        if not targets and "sample" not in self.settings and not isinstance(self.settings.get("test"), str):
            test_columns = self.frames["test"].columns if "test" in self.frames else None
            sample_columns = list(self.frames["sample"].columns) if "sample" in self.frames else []
            targets = infer_targets(train, test_columns, sample_columns, {*stated_columns, *self.index_columns}).value
        index_columns = [name for name in self.index_columns if name not in {*stated_columns, *targets}]
        return (
            infer_dtype_settings(train, dataset, targets, {*stated_columns, *index_columns})
            | self._infer_index_role(dataset, index_columns)
            | self._infer_image_directories(dataset)
        )

    def _infer_index_role(self, dataset: Dataset, index_columns: list[str]) -> InferredSettings:
        """An index that no keyword names is no feature. It is the id if it can be."""
        if not index_columns:
            return {}
        can_be_id = len(self.index_columns) == 1 and not (dataset.id or dataset.sample)
        if can_be_id and self.frames["train"][index_columns[0]].is_unique:
            return {("id",): Candidate(index_columns[0], "it is the DataFrame's index")}
        return {("ignore",): Candidate([*dataset.ignore, *index_columns], "")}

    def _infer_image_directories(self, dataset: Dataset) -> InferredSettings:
        settings: InferredSettings = {}
        for role, key in (("train", "images"), ("test", "test_images")):
            if role not in self.frames or dataset.images or getattr(dataset, key):
                continue
            frame = self.frames[role]
            excluded_names = [*dataset.ignore, *(name for name in dataset.types if dataset.types[name] != "photo")]
            excluded_columns = list(match_names(excluded_names, frame.columns).values())
            if directory := find_image_directory(frame.drop(columns=excluded_columns), role):
                settings[key,] = Candidate(str(directory), "")
        return settings


def _parse_joins(value: object) -> tuple[list[JsonObject], dict[str, pd.DataFrame]]:
    """Return the setting `join` for one side table or a list, each of which may be in a dict with its `key`.

    The DataFrames among them are returned by their keys among a dataset's files.
    """
    entries = []
    frames = {}
    for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
        entry = dict(item) if isinstance(item, Mapping) else {"file": item}
        source = entry.get("file")
        if (frame := convert_to_data_frame(source)) is not None:
            frames[f"{JOIN_KEY_PREFIX}{index}"] = frame
            path = ""  # `write_frames` sets it
        elif isinstance(source, str | os.PathLike):
            path = str(Path(source).expanduser())
        else:
            raise StopwellError(f"a side table in `join` must be a DataFrame or a path, got {type(source).__name__}.")
        entries.append(entry | {"file": path})
    return entries, frames


def parse_dataset_arguments(keywords: Mapping[str, object]) -> DatasetArguments:
    """Check and convert `keywords`, which are keys of a dataset or of its `read` section. None leaves a key unset."""
    for key in keywords:
        if key not in KEYWORDS:
            raise StopwellError(f"fit() got an {format_unknown_choice('keyword', key, KEYWORDS)}")
    values = {key: value for key, value in keywords.items() if value is not None}
    frames = {key: frame for key in TABLE_KEYS if (frame := convert_table(values.get(key))) is not None}
    for key in FILE_KEYS:
        value = keywords.get(key)
        is_optional = (value is None and key != "train") or (key == "test" and isinstance(value, float))
        if key not in frames and not is_optional and not isinstance(value, str | os.PathLike):
            expected = "a DataFrame or a path" if key in TABLE_KEYS else "a path"
            raise StopwellError(f"`{key}` must be {expected}, got {type(value).__name__}.")

    if "join" in values:
        values["join"], side_frames = _parse_joins(values["join"])
        frames |= side_frames

    target = values.get("target")
    if _holds_labels(target, frames.get("train")):
        frames["train"], values["target"] = attach_labels(frames.get("train", values["train"]), cast(Labels, target))

    arguments = DatasetArguments({})
    for key, frame in frames.items():
        with prefix_errors(key):
            arguments.frames[key] = flatten_data_frame(frame)
    if "train" in frames:
        arguments.index_columns = list_index_columns(frames["train"])
    arguments.settings = nest_read_settings({key: value for key, value in values.items() if key not in frames})
    return arguments


def nest_read_settings(keywords: Mapping[str, object]) -> JsonObject:
    """Return `keywords` as plain values, with a list for a single item, and with the read options under `read`."""
    settings: JsonObject = {}
    read_settings: JsonObject = {}
    for key, raw_value in keywords.items():
        value = convert_to_plain_value(raw_value)
        if key in LIST_KEYS and not isinstance(value, list):
            value = [value]
        if key in FILE_KEYS and isinstance(value, str):
            value = os.path.expanduser(value)  # noqa: PTH111
        section = read_settings if key in ReadOptions.model_fields else settings
        section[key] = value
    if read_settings and isinstance(settings.get("read", {}), dict):
        settings["read"] = settings.get("read", {}) | read_settings
    return settings
