"""Find the columns of integers that are codes, such as a department's number, and not only quantities."""

import numpy as np
import pandas as pd

from stopwell.features.settings import HIGH_CARDINALITY
from stopwell.features.supervision import Supervision

MAX_COLUMN_COUNT = 32
MAX_KNOT_COUNT = 32
MIN_VALUES_PER_KNOT = 4
MIN_Z_SCORE = 4.5
"""Each pair of rows enters the statistic twice, so this is about 3.2 standard errors."""
MIN_EXPLAINED_VARIANCE = 0.002


def is_integer_code_candidate(values: np.ndarray, distinct_count: int) -> bool:
    """Return whether `values`, with NaN for a missing one, are integers that recur."""
    return distinct_count <= len(values) / 2 and not (values > np.floor(values)).any()


def _subtract_trend(values: np.ndarray, target: np.ndarray, weights: np.ndarray, knot_count: int) -> np.ndarray:
    """Return the residuals of `target` from a piecewise-linear function of the rank of `values`."""
    ranks = np.searchsorted(np.sort(values), values)
    _, bins = np.unique(ranks * knot_count // len(values), return_inverse=True)
    bin_weights = np.bincount(bins, weights)
    knot_ranks = np.bincount(bins, weights * ranks) / bin_weights
    knot_targets = np.bincount(bins, weights * target) / bin_weights
    return target - np.interp(ranks, knot_ranks, knot_targets)


def _measure_category_effect(values: np.ndarray, supervision: Supervision) -> float:
    """Return the fraction of a target's variance that `values` explain as categories, beyond their trend.

    It is 0 unless it is significant, and for a column with so few values that thresholds separate them all.
    """
    present_indices = np.flatnonzero(~np.isnan(values))
    values = values[present_indices]
    distinct_count = len(pd.unique(values))
    if distinct_count <= HIGH_CARDINALITY or not is_integer_code_candidate(values, distinct_count):
        return 0.0
    supervision = supervision.take(present_indices)
    weights = supervision.weights
    knot_count = min(MAX_KNOT_COUNT, distinct_count // MIN_VALUES_PER_KNOT)
    effect = 0.0
    for target in supervision.search_targets.T:
        residuals = _subtract_trend(values, target, weights, knot_count)
        encodings = supervision.encode_out_of_fold(values, residuals[:, None])[:, 0].astype(float)
        products = weights * residuals * encodings
        if products.sum() > MIN_Z_SCORE * np.linalg.norm(products):
            effect = max(effect, products.sum() ** 2 / (weights @ encodings**2) / (weights @ target**2))
    return effect


def find_integer_categories(numbers: pd.DataFrame, supervision: Supervision) -> list[str]:
    """Return the names of the columns of `numbers` whose values predict the target in a way that their order cannot."""
    indices = supervision.sample_indices()
    sample = supervision.take(indices)
    effects = {
        str(name): _measure_category_effect(column.to_numpy(float)[indices], sample) for name, column in numbers.items()
    }
    strongest_names = sorted(effects, key=lambda name: -effects[name])[:MAX_COLUMN_COUNT]
    return [name for name, effect in effects.items() if effect >= MIN_EXPLAINED_VARIANCE and name in strongest_names]
