"""The features of a fine-tuned encoder, which takes the raw texts or images."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from stopwell.features.base import Features, RawInputs
from stopwell.features.embedding_projection import EmbeddingProjection
from stopwell.features.tables.features import TableFeatures


@dataclass
class RawInputFeatures(Features):
    frozen: TableFeatures
    """The features under the frozen encoder, on which the head is trained before fine-tuning starts."""

    @classmethod
    def from_frozen(cls, frozen: Features) -> Self:
        assert isinstance(frozen, TableFeatures)  # as are all features that have an encoder
        return cls(frozen.task, frozen.shape, frozen)

    @property
    def projection(self) -> EmbeddingProjection:
        _, projection = self.frozen.preprocessor.projections[0]
        return projection

    def serialize(self) -> dict[str, bytes]:
        return self.frozen.serialize()

    def parse_inputs(self, raw: RawInputs) -> pd.DataFrame:
        return self.frozen.parse_inputs(raw)

    def transform(self, raw: RawInputs) -> np.ndarray:
        cells = self.parse_inputs(raw)[self.projection.column]
        if self.projection.embeddings.is_text_encoder:
            cells = cells.fillna("")
        return cells.to_numpy(object)

    def make_blank_batch(self) -> np.ndarray:
        return np.array([None])
