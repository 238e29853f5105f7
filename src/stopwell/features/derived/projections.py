"""Smooth functions of all useful columns: ridge regressions, linear and with a kernel, and principal components."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from stopwell.features.derived.base import Candidate, ColumnRanking, Derivation, PointSpace, Sources
from stopwell.features.supervision import Supervision
from stopwell.features.target_encoding import FOLD_COUNT

LINEAR_PENALTY = 10.0
KERNEL_PENALTY = 0.01
INTERCEPT_PENALTY = 1e-6
MAX_COMPONENT_COUNT = 12
MAX_LANDMARK_COUNT = 500
BATCH_ROWS = 4096

type Basis = Callable[[np.ndarray], np.ndarray]
"""Maps points to the regressors of a ridge regression, of which the last is the constant 1."""


def _append_constant(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points, np.ones(len(points))])


def _apply_coefficients(basis: Basis, points: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    outputs = np.empty((len(points), coefficients.shape[1]))
    for start in range(0, len(points), BATCH_ROWS):
        outputs[start : start + BATCH_ROWS] = basis(points[start : start + BATCH_ROWS]) @ coefficients
    return outputs


def _fit_ridge(
    basis: Basis, penalty: float, points: np.ndarray, supervision: Supervision
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of a ridge regression on a sample of the rows, and every row's out-of-fold prediction."""
    sample_indices = supervision.sample_indices()
    fold_grams = []
    fold_moments = []
    for fold in range(FOLD_COUNT):
        indices = sample_indices[supervision.folds[sample_indices] == fold]
        root_weights = np.sqrt(supervision.weights[indices, None])
        regressors = basis(points[indices]) * root_weights
        fold_grams.append(regressors.T @ regressors)
        fold_moments.append(regressors.T @ (supervision.targets[indices] * root_weights))
    penalties = np.diag([penalty] * (len(fold_grams[0]) - 1) + [INTERCEPT_PENALTY])

    def solve_without(held_out_fold: int | None) -> np.ndarray:
        folds = [fold for fold in range(FOLD_COUNT) if fold != held_out_fold]
        gram = sum((fold_grams[fold] for fold in folds), penalties)
        return cho_solve(cho_factor(gram), sum(fold_moments[fold] for fold in folds))

    out_of_fold = np.empty(supervision.targets.shape)
    for fold in range(FOLD_COUNT):
        is_held_out = supervision.folds == fold
        out_of_fold[is_held_out] = _apply_coefficients(basis, points[is_held_out], solve_without(fold))
    return solve_without(None), out_of_fold


@dataclass(frozen=True)
class LinearProjection(Derivation):
    """A ridge regression's predictions, and the leading principal components."""

    coefficients: np.ndarray

    @classmethod
    def list_candidates(cls, sources: Sources, ranking: ColumnRanking, space: PointSpace) -> list[Candidate]:
        return [cls.fit] if len(space.levels) > 1 else []

    @classmethod
    def fit(cls, sources: Sources, supervision: Supervision) -> tuple[Self, np.ndarray]:
        ridge_coefficients, out_of_fold = _fit_ridge(_append_constant, LINEAR_PENALTY, sources.points, supervision)
        sample = sources.points[supervision.sample_indices()].astype(float)
        sample -= sample.mean(axis=0)
        axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, ::-1][:, :MAX_COMPONENT_COUNT]
        component_coefficients = np.pad(axes, ((0, 1), (0, 0)))
        components = _apply_coefficients(_append_constant, sources.points, component_coefficients)
        return cls(np.hstack([ridge_coefficients, component_coefficients])), np.hstack([out_of_fold, components])

    def transform(self, sources: Sources) -> np.ndarray:
        return _apply_coefficients(_append_constant, sources.points, self.coefficients)


def _compute_squared_distances(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    return np.maximum(0, (points**2).sum(axis=1)[:, None] + (landmarks**2).sum(axis=1) - 2 * points @ landmarks.T)


def _compute_similarities(scales: np.ndarray, landmarks: np.ndarray, points: np.ndarray) -> np.ndarray:
    return _append_constant(np.exp(-_compute_squared_distances(points * scales, landmarks * scales)))


@dataclass(frozen=True)
class KernelRegression(Derivation):
    """The predictions of a ridge regression on a row's Gaussian similarity to a sample of the training rows."""

    scales: np.ndarray
    """The inverse of the kernel's length scale in each dimension."""
    landmarks: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def list_candidates(cls, sources: Sources, ranking: ColumnRanking, space: PointSpace) -> list[Candidate]:
        return [partial(cls.fit, np.sqrt(space.relevances))] if len(space.levels) > 1 else []

    @classmethod
    def fit(cls, relative_scales: np.ndarray, sources: Sources, supervision: Supervision) -> tuple[Self, np.ndarray]:
        landmarks = sources.points[supervision.sample_indices(MAX_LANDMARK_COUNT)]
        mean_squared_distance = 2 * (landmarks * relative_scales).var(axis=0).sum()
        scales = relative_scales / np.sqrt(mean_squared_distance or 1)
        basis = partial(_compute_similarities, scales, landmarks)
        coefficients, out_of_fold = _fit_ridge(basis, KERNEL_PENALTY, sources.points, supervision)
        return cls(scales, landmarks, coefficients), out_of_fold

    def transform(self, sources: Sources) -> np.ndarray:
        basis = partial(_compute_similarities, self.scales, self.landmarks)
        return _apply_coefficients(basis, sources.points, self.coefficients)
