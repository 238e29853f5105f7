"""Step 1: read a dataset's files into tables of unparsed cells."""

from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import pandas as pd

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError, prefix_errors
from stopwell.data.headers import align_column_names, has_header, name_unnamed_columns
from stopwell.data.parsing import SEMICOLONS_ATTR, TYPED_ATTR, ColumnOptions, ValueFormat
from stopwell.data.readers.dispatch import RawDataset, read_raw_dataset
from stopwell.data.readers.tables import read_table
from stopwell.data.roles import find_column
from stopwell.data.settings import Dataset, ReadOptions
from stopwell.data.side_tables import SideTable

type InferredSettings = dict[tuple[str, ...], Candidate[object]]
"""The settings that `init` writes, by their path of keys. A value that the user stated has no evidence."""


@dataclass(frozen=True)
class DatasetFiles:
    paths: dict[str, Path]
    """By the setting that names each."""
    train: RawDataset
    test: RawDataset | None
    sample: pd.DataFrame | None
    value_format: ValueFormat
    """The training file's. Inferring a column's type adds that column's format to its `columns`."""
    test_value_format: ValueFormat
    """It shares `columns` with `value_format`, so that a test column is parsed as the training column was."""
    has_typed_cells: bool
    """Whether the training file declares which cells are text, as Parquet does."""
    side_tables: list[SideTable] = field(default_factory=list)
    added_columns: list[str] = field(default_factory=list)
    """The columns of `train` that were joined or composed, and that its file lacks."""

    @property
    def notes(self) -> list[str]:
        return self.train.notes + (self.test.notes if self.test else [])

    @property
    def used_files(self) -> dict[str, list[PurePosixPath]]:
        """For `train` and `test` if they are directories or archives, the files that are their rows."""
        return {key: raw.files for key, raw in (("train", self.train), ("test", self.test)) if raw and raw.files}


def read_dataset_files(dataset: Dataset) -> DatasetFiles:
    paths = {key: Path(path) for key, path in dataset.files.items()}
    # These names help a reader to recognise the header line. A number is a position, not a name.
    header_names = [name for name in (*dataset.targets, dataset.id) if name and not name.lstrip("-").isdigit()]
    sample = None
    if "sample" in paths:
        with prefix_errors(paths["sample"]):
            sample = read_table(paths["sample"], ReadOptions(header=True, encoding=dataset.read.encoding), header_names)
        header_names = header_names or list(sample.columns[:1])

    train = read_raw_dataset(
        paths["train"], paths.get("labels"), dataset.read, header_names, dataset.image_shape, id_name=dataset.id
    )
    is_headerless = not has_header(train.table)
    train = replace(train, table=name_unnamed_columns(train.table))
    has_typed_cells = train.table.attrs.pop(TYPED_ATTR, False)
    value_maps: dict[str, ColumnOptions] = {
        find_column(train.table, name, "value_map"): {"value_map": value_map}
        for name, value_map in dataset.value_map.items()
    }
    value_format = replace(infer_value_format(train.table, dataset.read, ValueFormat()), columns=value_maps)

    test = None
    test_value_format = value_format
    if "test" in paths:
        test = _read_test_file(paths, dataset.test_read_options, train, is_headerless)
        with prefix_errors(paths["test"]):
            test_value_format = infer_value_format(test.table, dataset.test_read_options, value_format)
    return DatasetFiles(paths, train, test, sample, value_format, test_value_format, has_typed_cells)


def infer_value_format(table: pd.DataFrame, options: ReadOptions, default: ValueFormat) -> ValueFormat:
    """Return `default`, overridden by the stated `options` and then by what the cells of `table` prove."""
    stated = options.model_dump(include=set(vars(default)), exclude_defaults=True)
    return replace(default, **stated, semicolons=table.attrs.pop(SEMICOLONS_ATTR, False)).infer_from(table)


def _get_image_shape(raw: RawDataset) -> list[int] | None:
    return None if raw.images is None else list(raw.images.shape[1:])


def _read_test_file(
    paths: dict[str, Path], options: ReadOptions, train: RawDataset, is_train_headerless: bool
) -> RawDataset:
    if is_train_headerless and options.header is None and not train.id_column:
        options = options.model_copy(update={"header": False})
    names = list(train.table.columns)
    image_shape = _get_image_shape(train)
    test = read_raw_dataset(
        paths["test"], paths.get("test_labels"), options, names, image_shape, train.pixel_range, train.id_column
    )
    if _get_image_shape(test) != image_shape:
        raise SettingError(
            f"these rows differ from the training rows in modality or shape: their image shape is "
            f"{_get_image_shape(test)}, not {image_shape}.",
            "test",
        )
    return replace(test, table=align_column_names(test.table, names, [])) if has_header(test.table) else test
