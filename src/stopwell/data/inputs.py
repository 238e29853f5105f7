"""The one route from a file to model inputs: a reader returns raw rows, and the modality extracts the inputs.

The loader calls `extract_inputs` for the training and test files, `stopwell predict` calls it for each block through
`iter_input_blocks`, and `stopwell score` through `read_labeled_inputs`.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError, prefix_errors, rewrite_setting_names
from stopwell.core.names import match_names
from stopwell.core.text import format_list
from stopwell.data.composed_ids import compose_ids, list_id_columns
from stopwell.data.headers import align_column_names, has_header
from stopwell.data.modalities import get_modality
from stopwell.data.modalities.base import FileModality
from stopwell.data.parsing import ValueFormat, to_stripped_strings
from stopwell.data.readers.directories import FileCollection, get_file_modality, list_collection
from stopwell.data.readers.dispatch import RawDataset, detect_source_format, read_raw_dataset
from stopwell.data.readers.image_paths import ImagePathResolver
from stopwell.data.readers.image_search import find_image_files
from stopwell.data.readers.tables import read_blocks
from stopwell.data.settings import ReadOptions
from stopwell.records.schema import Schema

FILES_PER_BLOCK = 256
PATH_PATTERN = re.compile(r"(?i)\S+\.(csv|tsv|txt|gz|zip|parquet|xlsx|jsonl|npy|png|jpe?g)|[^\s,;]*/[^\s,;]*")
"""An argument that matches is a path even if it does not exist, so that a mistyped path is not predicted as a text."""

type ResolverFinder = Callable[[pd.DataFrame], ImagePathResolver]
"""Returns the image files for columns of image paths."""


class InputBlock(NamedTuple):
    ids: list[str] | None
    """None if the source has no ids."""
    inputs: pd.DataFrame | np.ndarray


@dataclass(frozen=True)
class LabeledInputs:
    inputs: pd.DataFrame
    table: pd.DataFrame
    """All of the file's columns, named as in the training file."""
    targets: list[str]
    value_format: ValueFormat


def extract_inputs(
    raw: RawDataset, schema: Schema, value_format: ValueFormat, find_resolver: ResolverFinder
) -> pd.DataFrame:
    """Return the model inputs in `raw`. `find_resolver` is called only if a `photo` column of `schema` holds paths."""

    def read_photos(paths: pd.DataFrame) -> dict[str, pd.Series]:
        resolver = find_resolver(paths)
        return {name: resolver.read(paths[name], value_format.missing) for name in paths.columns}

    return get_modality(schema).extract_inputs(raw, schema, value_format, read_photos)


class NewFileExtractor:
    """Extracts the inputs of a trained model, whose schema is `schema`, from the blocks of the file at `path`.

    Image paths are resolved in `image_directory`, or else in a directory beside `path`.
    """

    def __init__(self, path: Path, schema: Schema, image_directory: Path | None = None) -> None:
        self._path = path
        self._schema = schema
        self._image_directory = image_directory
        self._resolver: ImagePathResolver | None = None

    def _find_resolver(self, paths: pd.DataFrame) -> ImagePathResolver:
        if self._image_directory is not None:
            if self._resolver is None:
                self._resolver = ImagePathResolver(self._image_directory)
            return self._resolver
        candidate = find_image_files(self._path, paths)
        if candidate is None:
            raise StopwellError(
                f"the files that {paths.columns[0]} names are not beside it. Give their directory with --images."
            )
        return candidate.value

    def extract_inputs(self, raw: RawDataset) -> pd.DataFrame:
        with rewrite_setting_names({"images": "--images"}):
            return extract_inputs(raw, self._schema, ValueFormat(**self._schema.notation), self._find_resolver)


def _read_ids(table: pd.DataFrame, schema: Schema) -> list[str] | None:
    """Return the id of each row: from its column, or else composed, if `table` has the columns for that."""
    if not has_header(table):
        return None
    if matches := match_names([schema.id_column], table.columns):
        return to_stripped_strings(table[matches[schema.id_column]]).fillna("").tolist()
    if not schema.id_format or len(match_names(names := set(list_id_columns(schema.id_format)), table)) < len(names):
        return None
    return compose_ids(table, schema.id_format, ValueFormat(**schema.notation).infer_from(table)).tolist()


def _iter_file_blocks(
    files: FileCollection, modality: FileModality, schema: Schema, options: ReadOptions
) -> Iterator[InputBlock]:
    ids = files.ids
    for block in batched(files.iter_contents(), FILES_PER_BLOCK, strict=False):
        inputs = modality.decode_files(files, block, schema, options.encoding)
        yield InputBlock([ids[index] for index, _ in block], inputs)


def _is_one_row_file(path: Path, modality: FileModality) -> bool:
    """Return whether `path` is a single image or text of `modality`, and not a table or an array of them."""
    if not path.is_file() or not path.suffix:
        return False
    return get_file_modality(PurePosixPath(path.name)) == modality.name and detect_source_format(path) != "array"


def iter_input_blocks(
    source: str | Path, schema: Schema, options: ReadOptions, image_directory: Path | None = None
) -> Iterator[InputBlock]:
    """Yield the model inputs in `source` a block at a time, so that a large table or directory fits in memory.

    `source` is the path of a file, directory or archive, or as a string one row as typed on the command line.
    `image_directory` holds the files that the table's `photo` columns name.
    """
    path = Path(source)
    modality = get_modality(schema)
    if isinstance(source, str) and not (source and path.exists()) and not PATH_PATTERN.fullmatch(source):
        raw = RawDataset(modality.parse_argument(source))
        yield InputBlock(None, NewFileExtractor(Path(), schema, image_directory).extract_inputs(raw))
        return
    if isinstance(modality, FileModality) and _is_one_row_file(path, modality):
        one_file = FileCollection(path, modality.name, [PurePosixPath(path.name)], 0, [])
        yield from _iter_file_blocks(one_file, modality, schema, options)
        return

    extractor = NewFileExtractor(path, schema, image_directory)
    file_format = detect_source_format(path)
    if file_format == "table":
        for table in read_blocks(path, options, schema.file_columns or list(schema.columns)):
            if len(table):
                yield InputBlock(_read_ids(table, schema), extractor.extract_inputs(RawDataset(table)))
    elif file_format == "array":
        raw = read_raw_dataset(path, None, options, (), None, schema.pixel_span)
        if raw.images is None:  # an array has no column names, so its columns are matched by position
            yield InputBlock(None, raw.table.drop(columns=raw.target or []).to_numpy())
        else:
            yield InputBlock(None, extractor.extract_inputs(raw))
    elif isinstance(modality, FileModality):
        yield from _iter_file_blocks(list_collection(path, modality.name), modality, schema, options)
    else:
        raise StopwellError("this model reads a table, not a directory.")


def read_labeled_inputs(
    path: Path, labels_path: Path | None, schema: Schema, options: ReadOptions, image_directory: Path | None = None
) -> LabeledInputs:
    """Read all rows at `path` for a trained model. `labels_path` labels an array or a flat directory."""
    raw = read_raw_dataset(
        path, labels_path, options, schema.file_columns, schema.image_shape or None, schema.pixel_span
    )
    with prefix_errors(path):
        names = schema.file_columns or [*schema.columns, schema.target]
        table = align_column_names(raw.table, names, [names])
        targets = [raw.target] if raw.target else schema.target_columns
        missing_targets = [name for name in targets if name not in table]
        if missing_targets:
            raise StopwellError(
                f"it has no column {missing_targets[0]} of labels. Its columns are: {format_list(table.columns)}."
            )
        named_raw = raw if raw.text_column else replace(raw, table=table)
        inputs = NewFileExtractor(path, schema, image_directory).extract_inputs(named_raw)
        return LabeledInputs(inputs, table, targets, ValueFormat(**schema.notation).infer_from(table))
