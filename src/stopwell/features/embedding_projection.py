"""A column's embeddings as features: centred, optionally reduced by PCA, and scaled to a total variance of 1.

That scale gives them about the weight of one text's TF-IDF vector.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from stopwell.core.errors import SettingError
from stopwell.data.columns import COLUMN_TYPES
from stopwell.features.encoders.embeddings import Embeddings
from stopwell.features.encoders.hub import fetch_encoder
from stopwell.features.encoders.settings import Encoder

MIN_VARIANCE = 1e-12


def iterate_embedded_columns(encoder: Encoder, column_types: dict[str, str]) -> Iterator[tuple[str, Embeddings]]:
    """Yield the name of each column that `encoder` reads, with its embedding function. Raise if there is none."""
    embeddings = Embeddings.get_shared(encoder, fetch_encoder(encoder))
    names = [
        name
        for name, type_name in column_types.items()
        if COLUMN_TYPES[type_name].encoding in embeddings.column_encodings
    ]
    if not names:
        raise SettingError(f"{encoder.name} reads {embeddings.input_noun}, and the dataset has none.", "encoder")
    for name in names:
        yield name, embeddings


@dataclass(frozen=True)
class EmbeddingProjection:
    column: str
    embeddings: Embeddings
    centre: np.ndarray
    axes: np.ndarray
    """A matrix that projects onto the principal components or, without PCA, a factor for each dimension."""

    @classmethod
    def fit(cls, column: pd.Series, embeddings: Embeddings, component_count: int | None) -> Self:
        """Fit to the training values in `column`. With `component_count` None, keep every dimension."""
        vectors = embeddings(column.dropna().tolist())
        if not len(vectors):
            raise SettingError(f"{column.name} is empty in all training rows.", "encoder")
        centre = vectors.mean(axis=0)
        vectors -= centre
        if component_count:
            eigenvalues, eigenvectors = np.linalg.eigh(vectors.T @ vectors / len(vectors))  # in ascending order
            variance = eigenvalues[::-1][:component_count].sum().clip(MIN_VARIANCE)
            axes = eigenvectors[:, ::-1][:, :component_count] / variance**0.5
        else:
            variance = vectors.var(axis=0).sum().clip(MIN_VARIANCE)
            axes = np.full_like(centre, variance**-0.5)
        return cls(str(column.name), embeddings, centre, axes)

    @property
    def width(self) -> int:
        return self.axes.shape[-1]

    def transform(self, table: pd.DataFrame) -> np.ndarray:
        """Return a row of `width` values for each row of `table`. A missing cell gets the mean, which is 0."""
        projected = np.zeros((len(table), self.width), np.float32)
        is_present = table[self.column].notna().to_numpy()
        if is_present.any():
            centred = self.embeddings(table[self.column][is_present].tolist()) - self.centre
            projected[is_present] = centred @ self.axes if self.axes.ndim > 1 else centred * self.axes
        return projected
