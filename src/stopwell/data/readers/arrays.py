"""NumPy and IDX files."""

import io
import math
import re

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.data.readers.containers import InputFile, check_size, open_decompressed

IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
"""By the third byte of an IDX file. The fourth is the number of dimensions."""
BLOCK_BYTES = 1 << 24


def is_array_file(member: InputFile) -> bool:
    return member.content_suffix in (".npy", ".idx") or bool(re.search(r"idx\d", member.name.name.lower()))


def parse_idx(content: bytes) -> np.ndarray:
    try:
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, IDX_DTYPES[content[2]], offset=4 + shape.nbytes).reshape(shape)
    except IndexError, KeyError, ValueError:
        raise StopwellError("this is not an IDX file, or it is truncated.") from None


def read_array(member: InputFile) -> np.ndarray:
    content = io.BytesIO()
    with open_decompressed(member) as file:
        while block := file.read(BLOCK_BYTES):
            content.write(block)
            check_size(content.tell())
    if member.content_suffix != ".npy":
        return parse_idx(content.getvalue())
    content.seek(0)
    try:
        return np.load(content, allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise StopwellError(f"this is not an array of numbers or strings ({str(error).partition('.')[0]}).") from None


def to_channels_last(array: np.ndarray) -> np.ndarray:
    """Return the images in `array` with the shape (rows, height, width, channels)."""
    if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] not in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.shape[3:] not in ((), (1,), (3,)) or array.dtype.kind not in "uifb" or not math.prod(array.shape):
        raise StopwellError(f"an array of shape {array.shape} is neither a table nor images of 1 or 3 channels.")
    return array.reshape(*array.shape[:3], -1)
