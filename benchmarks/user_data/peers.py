"""scikit-learn as a careful user would apply it. Each function returns a fitted model."""

import numpy as np
import pandas as pd
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder


def fit_boosting(table: pd.DataFrame, labels: np.ndarray) -> Pipeline:
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=250)
    columns = make_column_transformer((encoder, make_column_selector(dtype_exclude="number")), remainder="passthrough")
    options = {"categorical_features": list(range(table.select_dtypes(exclude="number").shape[1])), "random_state": 0}
    trees = HistGradientBoostingClassifier(**options)
    if labels.dtype.kind == "f":
        trees = TransformedTargetRegressor(
            HistGradientBoostingRegressor(**options), func=np.log1p, inverse_func=np.expm1
        )
    return make_pipeline(columns, trees).fit(table, labels)


def fit_logistic(table: pd.DataFrame, labels: np.ndarray) -> Pipeline:
    select_texts = FunctionTransformer(lambda table: table.iloc[:, 0])
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    classifier = LogisticRegression(alpha=1 / 10, max_iter=1000)
    return make_pipeline(select_texts, make_union(words, characters), classifier).fit(table, labels)


PEERS = {"boosting": fit_boosting, "logistic": fit_logistic}
