"""Rank columns and candidate features by their use in a small ensemble of trees on a sample of the training rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from stopwell.features.derived.base import ColumnRanking
from stopwell.features.encodings import FLOAT32_LIMIT
from stopwell.features.integer_categories import is_integer_code_candidate
from stopwell.features.settings import HIGH_CARDINALITY
from stopwell.features.supervision import Supervision

MAX_SCREENING_ROWS = 10_000
ROUND_COUNT = 60
MIN_ROWS_PER_VALUE = 10
"""A column of fractions is discrete if its values have this many rows on average."""
MAX_BASELINE_COLUMNS = 100


@dataclass(frozen=True)
class Importances:
    gains: np.ndarray
    split_counts: np.ndarray


def measure_importances(columns: list[np.ndarray], supervision: Supervision, column_share: float) -> Importances:
    """Return the importances of `columns` in trees that each see the fraction `column_share` of them."""
    import lightgbm  # only a process that derives features needs it

    indices = supervision.sample_indices(MAX_SCREENING_ROWS)
    matrix = np.empty((len(indices), len(columns)), np.float32)
    for index, column in enumerate(columns):
        matrix[:, index] = column[indices].clip(-FLOAT32_LIMIT, FLOAT32_LIMIT)
    parameters = {
        "objective": "regression",
        "num_leaves": 16,
        "learning_rate": 0.15,
        "min_data_in_leaf": min(20, max(2, len(indices) // 50)),
        "feature_fraction": column_share,
        "max_bin": 63,
        "feature_pre_filter": False,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
        "verbosity": -1,
    }
    gains = np.zeros(len(columns))
    split_counts = np.zeros(len(columns))
    dataset = lightgbm.Dataset(matrix, weight=supervision.weights[indices], params=parameters)
    for target in supervision.search_targets.T:
        dataset.set_label(target[indices])
        booster = lightgbm.train(parameters, dataset, ROUND_COUNT, keep_training_booster=True)
        gains += booster.feature_importance("gain")
        split_counts += booster.feature_importance("split")
    return Importances(gains, split_counts)


def _list_by_gain(gains: np.ndarray, is_eligible: np.ndarray) -> list[int]:
    return [int(index) for index in np.argsort(-gains, kind="stable") if is_eligible[index] and gains[index]]


def rank_columns(
    columns: list[np.ndarray], category_count: int, supervision: Supervision
) -> tuple[ColumnRanking, list[np.ndarray]]:
    """Return the ranking of `columns`, and the baseline features on which a derived one has to improve.

    The first `category_count` columns hold codes. Those are read through their target encoding, and a discrete number
    with many values both through that and as it is.
    """
    is_discrete = np.zeros(len(columns), bool)
    is_numeric = np.zeros(len(columns), bool)
    features = []
    feature_columns = []
    is_primary = []
    for index, values in enumerate(columns):
        is_category = index < category_count
        distinct_count = len(pd.unique(values))
        is_recurrent = distinct_count * MIN_ROWS_PER_VALUE <= len(values)
        is_discrete[index] = is_category or is_recurrent or is_integer_code_candidate(values, distinct_count)
        is_numeric[index] = not is_category and distinct_count > 2
        if not is_category:
            features.append(values)
            feature_columns.append(index)
            is_primary.append(True)
        if is_category or (is_discrete[index] and distinct_count > HIGH_CARDINALITY):
            encodings = supervision.encode_out_of_fold(values, supervision.search_targets)
            features += list(encodings.T)
            feature_columns += [index] * encodings.shape[1]
            is_primary += [is_category] * encodings.shape[1]

    importances = measure_importances(features, supervision, column_share=0.7)
    ranking = ColumnRanking(
        discrete=_list_by_gain(np.bincount(feature_columns, importances.gains), is_discrete),
        numeric=_list_by_gain(np.bincount(feature_columns, importances.gains * is_primary), is_numeric),
        split_counts=np.bincount(feature_columns, importances.split_counts * is_primary),
    )
    baseline_indices = _list_by_gain(importances.gains, np.array(is_primary))[:MAX_BASELINE_COLUMNS]
    return ranking, [features[index] for index in baseline_indices]
