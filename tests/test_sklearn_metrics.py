"""Our metrics equal scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import (
    log_loss,
    mean_absolute_error,
    precision_recall_fscore_support,
    r2_score,
    roc_auc_score,
    root_mean_squared_error,
    root_mean_squared_log_error,
)

from stopwell.metrics.classification import compute_auc, compute_log_probabilities
from stopwell.metrics.scoring import compute_classification_metrics, compute_regression_metrics


@given(seed=st.integers(0, 999), row_count=st.integers(1, 40), class_count=st.integers(2, 6))
def test_classification_metrics_match_sklearn(seed, row_count, class_count):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(row_count, class_count))
    labels = random.integers(class_count, size=row_count)
    predicted = logits.argmax(axis=1)
    macro = precision_recall_fscore_support(labels, predicted, average="macro", zero_division=0)[:3]
    loss = log_loss(labels, np.exp(compute_log_probabilities(logits)), labels=range(class_count))
    assert list(compute_classification_metrics(logits, labels).values()) == pytest.approx(
        [loss, np.mean(predicted == labels), *macro]
    )


@given(seed=st.integers(0, 999), class_count=st.integers(2, 5))
def test_auc_and_regression_metrics_match_sklearn(seed, class_count):
    random = np.random.default_rng(seed)
    labels = np.arange(30) % class_count
    logits = (
        random.integers(3, size=(30, 2)).astype(float) if class_count == 2 else random.normal(size=(30, class_count))
    )
    probabilities = np.exp(compute_log_probabilities(logits))
    assert compute_auc(logits, labels) == pytest.approx(
        roc_auc_score(labels, probabilities[:, 1] if class_count == 2 else probabilities, multi_class="ovr")
    )
    predicted, actual = random.uniform(0, 9, (2, 30))
    references = (root_mean_squared_error, mean_absolute_error, r2_score, root_mean_squared_log_error)
    assert list(compute_regression_metrics(predicted, actual).values()) == pytest.approx(
        [metric(actual, predicted) for metric in references]
    )
