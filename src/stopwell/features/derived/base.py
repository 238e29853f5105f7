"""What a derived feature reads, and the interface of each kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from stopwell.features.encodings import SOFT_CLIP_LIMIT, NumericScaler
from stopwell.features.supervision import Supervision

MAX_DIMENSION_COUNT = 96
MAX_LEVELS_PER_CATEGORY = 12
MAX_STANDARD_SCORE = 1e6
"""Keeps an overflow finite. The soft clip maps all such values to its limit."""


@dataclass(frozen=True)
class Sources:
    """Rows, in the two forms that derivations read."""

    columns: list[np.ndarray]
    """The codes of each category, and then each number, with NaN where it is missing."""
    points: np.ndarray
    """The rows in a `PointSpace`."""


@dataclass(frozen=True)
class ColumnRanking:
    """Indices into `Sources.columns` of the columns that help to predict the target, the most useful first."""

    discrete: list[int]
    """Categories, and numbers whose values recur."""
    numeric: list[int]
    """Numbers with more than two values."""
    split_counts: np.ndarray
    """For every column, the number of splits on it in a small ensemble of trees."""


@dataclass(frozen=True)
class PointSpace:
    """A scaled dimension for each useful number, and an indicator for each frequent value of a useful category.

    Each field has an entry for each dimension, in order of decreasing relevance.
    """

    column_indices: np.ndarray
    levels: np.ndarray
    """The code that the dimension indicates, or -1 for a number."""
    centres: np.ndarray
    spreads: np.ndarray
    relevances: np.ndarray
    """The column's split count, as a fraction of the largest."""

    @classmethod
    def fit(cls, columns: list[np.ndarray], category_count: int, split_counts: np.ndarray) -> Self:
        """Fit to `columns`, of which the first `category_count` hold codes in order of decreasing frequency."""
        dimensions: list[tuple[int, int, float, float]] = []
        for index in np.argsort(-split_counts, kind="stable")[: np.count_nonzero(split_counts)]:
            if len(dimensions) >= MAX_DIMENSION_COUNT:
                break
            if index < category_count:
                level_count = min(MAX_LEVELS_PER_CATEGORY, int(columns[index].max()) + 1)
                dimensions += [(index, level, 0.0, 1.0) for level in range(level_count)]
            else:
                scaler = NumericScaler.fit(columns[index], bin_count=0, is_robust=True)
                dimensions.append((index, -1, scaler.mean, scaler.spread))
        indices, levels, centres, spreads = map(np.array, zip(*dimensions[:MAX_DIMENSION_COUNT], strict=True))
        return cls(indices, levels, centres, spreads, split_counts[indices] / split_counts.max())

    def transform(self, columns: list[np.ndarray]) -> np.ndarray:
        points = np.empty((len(columns[0]), len(self.levels)), np.float32)
        for dimension, (index, level) in enumerate(zip(self.column_indices, self.levels, strict=True)):
            if level >= 0:
                points[:, dimension] = columns[index] == level
                continue
            with np.errstate(over="ignore"):
                scaled = (columns[index] - self.centres[dimension]) / self.spreads[dimension]
            scaled = np.nan_to_num(scaled.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE))
            points[:, dimension] = scaled / np.hypot(1, scaled / SOFT_CLIP_LIMIT)
        return points


type Candidate = Callable[[Sources, Supervision], tuple[Derivation, np.ndarray]]
"""Fits a derivation, and returns it with its features of those training rows, none of which reads the row's label."""


@dataclass(frozen=True)
class Derivation(ABC):
    """A fitted function of a row. All fields are arrays, and their names are the stored keys."""

    @classmethod
    @abstractmethod
    def list_candidates(cls, sources: Sources, ranking: ColumnRanking, space: PointSpace) -> list[Candidate]:
        """Return the derivations of this kind to try on `sources`. Their number is bounded for any table."""

    @abstractmethod
    def transform(self, sources: Sources) -> np.ndarray:
        """Return a column for each feature."""
