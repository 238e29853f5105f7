"""The labels of the nearest training rows, such as the prices of the houses next to a latitude and a longitude."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from stopwell.features.derived.base import Candidate, ColumnRanking, Derivation, PointSpace, Sources
from stopwell.features.supervision import Supervision

if TYPE_CHECKING:
    from scipy.spatial import KDTree

NEIGHBOR_COUNTS = (3, 24)
DIMENSION_COUNTS = (2, 4, 12)
"""The sizes of the subspaces, each of the most relevant dimensions. A k-d tree is slow in more."""
MAX_ROWS_PER_POINT = 20
"""With more ties the nearest rows are arbitrary, and a cross describes the same groups."""
DISTANCE_TOLERANCE = 0.5
"""A neighbour may be this fraction further away than the true one, which makes the search several times faster."""
BATCH_ROWS = 16_384


@dataclass(frozen=True)
class Neighbors(Derivation):
    """The mean targets of each of `NEIGHBOR_COUNTS` nearest reference rows, and the mean distance to the closest."""

    scales: np.ndarray
    """A factor for each of the leading dimensions of `Sources.points`."""
    reference_points: np.ndarray
    reference_targets: np.ndarray
    reference_weights: np.ndarray

    @classmethod
    def list_candidates(cls, sources: Sources, ranking: ColumnRanking, space: PointSpace) -> list[Candidate]:
        candidates: list[Candidate] = []
        for dimension_count in sorted({min(count, len(space.levels)) for count in DIMENSION_COUNTS}):
            distinct_count = len(np.unique(sources.points[:, :dimension_count], axis=0))
            if len(sources.points) <= MAX_ROWS_PER_POINT * distinct_count:
                candidates.append(partial(cls.fit, space.relevances[:dimension_count]))
        return candidates

    @classmethod
    def fit(cls, scales: np.ndarray, sources: Sources, supervision: Supervision) -> tuple[Neighbors, np.ndarray]:
        points = sources.points[:, : len(scales)]

        def select_reference(indices: np.ndarray) -> Neighbors:
            targets = supervision.targets[indices].astype(np.float32)
            return cls(scales, points[indices], targets, supervision.weights[indices])

        sample_indices = supervision.sample_indices()
        derivation = select_reference(sample_indices)
        out_of_fold = np.empty((len(points), derivation._width))
        for fold in np.unique(supervision.folds):
            is_held_out = supervision.folds == fold
            other_folds = select_reference(sample_indices[~is_held_out[sample_indices]])
            out_of_fold[is_held_out] = other_folds._summarize_neighbors(points[is_held_out])
        return derivation, out_of_fold

    @property
    def _width(self) -> int:
        return len(NEIGHBOR_COUNTS) * self.reference_targets.shape[1] + 1

    @cached_property
    def _tree(self) -> KDTree:
        # Unlike distances from a matrix product, a tree's do not depend on the other rows of the batch.
        from scipy.spatial import KDTree

        # A split at a median of 0 recurses without end while PyTorch flushes subnormal floats.
        return KDTree(self.reference_points * self.scales, balanced_tree=False)

    def _summarize_neighbors(self, points: np.ndarray) -> np.ndarray:
        features = np.full((len(points), self._width), np.nan)
        ranks = np.arange(min(max(NEIGHBOR_COUNTS), len(self.reference_points))) + 1
        if not len(ranks):
            return features
        for start in range(0, len(points), BATCH_ROWS):
            batch = slice(start, start + BATCH_ROWS)
            distances, indices = self._tree.query(points[batch] * self.scales, ranks, DISTANCE_TOLERANCE)
            weights = self.reference_weights[indices, None]
            weighted_targets = self.reference_targets[indices] * weights
            means = [weighted_targets[:, :k].sum(axis=1) / weights[:, :k].sum(axis=1) for k in NEIGHBOR_COUNTS]
            features[batch] = np.column_stack([*means, distances[:, : min(NEIGHBOR_COUNTS)].mean(axis=1)])
        return features

    def transform(self, sources: Sources) -> np.ndarray:
        return self._summarize_neighbors(sources.points[:, : len(self.scales)])
