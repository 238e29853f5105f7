"""Means over rows that may be weighted, or only partly labeled."""

import numpy as np

type RowWeights = np.ndarray | None
"""The weight of each row, or None if all rows have the same."""
type RowSelector = np.ndarray | slice | int | None
"""Any NumPy index of the first axis, such as a boolean mask."""


def compute_weighted_mean(values: np.ndarray, weights: RowWeights = None) -> float:
    return float(values.mean() if weights is None else values @ weights / weights.sum())


def select_weights(weights: RowWeights, rows: RowSelector) -> RowWeights:
    return None if weights is None else weights[rows]


def average_labeled_cells(values: np.ndarray, is_labeled: np.ndarray) -> np.ndarray:
    """Return each row's mean of `values` over the cells where `is_labeled`, or 0 if it has none."""
    return np.where(is_labeled, values, 0).sum(axis=1, dtype=float) / np.maximum(1, is_labeled.sum(axis=1))
