"""Datasets whose rows are images of one shape, from an array, from columns of pixels or from one file per row."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from stopwell.data.columns.image import make_image_table
from stopwell.data.headers import has_header, select_columns
from stopwell.data.modalities.base import FileDecoder, FileModality, PhotoReader, RawRows
from stopwell.data.parsing import ValueFormat
from stopwell.records.schema import Schema


class ImageModality(FileModality):
    name = "image"
    is_visual = True

    def extract_inputs(
        self, raw: RawRows, schema: Schema, value_format: ValueFormat, read_photos: PhotoReader
    ) -> pd.DataFrame:
        from stopwell.data.readers.images import parse_pixel_columns  # imports Pillow

        if raw.images is not None:
            return raw.to_image_table(schema.has_originals)
        table = raw.table
        pixel_names = schema.pixel_columns or [f"pixel{index}" for index in range(math.prod(schema.image_shape))]
        holds_files = table.shape[1] == 1 and table.columns[0] not in pixel_names
        if holds_files or not has_header(table):
            return table  # the features decode files, and take unnamed pixels by position
        pixels = parse_pixel_columns(select_columns(table, pixel_names), schema.pixel_max or 255, value_format)
        return make_image_table(pixels.reshape(-1, *schema.image_shape))

    def decode_files(
        self, decoder: FileDecoder, files: Sequence[tuple[int, bytes]], schema: Schema, encoding: str | None
    ) -> pd.DataFrame:
        from stopwell.data.readers.images import make_encoder_copy  # imports Pillow

        shape = tuple(schema.image_shape)
        pixels = np.stack([decoder.decode_image(index, content, shape, schema.pixel_span) for index, content in files])
        originals = [make_encoder_copy(content) for _, content in files] if schema.has_originals else None
        return make_image_table(pixels, originals)

    def get_feature_types(self, schema: Schema) -> dict[str, str]:
        return {}

    def describe_inputs(self, schema: Schema) -> list[str]:
        return [f"Images: {' × '.join(map(str, schema.image_shape))}."]
