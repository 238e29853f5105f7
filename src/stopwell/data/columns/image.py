"""Images of one shape, as an Arrow tensor of `uint8`, so that a stored column is memory-mapped and not copied."""

import hashlib
import math

import numpy as np
import pandas as pd
import pyarrow as pa

from stopwell.core.errors import StopwellError
from stopwell.data.columns.base import DTYPE_EVIDENCE, ColumnSample, ColumnType, Evidence
from stopwell.data.parsing import ValueFormat, is_image_column
from stopwell.records.schema import ORIGINALS, PIXELS, Schema


def make_image_table(pixels: np.ndarray, originals: list[bytes] | None = None) -> pd.DataFrame:
    """Return a table of `pixels`, `uint8` of shape (rows, height, width, channels), and of the files `originals`."""
    storage = pa.FixedSizeListArray.from_arrays(pixels.reshape(-1), math.prod(pixels.shape[1:]))
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.uint8(), pixels.shape[1:]), storage)
    columns = {PIXELS: pd.arrays.ArrowExtensionArray(tensors)}
    if originals:
        columns[ORIGINALS] = pd.Series(originals, dtype=object)
    return pd.DataFrame(columns, copy=False)


def get_pixels(column: pd.Series) -> np.ndarray:
    """Return an image column as an array of shape (rows, height, width, channels). One chunk is not copied."""
    chunks = column.array.__arrow_array__()
    tensors = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    return tensors.storage.flatten().to_numpy().reshape(-1, *tensors.type.shape)


class Image(ColumnType):
    title = "Images"
    encoding = "pixels"

    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        return DTYPE_EVIDENCE if is_image_column(sample.column) else None

    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        if not is_image_column(column):
            raise StopwellError(
                f"{column.name} holds no images. Pass images as a directory, an array or columns of pixels. "
                "A column of file names has the type photo."
            )
        return column

    def compute_hashes(self, values: pd.Series) -> np.ndarray:
        digests = (hashlib.sha1(image, usedforsecurity=False).digest()[:8] for image in get_pixels(values))
        return np.frombuffer(b"".join(digests), np.uint64)

    def is_constant(self, values: pd.Series) -> bool:
        return False

    def format_value(self, cell: pd.Series, schema: Schema) -> str:
        from PIL.Image import fromarray

        from stopwell.data.readers.images import make_thumbnail_uri

        pixels = (get_pixels(cell)[0] * (255 / (schema.pixel_max or 255))).astype(np.uint8)
        return make_thumbnail_uri(fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
