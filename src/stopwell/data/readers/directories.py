"""Directories and archives of images or of texts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError, prefix_errors
from stopwell.data.readers import images
from stopwell.data.readers.containers import detect_encoding, iter_members, select_members, translate_decode_errors
from stopwell.data.readers.high_bit_depth import PixelRange, estimate_pixel_range

MAX_FILE_BYTES = 200 * 10**6
TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".eml", ".html", ".htm")
MIN_MODALITY_FRACTION = 0.5
"""The rarer modality is ignored if it has less than this fraction of the other's number of files."""
SPLIT_WORDS = ("train", "test", "val")


class DecodedImages(NamedTuple):
    pixels: np.ndarray
    pixel_range: PixelRange
    """The range that `pixels` were scaled from."""
    is_downscaled: bool
    """Whether any file has more pixels than its row of `pixels`."""


@dataclass(frozen=True)
class FileCollection:
    """The image files or the text files of the directory or archive `path`. Each file is a row."""

    path: Path
    modality: str
    names: list[PurePosixPath]
    """The files, relative to `path`, in the order of the rows."""
    prefix_depth: int
    """The number of leading directories that all `names` share."""
    skipped_files: list[str]

    @property
    def has_class_directories(self) -> bool:
        return len(self.names[0].parts) > self.prefix_depth + 1

    @property
    def ids(self) -> list[str]:
        return ["/".join(name.parts[self.prefix_depth :]) for name in self.names]

    def list_classes(self) -> list[str]:
        """Return the subdirectory of each file."""
        classes = [name.parts[self.prefix_depth] for name in self.names]
        if all(any(word in name.lower() for word in SPLIT_WORDS) for name in set(classes)):
            parent = self.path.joinpath(*self.names[0].parts[: self.prefix_depth])
            choices = ", ".join(str(parent / name) for name in sorted(set(classes)))
            raise StopwellError(f"its subdirectories are splits, not classes. Name one: {choices}.")
        return classes

    def iter_contents(self) -> Iterator[tuple[int, bytes]]:
        """Yield each file's index in `names` and its bytes, in the order of the archive."""
        indices = {name: index for index, name in enumerate(self.names)}
        for member in select_members(self.path, indices):
            with member.open() as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise StopwellError(f"{member.name} is too large: the limit is {MAX_FILE_BYTES // 10**6} MB.")
            yield indices[member.name], content

    def decode_text(self, index: int, content: bytes, encoding: str | None) -> str:
        with prefix_errors(self.names[index]):
            encoding = encoding or detect_encoding(content, lenient=True)
            with translate_decode_errors(encoding):
                return content.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")

    def decode_image(self, index: int, content: bytes, shape: tuple[int, ...], pixel_range: PixelRange) -> np.ndarray:
        with prefix_errors(self.names[index]):
            return images.decode_pixels(content, shape, pixel_range)

    def read_texts(self, encoding: str | None) -> list[str]:
        texts = {index: self.decode_text(index, content, encoding) for index, content in self.iter_contents()}
        return [texts[index] for index in range(len(self.names))]

    def read_originals(self) -> list[bytes]:
        """Return the image files as a pretrained encoder reads them."""
        contents = {index: images.make_encoder_copy(content) for index, content in self.iter_contents()}
        return [contents[index] for index in range(len(self.names))]

    def read_images(self, shape: list[int] | None, pixel_range: PixelRange | None) -> DecodedImages:
        """Decode all files to one shape. `shape` and `pixel_range` are inferred from the files if they are None."""
        infos = []
        for index, content in self.iter_contents():
            with prefix_errors(self.names[index]):
                infos.append(images.inspect_image(content))
        if pixel_range is None:
            pixel_range = estimate_pixel_range([value for info in infos for value in info.extrema])
        pixels = np.empty((len(self.names), *images.choose_common_shape(infos, shape)), np.uint8)
        for index, content in self.iter_contents():
            pixels[index] = self.decode_image(index, content, pixels.shape[1:], pixel_range)
        is_downscaled = any(math.prod(info.size) > math.prod(pixels.shape[1:3]) for info in infos)
        return DecodedImages(pixels, pixel_range, is_downscaled)


def get_file_modality(name: PurePosixPath) -> str | None:
    """Return `image`, `text` or None, by the suffix of `name`."""
    suffix = name.suffix.lower()
    if suffix in images.SUFFIXES:
        return "image"
    return "text" if suffix in TEXT_SUFFIXES or suffix[1:].isdigit() else None


def _infer_modality(names: list[PurePosixPath]) -> str:
    """Return `image` or `text`. A text file that is named like an image annotates it, and does not count."""
    image_names = [name for name in names if get_file_modality(name) == "image"]
    image_stems = {name.stem for name in image_names}
    text_count = sum(get_file_modality(name) == "text" and name.stem not in image_stems for name in names)
    counts = {"image": len(image_names), "text": text_count}
    candidates = [
        Candidate(modality, f"{count:,} files", (count >= MIN_MODALITY_FRACTION * max(counts.values()),))
        for modality, count in counts.items()
        if count
    ]
    hint = "Set `image_shape` to read the images, or move them away to read the texts."
    chosen = choose_candidate(candidates, "the modality of its rows", hint)
    if chosen is None:
        raise StopwellError("found no images and no texts.")
    return chosen.value


def _count_shared_directories(names: list[PurePosixPath]) -> int:
    depth = 0
    while all(len(name.parts) > depth + 1 and name.parts[depth] == names[0].parts[depth] for name in names):
        depth += 1
    return depth


def list_collection(path: Path, modality: str | None = None) -> FileCollection:
    """Return the files of `modality`, which is inferred if None, in the directory or archive `path`, sorted.

    If at least half of them are in subdirectories, the others are skipped. If not, those in subdirectories are.
    """
    all_names = sorted({member.name for member in iter_members(path)})
    modality = modality or _infer_modality(all_names)
    names = [name for name in all_names if get_file_modality(name) == modality]
    if not names:
        raise StopwellError(f"found no {modality}s.")
    depth = _count_shared_directories(names)
    nested_names = [name for name in names if len(name.parts) > depth + 1]
    names = nested_names if 2 * len(nested_names) >= len(names) else sorted(set(names) - set(nested_names))
    return FileCollection(path, modality, names, depth, sorted(map(str, set(all_names) - set(names))))
