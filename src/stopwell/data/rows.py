"""A dataset's rows, stored as Arrow files."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from stopwell.core.files import translate_read_errors, write_atomically
from stopwell.data.columns.image import make_image_table
from stopwell.data.modalities import get_modality
from stopwell.data.modalities.base import Modality
from stopwell.records.formats import add_format_version, migrate_record
from stopwell.records.schema import ORIGINALS, Schema
from stopwell.tasks import Task, create_task

ARROW_COLUMNS = {
    "labels": "labels",
    "ids": "ids",
    "groups": "groups",
    "times": "times",
    "keys": "keys",
    "split_keys": "anchors",
    "source_indices": "places",
    "weights": "weights",
    "series": "series",
}
"""The stored name of each field of `Rows` that is an array with one entry per row."""


@dataclass(frozen=True)
class Rows:
    schema: Schema
    inputs: pd.DataFrame
    """The parsed values of `schema.columns`."""
    labels: np.ndarray
    """As the task encodes them."""
    ids: np.ndarray | None = None
    groups: np.ndarray | None = None
    """Group codes. A negative code is a row without a group."""
    times: np.ndarray | None = None
    """As `read_times` returns them."""
    keys: np.ndarray | None = None
    """A unique hash for each row, which stays the same in a later version of the file."""
    split_keys: np.ndarray | None = None
    """The hash that decides each row's split and fold. Rows that must stay together share one."""
    source_indices: np.ndarray | None = None
    """Each row's index in the source."""
    weights: np.ndarray | None = None
    series: np.ndarray | None = None
    """For a forecast, the hash of each row's series."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def task(self) -> Task:
        return create_task(self.schema)

    @property
    def modality(self) -> Modality:
        return get_modality(self.schema)

    @property
    def labeled_mask(self) -> np.ndarray:
        return self.task.get_labeled_mask(self.labels)

    @property
    def group_start_times(self) -> np.ndarray:
        """For each row, the time of the first row of its group, or its own time if it has no group."""
        assert self.times is not None
        if self.groups is None:
            return self.times
        start_times = pd.Series(self.times).groupby(self.groups).transform("min").to_numpy()
        return np.where(self.groups < 0, self.times, start_times)

    def _get_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in ARROW_COLUMNS if getattr(self, name) is not None}

    def take(self, indices: np.ndarray) -> Self:
        arrays = {name: array[indices] for name, array in self._get_arrays().items()}
        return type(self)(self.schema, self.inputs.iloc[indices].reset_index(drop=True), **arrays)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._get_arrays()}
        return cls(parts[0].schema, pd.concat([part.inputs for part in parts], ignore_index=True), **arrays)

    def save(self, path: Path) -> None:
        columns = {ARROW_COLUMNS[name]: _to_arrow(array) for name, array in self._get_arrays().items()}
        for name, column in self.inputs.items():
            columns[f"inputs.{name}"] = pa.array(column, pa.large_binary() if column.dtype == object else None)
        metadata = json.dumps(add_format_version("rows", {"schema": asdict(self.schema)}))
        table = pa.table(columns, metadata={"stopwell": metadata}).combine_chunks()
        options = pa.ipc.IpcWriteOptions(allow_64bit=True)
        with (
            write_atomically(path) as temporary_path,
            pa.ipc.new_file(str(temporary_path), table.schema, options=options) as file,
        ):
            file.write_table(table)

    @classmethod
    def load(cls, *paths: Path, inputs: bool = True) -> Self:
        """Load and concatenate the files at `paths`. With `inputs` false it skips the features, which is faster."""
        if len(paths) > 1:
            return cls.concatenate([cls.load(path, inputs=inputs) for path in paths])
        table, schema = _open(paths[0])
        input_names = []
        if inputs:
            input_names = [*schema.columns, ORIGINALS] if schema.has_originals else list(schema.columns)
        columns = {name: _to_series(table[f"inputs.{name}"], schema) for name in input_names}
        arrays = {
            name: _to_numpy(table[stored_name])
            for name, stored_name in ARROW_COLUMNS.items()
            if stored_name in table.column_names
        }
        return cls(schema, pd.DataFrame(columns, pd.RangeIndex(len(table)), copy=False), **arrays)


def _to_arrow(array: np.ndarray) -> np.ndarray | pa.FixedSizeListArray:
    return array if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(array.ravel(), array.shape[1])


def _to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    if not pa.types.is_fixed_size_list(column.type):
        return column.to_numpy()
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def _to_series(column: pa.ChunkedArray, schema: Schema) -> pd.Series:
    chunk = column.chunk(0)
    storage = getattr(chunk, "storage", chunk)
    if pa.types.is_fixed_size_list(storage.type):
        return make_image_table(storage.values.to_numpy().reshape(-1, *schema.image_shape)).iloc[:, 0]
    return column.to_pandas()


def _open(path: Path) -> tuple[pa.Table, Schema]:
    with translate_read_errors(path):
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        metadata = migrate_record("rows", json.loads(table.schema.metadata[b"stopwell"]))
    new_names = metadata.get("renamed", {})
    table = table.rename_columns([new_names.get(name, name) for name in table.column_names])
    return table, Schema(**metadata["schema"])
