"""Datasets whose rows have several features, or one that is neither a text nor an image."""

import pandas as pd

from stopwell.data.headers import align_column_names
from stopwell.data.modalities.base import Modality, PhotoReader, RawRows
from stopwell.data.parsing import ValueFormat
from stopwell.records.schema import Schema


class TableModality(Modality):
    name = "table"
    is_tabular = True

    def extract_inputs(
        self, raw: RawRows, schema: Schema, value_format: ValueFormat, read_photos: PhotoReader
    ) -> pd.DataFrame:
        """Return the table of `raw`, with each path in a `photo` column replaced by that file's content."""
        photo_names = [name for name, type_name in schema.columns.items() if type_name == "photo"]
        if not photo_names:
            return raw.table
        unlabeled_layout = [name for name in schema.file_columns if name not in schema.target_columns]
        table = align_column_names(
            raw.table, schema.columns, [list(schema.columns), unlabeled_layout, schema.file_columns]
        )
        path_names = [name for name in photo_names if name in table and table[name].notna().any()]
        return table.assign(**read_photos(table[path_names])) if path_names else table
