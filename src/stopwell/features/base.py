"""The interface between fitted features and a backend, and the layout of the file that stores them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from stopwell.core.files import Arrays, serialize_arrays
from stopwell.data.rows import Rows
from stopwell.features.settings import FeatureConfig
from stopwell.metrics.weights import RowWeights
from stopwell.records.formats import add_format_version
from stopwell.records.schema import Schema
from stopwell.tasks import Task

FEATURES_FILE = "features.safetensors"

type RawInputs = pd.DataFrame | pd.Series | np.ndarray | Sequence[object] | Mapping[str, object]
"""Rows as a dataset holds them, or as a caller of `Model.predict` passes them."""
type Inputs = Any
"""Encoded rows, in a form that only the `Features` subclass that made them knows, or a batch of those.

A batch is a NumPy array, or a SciPy CSR matrix.
"""
type Metadata = Mapping[str, Any]
"""The JSON part of `FEATURES_FILE`."""


@dataclass
class Features(ABC):
    """A fitted mapping from raw rows to model inputs, together with the fitted task."""

    task: Task
    shape: tuple[int, ...]
    """The shape of one row of a batch."""

    @classmethod
    def fit(cls, train: Rows, config: FeatureConfig) -> tuple[Self, Inputs]:
        """Return the features fitted to `train`, and the encoded rows of `train`."""
        features = cls(train.task.fit(train.labels), tuple(train.schema.image_shape))
        return features, features.transform(train.inputs)

    @classmethod
    def load(cls, directory: Path, task: Task, arrays: Arrays, metadata: Metadata) -> Self:
        """Restore the features from the `arrays` and `metadata` of the `FEATURES_FILE` in `directory`."""
        return cls(task, tuple(metadata["shape"]))

    def serialize(self) -> dict[str, bytes]:
        """Return the content of each file that `load` needs, by file name."""
        return {FEATURES_FILE: self._serialize_state({}, {})}

    def _serialize_state(self, arrays: Arrays, metadata: Metadata) -> bytes:
        """Return the content of `FEATURES_FILE`, with a subclass's `arrays` and `metadata`."""
        common = {"schema": asdict(self.schema), "task": self.task.fitted_state, "shape": self.shape}
        return serialize_arrays(arrays, **add_format_version("features", {**common, **metadata}))

    @property
    def schema(self) -> Schema:
        return self.task.schema

    @property
    def is_sparse(self) -> bool:
        """Whether a network receives its batches as CSR matrices."""
        return False

    @property
    def numeric_count(self) -> int:
        """The number of leading values in a row that are a table's scaled numbers."""
        return 0

    @property
    def pixel_scale(self) -> float:
        """The factor by which a backend multiplies each batch of images, which stay bytes in memory."""
        return 1 / (self.schema.pixel_max or 1)

    @property
    def categorical_indices(self) -> list[int]:
        """The indices in a row that hold category codes. Only trees receive those."""
        return []

    @property
    def source_columns(self) -> list[tuple[str, ...]]:
        """For trees, the input columns from which each dense value of a row is computed."""
        return []

    def parse_inputs(self, raw: RawInputs) -> Inputs:
        """Return `raw` as a table of typed columns, if the features have columns. `transform` accepts that too."""
        return raw

    def cache_embeddings(self, raw: RawInputs) -> None:  # noqa: B027
        """Store the frozen encoders' embeddings of `raw` in the study's cache."""

    @abstractmethod
    def transform(self, raw: RawInputs) -> Inputs:
        """Return the encoded rows of `raw`."""

    def check_rows(self, table: pd.DataFrame) -> None:  # noqa: B027
        """Raise if the parsed `table` has rows that a model on these features cannot predict."""

    def extend_history(self, table: pd.DataFrame, labels: np.ndarray) -> None:  # noqa: B027
        """Add the `labels` of the parsed `table` to the past of their series, if these features read that."""

    def encode_targets(self, inputs: Inputs, labels: np.ndarray, weights: RowWeights) -> tuple[np.ndarray, RowWeights]:
        """Return the targets that a backend trains on for `inputs`, and their weights in its loss."""
        return self.task.encode_labels(labels), weights

    def decode_outputs(self, inputs: Inputs, outputs: np.ndarray) -> np.ndarray:
        """Return a backend's `outputs` for `inputs` on the scale of `task.encode_labels`."""
        return outputs

    def get_batch(self, inputs: Inputs, indices: np.ndarray | slice) -> Inputs:
        """Return the rows of `inputs` at `indices`, in the form that a backend takes."""
        return inputs[indices]

    def concatenate_inputs(self, parts: list[Inputs]) -> Inputs:
        return np.concatenate(parts)

    def make_blank_batch(self) -> Inputs:
        """Return a batch of one empty row, for tracing a network's shapes."""
        return np.zeros((1, *self.shape), np.uint8)
