"""Find outliers: values far from all others, such as a typing error or a marker like -999."""

import numpy as np

MAX_OUTLIER_FRACTION = 0.1
"""Of the distinct values."""


def get_inlier_range(values: np.ndarray, gap: float = 3) -> tuple[float, float]:
    """Return the range of `values`, without a few that are `gap` times as far from the median as any other.

    A long tail has no such gap, and so stays in the range.
    """
    distinct_values = np.unique(values)
    distances = np.abs(distinct_values - distinct_values[len(distinct_values) // 2])
    largest_distances = np.sort(distances)[::-1][: int(MAX_OUTLIER_FRACTION * len(distinct_values)) + 2]
    gap_indices = np.flatnonzero((largest_distances[:-1] / gap > largest_distances[1:]) & (largest_distances[1:] > 0))
    inliers = distinct_values
    if len(gap_indices):
        inliers = distinct_values[distances <= largest_distances[gap_indices[-1] + 1]]
    return float(inliers[0]), float(inliers[-1])
