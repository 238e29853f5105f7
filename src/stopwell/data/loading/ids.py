"""Add the id column that `id_format` composes, and infer that setting from the sample submission."""

from dataclasses import replace

import pandas as pd

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError, prefix_errors
from stopwell.core.names import match_names
from stopwell.data.composed_ids import compose_ids, infer_id_format
from stopwell.data.loading.files import DatasetFiles
from stopwell.data.parsing import ValueFormat
from stopwell.data.settings import Dataset

DEFAULT_ID_NAME = "Id"


def infer_id_settings(dataset: Dataset, files: DatasetFiles) -> dict[str, Candidate[object]]:
    """Return `id` and `id_format`, if the sample's first column is not the test file's, but is composed from those."""
    if dataset.id_format or files.sample is None or files.test is None or files.test.id_column:
        return {}
    name = str(files.sample.columns[0])
    if dataset.id or files.sample.shape[1] < 2 or match_names([name], files.test.table.columns):
        return {}
    with prefix_errors(files.paths["test"]):
        id_format = infer_id_format(files.test.table, files.sample[name], files.test_value_format)
    return {"id": Candidate(name, "the sample names it"), "id_format": id_format} if id_format else {}


def get_composed_id_name(dataset: Dataset, files: DatasetFiles) -> str:
    return dataset.id or (DEFAULT_ID_NAME if files.sample is None else str(files.sample.columns[0]))


def add_id_column(files: DatasetFiles, part: str, name: str, id_format: str) -> DatasetFiles:
    """Return `files` with the composed column `name` in its table `part`, which is `train` or `test`."""
    raw = getattr(files, part)
    if raw is None:
        return files
    table: pd.DataFrame = raw.table
    if match_names([name], table.columns):
        raise SettingError(f"the {part} file already has a column {name}. Choose another with `id`.", "id_format")
    value_format: ValueFormat = files.value_format if part == "train" else files.test_value_format
    with prefix_errors(files.paths[part]):
        raw = replace(raw, table=table.assign(**{name: compose_ids(table, id_format, value_format)}))
    if part == "test":
        return replace(files, test=raw)
    return replace(files, train=raw, added_columns=[*files.added_columns, name])
