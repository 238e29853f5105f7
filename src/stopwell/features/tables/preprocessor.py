"""The fitted state that maps a table of typed columns to a matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, combinations

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, hstack

from stopwell.core.errors import StopwellError
from stopwell.data.columns import COLUMN_TYPES, parse_table
from stopwell.data.parsing import ValueFormat
from stopwell.features.derived.features import DerivedFeatures
from stopwell.features.embedding_projection import EmbeddingProjection
from stopwell.features.encoders.settings import Encoder
from stopwell.features.encodings import (
    MAX_DIFFERENCED_DATES,
    NumericScaler,
    apply_tree_shift,
    derive_date_features,
    encode_categories,
)
from stopwell.features.settings import FeatureConfig
from stopwell.features.target_encoding import TargetEncoder
from stopwell.features.texts import Vocabulary, normalize_texts
from stopwell.features.transformer import (
    Transformer,
    apply_transformer,
    split_output,
)


@dataclass(frozen=True)
class FeatureMatrix:
    """The encoded rows of a table."""

    dense: np.ndarray
    """Numbers and embeddings, before `expand_bins`. For trees, the category codes come first."""
    sparse: csr_matrix
    """One-hot categories, terms, and a transformer's sparse output."""

    def __len__(self) -> int:
        return len(self.dense)


@dataclass
class TablePreprocessor:
    config: FeatureConfig
    columns: dict[str, str] = field(default_factory=dict)
    """The name of each column's type, after the transformer."""
    transformer: Transformer | None = None
    scalers: list[NumericScaler] = field(default_factory=list)
    """One for each numeric feature, unless the model is made of trees."""
    tree_shifts: dict[str, list[float]] = field(default_factory=dict)
    """For trees, the results of `fit_tree_shift` by the index of the numeric feature."""
    categories: dict[str, list[str]] = field(default_factory=dict)
    """The values of each column that is read as codes or one-hot columns. It may be a column of integers."""
    target_encoders: list[TargetEncoder] = field(default_factory=list)
    derived: DerivedFeatures | None = None
    vocabularies: list[Vocabulary] = field(default_factory=list)
    projections: list[tuple[Encoder, EmbeddingProjection]] = field(default_factory=list)

    def transform(self, table: pd.DataFrame) -> FeatureMatrix:
        transformer_matrices: list[csr_matrix] = []
        if self.transformer is not None:
            table, transformer_matrices = split_output(apply_transformer(self.transformer, table))
            missing_names = [name for name in self.columns if name not in table.columns]
            if missing_names:
                raise StopwellError(
                    f"the transformer's output for these rows lacks the column {missing_names[0]}, "
                    "which it had in training."
                )
            table = parse_table(table, self.columns, ValueFormat())

        term_matrices = []
        for vocabulary in self.vocabularies:
            texts = normalize_texts(table[vocabulary.column], self.config.text, vocabulary.unicode_form)
            term_matrices.append(vocabulary.transform(texts, self.config.text))
        column_numbers = self.extract_numbers(table)
        numbers = list(column_numbers)
        for encoder in self.target_encoders:
            numbers += encoder.transform(table)
        if self.derived:
            numbers += self.derived.transform(table, column_numbers)
        return self.build_matrix(table, numbers, term_matrices + transformer_matrices)

    def list_columns(self, encoding: str) -> list[str]:
        return [name for name, type_name in self.columns.items() if COLUMN_TYPES[type_name].encoding == encoding]

    def extract_numbers(self, table: pd.DataFrame) -> list[np.ndarray]:
        """Return the numeric features of each numeric column, followed by those that are derived from dates."""
        numbers: list[np.ndarray] = []
        day_columns = []
        for name in self.list_columns("numbers"):
            column_type = COLUMN_TYPES[self.columns[name]]
            parts = column_type.to_numbers(table[name])
            numbers += parts
            if column_type.has_epoch_days:
                day_columns.append(parts[0])
        if self.config.table.dates:
            numbers += derive_date_features(day_columns, is_cyclical=not self.config.for_trees)
        return numbers

    def build_matrix(
        self, table: pd.DataFrame, numbers: list[np.ndarray], sparse_matrices: list[csr_matrix]
    ) -> FeatureMatrix:
        """Combine the unscaled `numbers` and the `sparse_matrices` with the categories and embeddings of `table`."""
        code_columns = [encode_categories(table[name], categories) for name, categories in self.categories.items()]
        # An iterator, so that only one scaled column exists in double precision at a time.
        dense_columns: Iterator[np.ndarray]
        if self.config.for_trees:
            width = len(code_columns) + len(numbers)
            dense_columns = chain(
                (codes + 1 for codes in code_columns),
                (apply_tree_shift(values, self.tree_shifts.get(str(index))) for index, values in enumerate(numbers)),
            )
        else:
            width = sum(len(scaler.bin_counts) for scaler in self.scalers)
            dense_columns = chain.from_iterable(map(NumericScaler.transform, self.scalers, numbers, strict=True))
            category_counts = map(len, self.categories.values())
            sparse_matrices = [*map(_encode_one_hot, code_columns, category_counts, strict=True), *sparse_matrices]

        dense = np.empty((len(table), width + self._embedding_width), np.float32)
        if self.projections:
            dense[:, width:] = np.hstack([projection.transform(table) for _, projection in self.projections])
        for index, values in enumerate(dense_columns):
            dense[:, index] = values
        empty_matrix = csr_matrix((len(table), 0), dtype=np.float32)
        return FeatureMatrix(dense, hstack([empty_matrix, *sparse_matrices], "csr"))

    @property
    def _embedding_width(self) -> int:
        return sum(projection.width for _, projection in self.projections)

    @property
    def bin_counts(self) -> np.ndarray:
        """The argument of `expand_bins` for `FeatureMatrix.dense`."""
        counts = [count for scaler in self.scalers for count in scaler.bin_counts]
        return np.array(counts + [0] * self._embedding_width, int)

    @property
    def source_columns(self) -> list[tuple[str, ...]]:
        """The input columns from which each dense value of a row is computed, if `config.for_trees`."""
        sources: list[tuple[str, ...]] = [(name,) for name in self.categories]
        date_names = []
        for name in self.list_columns("numbers"):
            column_type = COLUMN_TYPES[self.columns[name]]
            no_values = column_type.parse(pd.Series([], dtype="str", name=name), ValueFormat())
            sources += [(name,)] * len(column_type.to_numbers(no_values))
            if column_type.has_epoch_days:
                date_names.append(name)
        if self.config.table.dates:
            sources += combinations(date_names[:MAX_DIFFERENCED_DATES], 2)
        for encoder in self.target_encoders:
            sources += [(encoder.column,)] * encoder.means.shape[1]
        if self.derived:  # a derived feature may read any column
            sources += [tuple(self.columns)] * self.derived.width
        for _, projection in self.projections:
            sources += [(projection.column,)] * projection.width
        return sources


def _encode_one_hot(codes: np.ndarray, category_count: int) -> csr_matrix:
    """Return a row for each of `codes`, which is all zeros for -1."""
    is_known = codes >= 0
    row_offsets = np.concatenate([[0], np.cumsum(is_known)])
    ones = np.ones(is_known.sum(), np.float32)
    return csr_matrix((ones, codes[is_known], row_offsets), (len(codes), category_count))
