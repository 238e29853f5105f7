"""A small table with labels for each task, and the training loop of one member on it."""

import numpy as np
import pandas as pd

from stopwell.data.rows import Rows
from stopwell.records.schema import Schema
from stopwell.training.data import TrainingData
from stopwell.training.members import make_loop
from stopwell.training.settings import Experiment

SCHEMA_FIELDS = {
    "binary": {"task": "classification", "classes": ["no", "yes"], "metric": "accuracy"},
    "classes": {"task": "classification", "classes": [*"abcd"], "metric": "accuracy"},
    "grades": {"task": "ordinal", "classes": [*"123"], "metric": "qwk"},
    "number": {"task": "regression", "metric": "rmse"},
    "median": {"task": "regression", "metric": "mae"},
    "counts": {"task": "counts", "metric": "poisson"},
    "amounts": {"task": "counts", "metric": "tweedie"},
    "targets": {"task": "regressions", "targets": [*"ab"], "metric": "rmse"},
    "labels": {"task": "multilabel", "targets": [*"ab"], "metric": "f1"},
}


def make_rows(task_name, seed=0, row_count=200, with_text=False):
    """Return rows whose labels depend on `size` and `site`. No row has class `c`, or the second of two labels."""
    random = np.random.default_rng(seed)
    sizes = random.integers(-10, 10, row_count) / 10
    sites = random.integers(8, size=row_count)
    signal = 2 * sizes + np.sin(9 * sizes) + sites % 2 + random.normal(0, 0.2, row_count)
    table = pd.DataFrame({"site": [f"site-{site}" for site in sites], "size": sizes, "noise": random.random(row_count)})
    table.loc[::20, "size"] = np.nan
    columns = {"site": "category", "size": "number", "noise": "number"}
    if with_text:
        table["note"] = random.choice(["a red door", "a green gate"], row_count)
        columns["note"] = "text"
    counts = random.poisson(np.exp(signal / 2)).astype(float)
    labels = {
        "binary": (signal > 0.5).astype(np.int32),
        "classes": np.array([0, 1, 3], np.int32)[np.digitize(signal, [-0.5, 1])],
        "grades": np.digitize(signal, [-0.5, 1]).astype(np.int32),
        "counts": counts,
        "amounts": counts / 3,
        "targets": np.column_stack([signal, np.where(sites == 0, np.nan, -signal)]),
        "labels": np.column_stack([signal > 0.5, 0 * signal]).astype(np.int8),
    }
    return Rows(Schema(columns=columns, **SCHEMA_FIELDS[task_name]), table, labels.get(task_name, signal))


def build_loop(model, train, valid=None, **experiment_settings):
    experiment = Experiment(dataset="d", model=model, **experiment_settings).resolve_defaults(train)
    data, _ = TrainingData([train, valid or train]).prepare_subset(experiment.feature_config, "train")
    return make_loop(experiment, data)
