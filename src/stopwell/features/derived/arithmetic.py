"""Differences, sums, ratios and products, which a tree can only approximate with many splits."""

from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Self

import numpy as np

from stopwell.features.derived.base import Candidate, ColumnRanking, Derivation, PointSpace, Sources
from stopwell.features.supervision import Supervision

MAX_OPERAND_COLUMNS = 8
OPERATIONS = (np.subtract, np.add, np.divide, np.multiply)
"""Stored models refer to these by index."""


@dataclass(frozen=True)
class Arithmetic(Derivation):
    """Each of `OPERATIONS` on two numbers. A result that is not finite is a missing value."""

    column_indices: np.ndarray

    @classmethod
    def list_candidates(cls, sources: Sources, ranking: ColumnRanking, space: PointSpace) -> list[Candidate]:
        return [partial(cls.fit, np.array(pair)) for pair in combinations(ranking.numeric[:MAX_OPERAND_COLUMNS], 2)]

    @classmethod
    def fit(cls, column_indices: np.ndarray, sources: Sources, supervision: Supervision) -> tuple[Self, np.ndarray]:
        derivation = cls(column_indices)
        return derivation, derivation.transform(sources)

    def transform(self, sources: Sources) -> np.ndarray:
        left, right = (sources.columns[index] for index in self.column_indices)
        with np.errstate(all="ignore"):
            results = np.column_stack([operation(left, right) for operation in OPERATIONS])
        return np.where(np.isfinite(results), results, np.nan)
