"""A table's `Features`, which deliver the output of a `TablePreprocessor` in batches."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, hstack, vstack

from stopwell.core.errors import StopwellError
from stopwell.core.files import Arrays
from stopwell.data.rows import Rows
from stopwell.features.base import FEATURES_FILE, Features, Inputs, Metadata, RawInputs
from stopwell.features.encodings import (
    expand_bins,
)
from stopwell.features.settings import FeatureConfig
from stopwell.features.tables.fitting import fit_preprocessor
from stopwell.features.tables.parsing import parse_table_inputs
from stopwell.features.tables.preprocessor import FeatureMatrix, TablePreprocessor
from stopwell.features.tables.storage import load_preprocessor, serialize_preprocessor
from stopwell.tasks import Task

MAX_DENSE_WIDTH = 2048
"""Up to this many categories and terms, a dense matrix product is faster than a sparse one."""


@dataclass
class TableFeatures(Features):
    preprocessor: TablePreprocessor

    @classmethod
    def fit(cls, train: Rows, config: FeatureConfig) -> tuple[Self, FeatureMatrix]:
        task = train.task.fit(train.labels)
        preprocessor, inputs = fit_preprocessor(train, task, config)
        width = expand_bins(inputs.dense[:1], preprocessor.bin_counts).shape[1] + inputs.sparse.shape[1]
        if not width:
            raise StopwellError("the training rows hold no words or values that occur often enough to learn from.")
        return cls(task, (width,), preprocessor), inputs

    @classmethod
    def load(cls, directory: Path, task: Task, arrays: Arrays, metadata: Metadata) -> Self:
        return cls(task, tuple(metadata["shape"]), load_preprocessor(directory, arrays, metadata))

    def serialize(self) -> dict[str, bytes]:
        arrays, metadata, files = serialize_preprocessor(self.preprocessor)
        return files | {FEATURES_FILE: self._serialize_state(arrays, metadata)}

    def parse_inputs(self, raw: RawInputs) -> pd.DataFrame:
        return parse_table_inputs(raw, self.schema)

    def transform(self, raw: RawInputs) -> FeatureMatrix:
        return self.preprocessor.transform(self.parse_inputs(raw))

    def cache_embeddings(self, raw: RawInputs) -> None:
        if self.preprocessor.transformer is not None or not self.preprocessor.projections:
            return
        table = self.parse_inputs(raw)
        for _, projection in self.preprocessor.projections:
            projection.embeddings.precompute(table[projection.column].dropna().tolist())

    @property
    def is_sparse(self) -> bool:
        return self.shape[0] - np.maximum(self.preprocessor.bin_counts, 1).sum() > MAX_DENSE_WIDTH

    @property
    def numeric_count(self) -> int:
        return sum(scaler.bin_counts.count(0) for scaler in self.preprocessor.scalers)

    @property
    def categorical_indices(self) -> list[int]:
        return list(range(len(self.preprocessor.categories))) if self.preprocessor.config.for_trees else []

    @property
    def source_columns(self) -> list[tuple[str, ...]]:
        return self.preprocessor.source_columns if self.preprocessor.config.for_trees else []

    def get_batch(self, inputs: FeatureMatrix, indices: np.ndarray | slice) -> Inputs:
        dense = expand_bins(inputs.dense[indices], self.preprocessor.bin_counts)
        if not inputs.sparse.shape[1] and not self.is_sparse:
            return dense
        sparse = inputs.sparse[indices]
        if self.is_sparse or self.preprocessor.config.for_trees:
            return hstack([csr_matrix(dense), sparse], "csr") if dense.shape[1] else sparse
        return np.concatenate([dense, sparse.toarray()], axis=1) if dense.shape[1] else sparse.toarray()

    def concatenate_inputs(self, parts: list[FeatureMatrix]) -> FeatureMatrix:
        dense = np.concatenate([part.dense for part in parts])
        return FeatureMatrix(dense, vstack([part.sparse for part in parts], "csr"))

    def make_blank_batch(self) -> Inputs:
        batch = np.zeros((1, *self.shape), np.float32)
        return csr_matrix(batch) if self.is_sparse else batch
