"""Images with more than 8 bits per channel: their stored values, and the range that a dataset's are scaled from."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps

from stopwell.core.outliers import get_inlier_range

if TYPE_CHECKING:
    from PIL.ImageFile import _Tile

type PixelRange = Sequence[float]
"""The two values that become black and white. Empty if a dataset has only 8-bit images."""

TIFF_SAMPLE_FORMAT_TAG = 339
TIFF_UNSIGNED = (1,)


def _get_raw_mode(tile: _Tile) -> str:
    """Return Pillow's name for the layout of the pixels in the file, such as `RGB;16B`."""
    if isinstance(tile.args, str):
        return tile.args
    return str(tile.args[0]) if tile.args else ""


def has_high_bit_depth(image: Image.Image) -> bool:
    if image.mode[0] in "IF":
        return True
    return image.mode.startswith("RGB") and any(";16" in _get_raw_mode(tile) for tile in getattr(image, "tile", []))


def read_stored_values(open_image: Callable[[], Image.Image]) -> np.ndarray:
    """Return the values of an image at full precision, with its EXIF orientation applied and without alpha."""
    image = open_image()
    is_unsigned = (
        image.mode == "I"
        and image.format == "TIFF"
        and image.tag_v2.get(TIFF_SAMPLE_FORMAT_TAG, TIFF_UNSIGNED) == TIFF_UNSIGNED  # type: ignore[attr-defined]
    )
    values = np.asarray(ImageOps.exif_transpose(image))
    if values.ndim == 2:
        return values.view(np.uint32) if is_unsigned else values

    # Pillow keeps only the high byte of a 16-bit colour. In the opposite byte order, it keeps the low byte.
    swapped_image = open_image()
    tiles = swapped_image.tile  # type: ignore[attr-defined]
    for index, tile in enumerate(tiles):
        mode = _get_raw_mode(tile).replace(";16N", f";16{sys.byteorder[0].upper()}")
        swapped_mode = mode[:-1] + {"B": "L", "L": "B"}[mode[-1]]
        arguments = swapped_mode if isinstance(tile.args, str) else (swapped_mode, *tile.args[1:])
        tiles[index] = tile._replace(args=arguments)
    low_bytes = np.asarray(ImageOps.exif_transpose(swapped_image))
    return (values.astype(np.uint16) << 8 | low_bytes)[..., :3]


def compute_extrema(values: np.ndarray) -> list[float]:
    """Return the minimum and the maximum of the finite `values`, or an empty list if there are none."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return [float(finite.min()), float(finite.max())] if finite.size else []


def estimate_pixel_range(extrema: list[float]) -> list[float]:
    """Return the range of all images' `extrema` without outliers, so that a hot pixel does not darken the others."""
    if not extrema:
        return []
    low, high = get_inlier_range(np.array(extrema), gap=10)
    return [low, high] if low < high else []


def _infer_white_level(values: np.ndarray) -> int:
    """Assume that integers have 16 bits, and that floats end at 1 or at 255."""
    if values.dtype.kind != "f":
        return 1 << 16
    return 1 if np.nanmax(values) <= 1 else 256


def scale_to_uint8(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Map `values` from `pixel_range`, or from the usual range of their dtype if that is empty, to 0-255."""
    low, high = pixel_range or (0, _infer_white_level(values))
    return np.nan_to_num((values.astype(float) - low) * (256 / (high - low))).clip(0, 255).astype(np.uint8)
