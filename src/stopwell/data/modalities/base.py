"""The interface of a modality.

The readers' classes appear here as protocols. A stage depends on every module that it imports, and training uses
modalities, so an import of a reader would make each edit of that reader retrain every model.
"""

import csv
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

import numpy as np
import pandas as pd

from stopwell.core.text import format_list
from stopwell.data.columns import COLUMN_TYPES
from stopwell.data.parsing import ValueFormat
from stopwell.records.schema import Schema

type PhotoReader = Callable[[pd.DataFrame], dict[str, pd.Series]]
"""Maps columns of image paths to columns of those files' contents."""


class RawRows(Protocol):
    """The rows of a file as a reader returns them."""

    @property
    def table(self) -> pd.DataFrame: ...

    @property
    def images(self) -> np.ndarray | None: ...

    @property
    def text_column(self) -> str | None: ...

    def to_image_table(self, has_originals: bool) -> pd.DataFrame: ...


class FileDecoder(Protocol):
    """A directory or archive that decodes the `content` of its file at `index`, and names that file in errors."""

    def decode_text(self, index: int, content: bytes, encoding: str | None) -> str: ...

    def decode_image(
        self, index: int, content: bytes, shape: tuple[int, ...], pixel_range: Sequence[float], /
    ) -> np.ndarray: ...


class Modality(ABC):
    name: ClassVar[str]
    """The value of `Schema.modality_name`."""
    is_tabular: ClassVar[bool] = False
    """Whether a row consists of features that can be examined separately, as for drift, leakage or importance."""
    is_visual: ClassVar[bool] = False
    """Whether a row is one image, which has neither cells nor words."""

    @abstractmethod
    def extract_inputs(
        self, raw: RawRows, schema: Schema, value_format: ValueFormat, read_photos: PhotoReader
    ) -> pd.DataFrame:
        """Return the model inputs in `raw`. Cells stay unparsed, and columns that are not features may remain."""

    def parse_argument(self, argument: str) -> pd.DataFrame:
        """Return the row that a command-line `argument` spells out, as a table without a header."""
        separator = next((character for character in ";," if character in argument), " ")
        cells = next(csv.reader([argument.strip()], delimiter=separator, skipinitialspace=True), [])
        return pd.DataFrame([cells], index=[1])

    def get_feature_types(self, schema: Schema) -> dict[str, str]:
        """Return the column type of each feature that is a column of cells."""
        return schema.columns

    def describe_inputs(self, schema: Schema) -> list[str]:
        """Return sentences that list the features of `schema` by column type."""
        sentences = []
        for type_name, column_type in COLUMN_TYPES.items():
            names = [name for name in schema.columns if schema.columns[name] == type_name]
            if names:
                sentences.append(f"{column_type.title}: {format_list(names)}.")
        return sentences


class FileModality(Modality):
    """A modality whose rows can each be a file in a directory or archive."""

    @abstractmethod
    def decode_files(
        self, decoder: FileDecoder, files: Sequence[tuple[int, bytes]], schema: Schema, encoding: str | None
    ) -> pd.DataFrame:
        """Return the model inputs for `files`, each of which is an index in `decoder` and that file's content."""
