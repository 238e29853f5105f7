"""The features of images, which stay bytes until a backend reads a batch."""

from dataclasses import replace
from pathlib import Path
from typing import Self, cast

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError
from stopwell.data.columns.image import get_pixels
from stopwell.data.headers import has_header, select_columns
from stopwell.data.parsing import ValueFormat, is_image_column
from stopwell.data.readers import images
from stopwell.data.rows import Rows
from stopwell.features.base import Features, RawInputs
from stopwell.features.settings import FeatureConfig
from stopwell.features.tables.features import TableFeatures
from stopwell.features.tables.preprocessor import FeatureMatrix
from stopwell.records.schema import ORIGINALS, PIXELS
from stopwell.tasks import Task

type ImageFile = Path | bytes | str
"""An image file's path, its content, or its content in base64."""


class ImageFeatures(Features):
    """Images as an array of bytes, in the shape that training had."""

    def transform(self, raw: RawInputs) -> np.ndarray:
        """Accept a column of images, arrays, rows of pixels, or image files as paths, bytes or base64."""
        pixel_max = self.schema.pixel_max or 255
        pixel_span = self.schema.pixel_span
        if isinstance(raw, pd.DataFrame):
            table = raw[[PIXELS]] if self.schema.has_originals and ORIGINALS in raw.columns else raw
            if table.shape[1] == 1:
                column = table.iloc[:, 0]
                if is_image_column(column):  # decoded when the dataset was read, so `pixel_span` is applied already
                    return self._convert_pixels(get_pixels(column), pixel_max, [])
                raw = column.tolist()
            elif table.shape[1] > 1 and has_header(table):
                names = self.schema.pixel_columns or [f"pixel{index}" for index in range(np.prod(self.shape))]
                pixels = images.parse_pixel_columns(select_columns(table, names), pixel_max, ValueFormat())
                return self._convert_pixels(pixels, pixel_max, pixel_span)
        files = _list_image_files(raw)
        if files:
            return np.stack(
                [images.decode_pixels(images.read_image_bytes(file), self.shape, pixel_span) for file in files]
            )
        return self._convert_pixels(raw, pixel_max, pixel_span)

    def _convert_pixels(self, pixels: RawInputs, pixel_max: int, pixel_span: list[float]) -> np.ndarray:
        try:
            if getattr(pixels, "dtype", None) == np.uint8:
                values = np.asarray(pixels)
            else:
                values = np.asarray(pixels, float if pixel_span else np.float32)
        except (TypeError, ValueError) as error:
            raise StopwellError(f"the rows must hold numbers: {error}") from None
        row_shape = values.shape[1:]
        is_flat = row_shape == (np.prod(self.shape),)
        lacks_channel_axis = (*row_shape, 1) == self.shape
        if not (row_shape == self.shape or is_flat or lacks_channel_axis):
            raise StopwellError(f"expected a list of rows of shape {self.shape}, but got {values.shape}.")
        return images.to_uint8(values, pixel_max, pixel_span).reshape(len(values), *self.shape)


def _list_image_files(raw: RawInputs) -> list[ImageFile]:
    """Return the image files in `raw`, or an empty list if it holds something else."""
    cells = raw.iloc[:, 0] if isinstance(raw, pd.DataFrame) and raw.shape[1] == 1 else raw
    is_string_array = getattr(cells, "ndim", None) == 1 and np.asarray(cells).dtype.kind in "OSU"
    is_sequence = isinstance(cells, list | tuple) or is_string_array
    if is_sequence and isinstance(next(iter(cells), None), Path | bytes | str):
        return cast(list[ImageFile], list(cells))
    return []


def to_image_table(raw: RawInputs, task: Task) -> pd.DataFrame:
    """Return one column of images for an encoder: file contents if training had files, and pixel arrays otherwise."""
    schema = task.schema
    cells: list[bytes | np.ndarray] = []
    if schema.has_originals:
        if isinstance(raw, pd.DataFrame) and ORIGINALS in raw.columns:
            files = list(raw[ORIGINALS])
        else:
            files = _list_image_files(raw)
        cells = [images.make_encoder_copy(images.read_image_bytes(file)) for file in files]
    if not cells:
        pixels = ImageFeatures(task, tuple(schema.image_shape)).transform(raw)
        pixel_max = schema.pixel_max or 255
        if pixel_max != 255:
            pixels = (pixels * (255 / pixel_max)).astype(np.uint8)
        cells = list(pixels)
    return pd.DataFrame({PIXELS: pd.Series(cells, dtype=object)})


class EmbeddedImageFeatures(TableFeatures):
    """Images as a table of one column, which an encoder embeds."""

    @classmethod
    def fit(cls, train: Rows, config: FeatureConfig) -> tuple[Self, FeatureMatrix]:
        return super().fit(replace(train, inputs=to_image_table(train.inputs, train.task)), config)

    def parse_inputs(self, raw: RawInputs) -> pd.DataFrame:
        return to_image_table(raw, self.task)
