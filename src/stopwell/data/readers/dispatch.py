"""Detect the format of a user's file or directory, and read it as a table with any images beside it."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np
import pandas as pd

from stopwell.core.candidates import Candidate, choose_candidate
from stopwell.core.errors import StopwellError, prefix_errors
from stopwell.core.names import split_words
from stopwell.core.text import format_list
from stopwell.data.columns.image import make_image_table
from stopwell.data.headers import name_unnamed_columns
from stopwell.data.parsing import LAYOUT_ATTR
from stopwell.data.readers import images, tables
from stopwell.data.readers.arrays import is_array_file, read_array, to_channels_last
from stopwell.data.readers.containers import iter_members
from stopwell.data.readers.directories import list_collection
from stopwell.data.readers.high_bit_depth import PixelRange
from stopwell.data.readers.label_files import LABEL_WORDS, choose_label_column, join_labels
from stopwell.data.settings import ReadOptions

# Column names for the sources that have none.
FILE_COLUMN = "file"
TEXT_COLUMN = "text"
LABEL_COLUMN = "label"


@dataclass
class RawDataset:
    """The rows of one file or directory, before any column is parsed."""

    table: pd.DataFrame
    images: np.ndarray | None = None
    id_column: str | None = None
    """Set only if the format of the source determines it, as are `target` and `text_column`."""
    target: str | None = None
    text_column: str | None = None
    notes: list[str] = field(default_factory=list)
    pixel_range: PixelRange = ()
    """The range that `images` were scaled from."""
    is_downscaled: bool = False
    read_originals: Callable[[], list[bytes]] = list
    files: list[PurePosixPath] | None = None
    """For a directory or archive of images or texts, the files that are its rows."""
    layout: dict[str, Candidate[object]] = field(default_factory=dict)
    """For a delimited file, the read options that were inferred."""

    def to_image_table(self, has_originals: bool) -> pd.DataFrame:
        assert self.images is not None
        return make_image_table(self.images, self.read_originals() if has_originals else None)


def detect_source_format(path: Path) -> Literal["table", "array", "collection"]:
    """Return how `path` is read. A `collection` is a directory or archive of images or texts."""
    first_members = list(islice(iter_members(path), 3))
    if first_members and not path.is_dir():
        if all(map(is_array_file, first_members)):
            return "array"
        if len(first_members) == 1 or all(member.content_suffix in tables.SUFFIXES for member in first_members):
            return "table"
    return "collection"


def read_raw_dataset(
    path: Path,
    labels: Path | None,
    options: ReadOptions,
    known_names: Collection[str],
    shape: list[int] | None,
    pixel_range: PixelRange | None = None,
    id_name: str | None = None,
) -> RawDataset:
    """Read the table, the array or the collection of files at `path`.

    `labels` is a file of labels for an array or a collection, and `id_name` is its column that names the files, if the
    user has set one. `known_names` are column names that a header may hold. `shape` and `pixel_range` apply to images,
    and are inferred from them if None.
    """
    with prefix_errors(path):
        source_format = detect_source_format(path)
        if source_format == "table":
            if labels:
                raise StopwellError("a table holds its own labels. Name their column as the target.")
            return _read_table_dataset(path, options, known_names)
        if source_format == "array":
            return _read_array_dataset(path, labels, options, known_names, pixel_range)

        collection = list_collection(path, "image" if shape else None)
        table = pd.DataFrame({FILE_COLUMN: collection.ids}, pd.RangeIndex(1, len(collection.names) + 1))
        raw = RawDataset(table, id_column=FILE_COLUMN, files=collection.names)
        if collection.skipped_files:
            raw.notes.append(f"Files in {path.name} that are skipped: {format_list(collection.skipped_files)}.")
        if labels:
            with prefix_errors(labels):
                label_table = tables.read_table(labels, options, known_names)
                raw.table, raw.id_column = join_labels(collection, label_table, id_name)
        elif collection.has_class_directories:
            raw.table[LABEL_COLUMN] = collection.list_classes()
            raw.target = LABEL_COLUMN
        if collection.modality == "image":
            raw.images, raw.pixel_range, raw.is_downscaled = collection.read_images(shape, pixel_range)
            raw.read_originals = collection.read_originals
        else:
            raw.table[TEXT_COLUMN] = collection.read_texts(options.encoding)
            raw.text_column = TEXT_COLUMN
        return raw


def _read_table_dataset(path: Path, options: ReadOptions, known_names: Collection[str]) -> RawDataset:
    table = tables.read_table(path, options, known_names)
    raw = RawDataset(table, layout=table.attrs.pop(LAYOUT_ATTR, {}))
    # This is not written as a setting, since `skip` would drop rows from a later export that has no title.
    if skipped := raw.layout.pop("skip", None):
        raw.notes.append(
            f"Lines at the top of {path.name} that are skipped, since {skipped.evidence}: {skipped.value}."
        )
    return raw


def _read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the inputs at `path`, and their labels if it holds a second array."""
    names = [member.name.stem for member in iter_members(path)]
    if len(names) > 2:
        raise StopwellError(f"this holds {format_list(names)}. Name one, as in {path / names[0]}.")
    with closing(iter_members(path)) as members:
        arrays = {member.name.stem: read_array(member) for member in members}
    candidates = []
    for name, array in arrays.items():
        rank = (array.size, LABEL_WORDS.isdisjoint(split_words(name)), array.ndim)
        candidates.append(Candidate(name, f"its shape is {array.shape}", rank))
    hint = f"Name each, as in {path / names[0]}, with the settings `train` and `labels`."
    chosen = choose_candidate(candidates, "the array of inputs", hint)
    assert chosen
    inputs = arrays.pop(chosen.value)
    return inputs, next(iter(arrays.values()), None)


def _read_array_labels(path: Path, options: ReadOptions, known_names: Collection[str]) -> tuple[np.ndarray, str]:
    """Return the labels in the table or array at `path`, and the name for their column."""
    if detect_source_format(path) != "table":
        return _read_arrays(path)[0], LABEL_COLUMN
    table = name_unnamed_columns(tables.read_table(path, options))
    name = choose_label_column(table, known_names)
    # Among several columns it keeps its name, by which the setting `target` selects it.
    is_name_needed = table.shape[1] > 1 and not name.startswith("column")
    return table[name].to_numpy(), name if is_name_needed else LABEL_COLUMN


def _read_array_dataset(
    path: Path,
    labels_path: Path | None,
    options: ReadOptions,
    known_names: Collection[str],
    pixel_range: PixelRange | None,
) -> RawDataset:
    inputs, labels = _read_arrays(path)
    target = LABEL_COLUMN
    if labels_path:
        with prefix_errors(labels_path):
            labels, target = _read_array_labels(labels_path, options, known_names)
    if not inputs.ndim or not len(inputs):
        raise StopwellError("found no rows.")
    has_images = inputs.ndim > 2
    table = pd.DataFrame(None if has_images else inputs, pd.RangeIndex(1, len(inputs) + 1))
    raw = RawDataset(name_unnamed_columns(table))
    if has_images:
        pixels = to_channels_last(inputs)
        raw.pixel_range = images.infer_array_pixel_range(pixels) if pixel_range is None else pixel_range
        raw.images = images.to_uint8(pixels, pixel_range=raw.pixel_range)
    if labels is not None:
        if labels.shape not in ((len(inputs),), (len(inputs), 1)):
            raise StopwellError(f"{len(inputs):,} rows need a label each, but the labels' shape is {labels.shape}.")
        raw.table[target] = labels.ravel()
        raw.target = target
    return raw
