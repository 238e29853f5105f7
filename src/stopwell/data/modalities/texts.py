"""Datasets whose only feature is a text, from a table's column or from one file per row."""

from collections.abc import Sequence

import pandas as pd

from stopwell.data.modalities.base import FileDecoder, FileModality, PhotoReader, RawRows
from stopwell.data.parsing import ValueFormat
from stopwell.records.schema import Schema


class TextModality(FileModality):
    name = "text"

    def extract_inputs(
        self, raw: RawRows, schema: Schema, value_format: ValueFormat, read_photos: PhotoReader
    ) -> pd.DataFrame:
        if raw.text_column is None:
            return raw.table
        return raw.table[[raw.text_column]].set_axis(list(schema.columns), axis=1)

    def parse_argument(self, argument: str) -> pd.DataFrame:
        return pd.DataFrame([argument], index=[1])

    def decode_files(
        self, decoder: FileDecoder, files: Sequence[tuple[int, bytes]], schema: Schema, encoding: str | None
    ) -> pd.DataFrame:
        texts = [decoder.decode_text(index, content, encoding) for index, content in files]
        return pd.DataFrame(texts, columns=list(schema.columns))
