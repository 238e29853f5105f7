"""Convert a batch of features to the form that an estimator reads."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator

from stopwell.features.base import Inputs
from stopwell.models.estimators.traits import (
    get_library,
    has_column_encoder,
    iterate_components,
    read_tags,
    reads_texts,
)

type FrameCategories = dict[str, list[str]]
"""The training values of each column of strings."""


def fit_frame_categories(estimator: BaseEstimator, inputs: Inputs) -> FrameCategories:
    if not isinstance(inputs, pd.DataFrame) or has_column_encoder(estimator):
        return {}
    return {name: sorted(column.dropna().unique()) for name, column in inputs.items() if column.dtype == "str"}


def take_rows(inputs: Inputs, row_indices: np.ndarray) -> Inputs:
    return inputs.iloc[row_indices].reset_index(drop=True) if isinstance(inputs, pd.DataFrame) else inputs[row_indices]


def convert_inputs(estimator: BaseEstimator, inputs: Inputs, categories: FrameCategories) -> Inputs:
    """Return a copy of `inputs` for `estimator`, which may change it. Other members and columns share `inputs`."""
    if not isinstance(inputs, pd.DataFrame):
        needs_dense = sparse.issparse(inputs) and not read_tags(estimator).input_tags.sparse
        return (inputs.toarray() if needs_dense else inputs).astype(float)
    if inputs.shape[1] == 1 and reads_texts(estimator):
        return inputs.iloc[:, 0].fillna("")
    return inputs.copy() if has_column_encoder(estimator) else _encode_frame(estimator, inputs, categories)


def _encode_frame(estimator: BaseEstimator, table: pd.DataFrame, categories: FrameCategories) -> pd.DataFrame:
    """Return `table` for an estimator without preprocessing: with times in days, and strings as categories."""
    frame = table.copy()
    is_catboost = "catboost" in map(get_library, iterate_components(estimator))
    for name, column in table.items():
        if name in categories and is_catboost:  # which takes any string, but no missing one
            frame[name] = column.fillna("")
        elif name in categories:  # The codes must be those of training, and an unseen value counts as missing.
            frame[name] = pd.Categorical(column.where(column.isin(categories[name])), categories[name])
        elif column.dtype.kind in "mM":
            durations = column - pd.Timestamp(0) if column.dtype.kind == "M" else column
            frame[name] = durations / pd.Timedelta(days=1)
    return frame
