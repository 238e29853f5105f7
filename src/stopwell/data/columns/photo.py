"""Image files in a table, each stored as its bytes. Only a pretrained encoder reads them."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError, prefix_errors
from stopwell.data.columns.base import DTYPE_EVIDENCE, ColumnSample, ColumnType, Evidence
from stopwell.data.parsing import ValueFormat, is_file_column
from stopwell.records.schema import Schema


class Photo(ColumnType):
    title = "Photographs"
    encoding = "photos"

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        """Match a column whose paths `ImagePathResolver` has replaced with the files."""
        return DTYPE_EVIDENCE if is_file_column(sample.column) else None

    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        from stopwell.data.readers.images import make_encoder_copy, read_image_bytes

        contents = {}
        for line, cell in column.dropna().drop_duplicates().items():
            with prefix_errors(f"line {line}: {column.name} {cell if isinstance(cell, Path) else ''}".strip()):
                if not isinstance(cell, Path | bytes | str):
                    raise StopwellError(f"expected an image as a Path, bytes or base64, got {type(cell).__name__}.")
                contents[cell] = make_encoder_copy(read_image_bytes(cell)) if cell else None
        return pd.Series(list(map(contents.get, column)), column.index, object, column.name)

    def compute_hashes(self, values: pd.Series) -> np.ndarray:
        return np.frombuffer(b"".join(hashlib.sha256(content or b"").digest()[:8] for content in values), np.uint64)

    def is_constant(self, values: pd.Series) -> bool:
        return values.nunique(dropna=False) < 2

    def format_value(self, cell: pd.Series, schema: Schema) -> str:
        from stopwell.data.readers.images import THUMBNAIL_SIDE, load_image, make_thumbnail_uri

        return make_thumbnail_uri(load_image(cell.iloc[0], THUMBNAIL_SIDE).convert("RGB"))
