"""Fit a `TablePreprocessor` to training rows, one kind of encoding at a time."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from stopwell.data.columns import infer_column_type, parse_table
from stopwell.data.parsing import ValueFormat
from stopwell.data.rows import Rows
from stopwell.features.derived.features import DerivedFeatures
from stopwell.features.embedding_projection import EmbeddingProjection, iterate_embedded_columns
from stopwell.features.encodings import (
    NumericScaler,
    fit_categories,
    fit_tree_shift,
)
from stopwell.features.integer_categories import find_integer_categories
from stopwell.features.settings import FeatureConfig
from stopwell.features.supervision import Supervision
from stopwell.features.tables.preprocessor import FeatureMatrix, TablePreprocessor
from stopwell.features.target_encoding import TargetEncoder
from stopwell.features.texts import UNICODE_FORM, Vocabulary, normalize_texts
from stopwell.features.transformer import (
    fit_transformer,
    split_output,
)
from stopwell.tasks import Task


def fit_preprocessor(train: Rows, task: Task, config: FeatureConfig) -> tuple[TablePreprocessor, FeatureMatrix]:
    """Return the preprocessor for `train` and its fitted `task`, and the encoded rows.

    Encodings that read the labels are out of fold in those rows, so they differ from the output of `transform`.
    """
    preprocessor = TablePreprocessor(config, train.schema.columns)
    table = train.inputs
    transformer_matrices: list[csr_matrix] = []
    if config.transformer:
        preprocessor.transformer, output = fit_transformer(config.transformer, table, train.labels)
        table, transformer_matrices = split_output(output)
        preprocessor.columns = {name: _infer_output_type(column, train) for name, column in table.items()}
        table = parse_table(table, preprocessor.columns, ValueFormat())

    category_names = preprocessor.list_columns("categories")
    number_names = [name for name, type_name in preprocessor.columns.items() if type_name == "number"]
    if config.table.integer_categories and number_names:
        category_names += find_integer_categories(table[number_names], Supervision.from_rows(train, task))

    column_numbers = preprocessor.extract_numbers(table)
    numbers = column_numbers + _fit_target_encoders(preprocessor, table[category_names], train, task)
    if config.table.derived:
        preprocessor.derived, derived_numbers = DerivedFeatures.fit(
            table[preprocessor.list_columns("categories")],
            column_numbers,
            Supervision.from_rows(train, task),
            config.table.derived,
        )
        numbers += derived_numbers
    _fit_scaling(preprocessor, numbers)

    for name in _list_coded_columns(preprocessor, category_names):
        preprocessor.categories[name] = fit_categories(table[name], config.table.max_categories)
    for encoder in config.encoders:
        for name, embeddings in iterate_embedded_columns(encoder, preprocessor.columns):
            projection = EmbeddingProjection.fit(table[name], embeddings, encoder.components)
            preprocessor.projections.append((encoder, projection))
    term_matrices = _fit_vocabularies(preprocessor, table)
    return preprocessor, preprocessor.build_matrix(table, numbers, term_matrices + transformer_matrices)


def _infer_output_type(column: pd.Series, train: Rows) -> str:
    """Return the type name of a column of the transformer's output. An input column of strings keeps its type."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    input_type = train.schema.columns.get(str(column.name))
    if input_type and column.dtype == "str":
        return input_type
    return infer_column_type(column.rename(None), ValueFormat()).value


def _fit_scaling(preprocessor: TablePreprocessor, numbers: list[np.ndarray]) -> None:
    if preprocessor.config.for_trees:
        shifts = map(fit_tree_shift, numbers)
        preprocessor.tree_shifts = {str(index): shift for index, shift in enumerate(shifts) if shift}
    else:
        settings = preprocessor.config.table
        is_robust = settings.scaling == "robust"
        preprocessor.scalers = [NumericScaler.fit(values, settings.bins, is_robust) for values in numbers]


def _list_coded_columns(preprocessor: TablePreprocessor, category_names: list[str]) -> list[str]:
    """Return those of `category_names` that the model reads as codes or one-hot columns.

    Trees overfit on the codes of many values. So a column of integers, or any column beside derived features, is
    read through its target encoding alone if it has one.
    """
    encoded_names = {encoder.column for encoder in preprocessor.target_encoders}
    if not preprocessor.config.table.derived:
        encoded_names -= set(preprocessor.list_columns("categories"))
    return [name for name in category_names if name not in encoded_names]


def _fit_target_encoders(
    preprocessor: TablePreprocessor, table: pd.DataFrame, train: Rows, task: Task
) -> list[np.ndarray]:
    """Return the out-of-fold encodings of `table`, whose columns are all read as categories."""
    cardinality_threshold = preprocessor.config.table.statistics
    numbers: list[np.ndarray] = []
    for name in table.columns:
        if cardinality_threshold and table[name].nunique() > cardinality_threshold:
            targets = task.compute_encoding_targets(train.labels)
            encoder, encoded_columns = TargetEncoder.fit(table[name], train, targets)
            preprocessor.target_encoders.append(encoder)
            numbers += encoded_columns
    return numbers


def _fit_vocabularies(preprocessor: TablePreprocessor, table: pd.DataFrame) -> list[csr_matrix]:
    """Return the term matrix of `table` under each vocabulary."""
    settings = preprocessor.config.text
    if settings.weighting == "none":
        return []
    units = ("words", "characters") if settings.characters else ("words",)
    matrices = []
    for name in preprocessor.list_columns("words"):
        texts = normalize_texts(table[name], settings, UNICODE_FORM)
        for unit in units:
            vocabulary, matrix = Vocabulary.fit(name, unit, texts, settings)
            if vocabulary.terms:
                preprocessor.vocabularies.append(vocabulary)
                matrices.append(matrix)
    return matrices
