"""Convert image files, arrays and columns of pixels to `uint8` images of one shape."""

import base64
import io
import math
import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image, ImageOps

from stopwell.core.errors import StopwellError
from stopwell.data.columns.number import parse_numbers
from stopwell.data.parsing import ValueFormat
from stopwell.data.readers.high_bit_depth import (
    PixelRange,
    compute_extrema,
    estimate_pixel_range,
    has_high_bit_depth,
    read_stored_values,
    scale_to_uint8,
)

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM")
MAX_PIXELS = 80_000_000
MAX_DATASET_BYTES = 8 * 10**9
MAX_ENCODER_SIDE = 448
"""The limit on the shorter side of the copy that pretrained encoders read."""
MAX_DEFAULT_SIDE = 64
"""The limit on the longer side of the shape that is chosen if `image_shape` is not set."""
THUMBNAIL_SIDE = 96
MIN_PIXEL_COLUMNS = 64
PIXEL_COLUMN_NAME = re.compile(r"(?i)(pixel|pix|px|column)[\W_]*\d+([\W_]\d+)?|\d+x\d+")


class ImageInfo(NamedTuple):
    size: tuple[int, int]
    """The width and the height."""
    mode: str
    extrema: list[float]
    """The darkest and the brightest value if the image has more than 8 bits per channel, else empty."""


def open_image(content: bytes) -> Image.Image:
    """Open the image file `content`, reading only its header."""
    size_error = StopwellError(f"the image is too large: the limit is {MAX_PIXELS // 10**6} million pixels.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise size_error from None
    except OSError, ValueError:
        raise StopwellError("this is not an image that can be read. Replace or remove it.") from None
    if image.width * image.height > MAX_PIXELS:
        raise size_error
    return image


@contextmanager
def _translate_image_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError) as error:
        raise StopwellError(f"the image is damaged ({error}). Replace or remove it.") from None


def inspect_image(content: bytes) -> ImageInfo:
    image = open_image(content)
    extrema = []
    with _translate_image_errors():
        if has_high_bit_depth(image):
            extrema = compute_extrema(read_stored_values(lambda: open_image(content)))
    return ImageInfo(image.size, image.mode, extrema)


def load_image(content: bytes, min_side: int, pixel_range: PixelRange = ()) -> Image.Image:
    """Decode the image file `content`, with its EXIF orientation applied and any transparency on white.

    A large JPEG is decoded at a reduced scale, down to `min_side`. More than 8 bits are scaled from `pixel_range`.
    """
    image = open_image(content)
    with _translate_image_errors():
        if has_high_bit_depth(image):
            values = read_stored_values(lambda: open_image(content))
            image = Image.fromarray(scale_to_uint8(values, pixel_range))
        else:
            image.draft(None, (min_side, min_side))
            image = ImageOps.exif_transpose(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image


def decode_pixels(content: bytes, shape: tuple[int, ...], pixel_range: PixelRange = ()) -> np.ndarray:
    """Return the image file `content` resized to `shape`, (height, width, channels), whatever its aspect ratio."""
    height, width, channels = shape
    image = load_image(content, 2 * max(height, width), pixel_range).convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def make_encoder_copy(content: bytes) -> bytes:
    """Return `content`, re-encoded as a JPEG if it exceeds `MAX_ENCODER_SIDE` or 8 bits per channel."""
    info = inspect_image(content)
    if min(info.size) <= MAX_ENCODER_SIDE and not info.extrema:
        return content
    image = load_image(content, MAX_ENCODER_SIDE, estimate_pixel_range(info.extrema)).convert("RGB")
    scale = min(1, MAX_ENCODER_SIDE / min(image.size))
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def read_image_bytes(file: Path | bytes | str) -> bytes:
    """Return the bytes of `file`. A string is base64 and never a path, or a served model would read any file."""
    if isinstance(file, Path):
        return file.read_bytes()
    if not isinstance(file, str):
        return file
    try:
        return base64.b64decode("".join(file.split()), validate=True)
    except ValueError:
        raise StopwellError("an image passed as a string must be base64. Pass a file as a pathlib.Path.") from None


def make_thumbnail_uri(image: Image.Image) -> str:
    """Shrink `image` in place, and return it as a `data:` URI."""
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def choose_common_shape(infos: list[ImageInfo], image_shape: list[int] | None) -> tuple[int, ...]:
    """Return (height, width, channels) for the images of `infos`, completing the user's `image_shape`.

    The default is their median size, scaled down to `MAX_DEFAULT_SIDE`, with one channel only if all are greyscale.
    """
    median_sides = np.median([info.size[::-1] for info in infos], axis=0)
    scale = min(1, MAX_DEFAULT_SIDE / median_sides.max())
    default_sides = np.maximum(1, median_sides * scale).round().astype(int).tolist()
    channels = 1 if all(Image.getmodebase(info.mode) == "L" for info in infos) else 3
    shape = (*(image_shape or default_sides), channels)[:3]
    if len(infos) * math.prod(shape) > MAX_DATASET_BYTES:
        raise StopwellError(f"these images need over {MAX_DATASET_BYTES // 10**9} GB. Set a smaller `image_shape`.")
    return shape


def infer_array_pixel_range(values: np.ndarray) -> list[float]:
    """Return the range to scale the images `values` from, or an empty list if they are 8-bit values in any dtype."""
    with suppress(StopwellError):
        if to_uint8(values).max() > 1 or values.dtype == np.uint8:
            return []
    return estimate_pixel_range([extremum for image in values for extremum in compute_extrema(image)])


def to_uint8(values: np.ndarray, pixel_max: int = 255, pixel_range: PixelRange = ()) -> np.ndarray:
    """Return the images `values` scaled from `pixel_range`. If that is empty, they must be integers to `pixel_max`."""
    if pixel_range:
        return np.stack([scale_to_uint8(image, pixel_range) for image in values])
    if values.size and not (values.min() >= 0 and values.max() <= pixel_max):
        raise StopwellError(f"pixels must lie between 0 and {pixel_max}.")
    if values.dtype.kind == "f" and (values % 1).any():
        raise StopwellError(f"pixels must be whole numbers from 0 to {pixel_max}; the model scales them.")
    return values.astype(np.uint8, copy=False)


def _parse_pixel_column(column: pd.Series, pixel_max: int, value_format: ValueFormat) -> np.ndarray:
    if isinstance(column.dtype, pd.StringDtype) and not value_format.missing:
        with suppress(pa.ArrowInvalid):  # integers parse in half the time of floats
            integers = column.array.__arrow_array__().cast("uint8")
            if not integers.null_count:
                values = integers.to_numpy()
                if values.max(initial=0) <= pixel_max:
                    return values
    values = parse_numbers(column, value_format).to_numpy()
    is_valid = (values >= 0) & (values <= pixel_max) & (values == values.round())
    if not is_valid.all():
        index = is_valid.argmin()
        raise StopwellError(
            f"line {column.index[index]}: {column.name} is {values[index]:g}, not an integer from 0 to {pixel_max}."
        )
    return values.astype(np.uint8)


def parse_pixel_columns(table: pd.DataFrame, pixel_max: int, value_format: ValueFormat) -> np.ndarray:
    """Return `table`, whose cells are integers from 0 to `pixel_max`, as a row-major `uint8` array."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        columns = (column for _, column in table.items())
        by_column = np.stack(
            list(pool.map(lambda column: _parse_pixel_column(column, pixel_max, value_format), columns))
        )
    # Transpose a few rows at a time, since one large transposition misses the CPU cache at every value.
    return np.concatenate([block.T.copy() for block in np.array_split(by_column, len(table) // 256 + 1, axis=1)])


def infer_shape_from_columns(table: pd.DataFrame, image_shape: list[int] | None) -> tuple[int, ...] | None:
    """Return the shape of the images whose pixels are the columns of `table`, or None if they are not pixels.

    Without the user's `image_shape`, only square greyscale images with columns named like pixels are recognized.
    """
    column_count = table.shape[1]
    if image_shape:
        shape = (*image_shape, column_count // math.prod(image_shape))[:3]
        if math.prod(shape) != column_count or shape[2] not in (1, 3):
            raise StopwellError(f"images of shape {image_shape} do not fit the {column_count:,} feature columns.")
        return shape
    if column_count < MIN_PIXEL_COLUMNS or not all(map(PIXEL_COLUMN_NAME.fullmatch, table)):
        return None
    side = math.isqrt(column_count)
    if side**2 != column_count:  # the order of a colour image's channels and pixels cannot be inferred
        return None
    try:
        head = [_parse_pixel_column(column.iloc[:100], 255, ValueFormat()) for _, column in table.items()]
    except StopwellError:
        return None
    if table.columns[0].startswith("column") and np.concatenate(head).max() <= 1:  # unnamed binary features
        return None
    return (side, side, 1)
