"""The interface of a column type: inference, parsing, encoding and display."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute

from stopwell.core.text import truncate_text
from stopwell.data.parsing import (
    ColumnOptions,
    ValueFormat,
    get_distinct_values,
    is_file_column,
    is_image_column,
    is_untyped,
    parse_plain_numbers,
    to_arrow_strings,
    to_stripped_strings,
)
from stopwell.records.schema import Schema

SAMPLE_ROWS = 5000
SLICE_ROWS = 250

type Encoding = Literal["numbers", "categories", "words", "pixels", "photos"]


class Strength(IntEnum):
    """What the evidence for a column type rests on, from the weakest to the strongest."""

    FALLBACK = auto()
    """Any cells fit the type."""
    WORD_COUNT = auto()
    """The cells have several words, as a written date has too."""
    FORM = auto()
    """Each cell has the form of the type."""
    PATTERN = auto()
    """The cells together have a regularity that their form alone does not explain."""
    NAME = auto()
    """The cells fit the type, and the column is named like it."""
    DECISIVE = auto()
    """The dtype declares the type, or the cells rule out the others."""


class Evidence(NamedTuple):
    description: str
    """A clause about the column, which params.yaml and error messages show."""
    strength: Strength = Strength.FORM


DTYPE_EVIDENCE = Evidence("its dtype declares it", Strength.DECISIVE)


@dataclass
class ColumnSample:
    """About `SAMPLE_ROWS` cells from all over `column`, from which its type is inferred."""

    column: pd.Series
    value_format: ValueFormat

    @cached_property
    def is_untyped(self) -> bool:
        return is_untyped(self.column)

    @cached_property
    def plain_numbers(self) -> np.ndarray | None:
        """The sample as floats, if the fast path parses it. This alone decides the type of most columns."""
        return parse_plain_numbers(self._rows, self.value_format)

    @cached_property
    def cells(self) -> pd.Series:
        """The sample as stripped strings, without missing-value markers."""
        return self._strings[self._strings.isin(self.values)]

    @cached_property
    def values(self) -> pd.Series:
        """The distinct strings of `cells`."""
        return get_distinct_values(self._strings, self.value_format)

    def contains_pattern(self, pattern: str) -> bool:
        """Return whether the regular expression `pattern` occurs in any sampled cell."""
        return bool(pa.compute.any(pa.compute.match_substring_regex(to_arrow_strings(self._rows), pattern)).as_py())

    @cached_property
    def _rows(self) -> pd.Series:
        """Evenly spaced slices of `column`. Arrow does not have to copy contiguous rows."""
        if is_file_column(self.column) or is_image_column(self.column):  # These have no spelling.
            return pd.Series([], dtype="str")
        if len(self.column) <= SAMPLE_ROWS:
            return self.column
        present = self.column.dropna() if self.column.hasnans else self.column
        stride = max(SLICE_ROWS, len(present) * SLICE_ROWS // SAMPLE_ROWS)
        starts = range(0, len(present) + 1, stride)
        if not isinstance(present.dtype, pd.StringDtype):
            return pd.concat([present.iloc[start : start + SLICE_ROWS] for start in starts])
        strings = to_arrow_strings(present)
        chunks = [chunk for start in starts for chunk in strings.slice(start, SLICE_ROWS).chunks]
        return pd.Series(pa.chunked_array(chunks, strings.type).combine_chunks(), dtype="str", name=present.name)

    @cached_property
    def _strings(self) -> pd.Series:
        return to_stripped_strings(self._rows).dropna()


class ColumnType(ABC):
    title: ClassVar[str]
    """The heading of a list of such columns."""
    encoding: ClassVar[Encoding]
    """The fitted encoding in `stopwell.features` through which a model reads such a column."""
    is_temporal: ClassVar[bool] = False
    """Whether the values are times. Such a column can order a split, and stays a feature even if it is the key."""
    has_epoch_days: ClassVar[bool] = False
    """Whether the first array of `to_numbers` is the days since 1970."""

    @abstractmethod
    def find_evidence(self, sample: ColumnSample) -> Evidence | None:
        """Return why the sampled column has this type, or None if its cells do not fit. The strongest evidence wins."""

    def infer_format(self, sample: ColumnSample) -> ColumnOptions:
        """Return the options that the training rows imply. `parse` later finds them in its `value_format`."""
        return {}

    @abstractmethod
    def parse(self, column: pd.Series, value_format: ValueFormat) -> pd.Series:
        """Return the values of `column`, which is indexed by line and holds raw cells or an earlier result of `parse`.

        An error names the line of the invalid cell.
        """

    def to_numbers(self, values: pd.Series) -> list[np.ndarray]:
        """Return one or more float arrays for the encoding `numbers`, with NaN where a value is missing."""
        return [values.to_numpy(float)]

    def compute_hashes(self, values: pd.Series) -> np.ndarray:
        """Return a `uint64` for each of `values`, equal for equal values."""
        return pd.util.hash_array(values.to_numpy())

    def is_constant(self, values: pd.Series) -> bool:
        """Return whether all `values` are equal or all are missing. One value with gaps is still informative."""
        array = np.asarray(values.values)
        return bool((array == array[0]).all() or (pd.isna(array[0]) and pd.isna(array).all()))

    def format_value(self, cell: pd.Series, schema: Schema) -> str:
        """Return the one value of `cell` for display. An image gives a `data:` URI."""
        value = cell.iloc[0]
        return truncate_text(f"{value:.10g}" if isinstance(value, float) else str(value), 40)
