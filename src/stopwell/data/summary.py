"""Summary statistics of a split, and the detection of target leakage."""

import numpy as np
import pandas as pd

from stopwell.core.files import JsonObject
from stopwell.data.rows import Rows

MIN_LEAK_FRACTION = 0.99
"""The fraction of the target's variance that a single feature must explain to be reported."""
MIN_LEAK_ROWS = 20
MAX_LEAK_ROWS = 20_000


def summarize_rows(rows: Rows) -> JsonObject:
    missing_count = int(rows.inputs.isna().sum().sum())
    label_summary = rows.task.summarize_labels(rows.labels[rows.labeled_mask])
    return {"rows": len(rows), "missing_values": missing_count, **label_summary}


def find_leaking_columns(train: Rows) -> list[str]:
    """Return the columns of `train` that each predict the target of held-out rows almost without error."""
    if not train.modality.is_tabular or len(train) < MIN_LEAK_ROWS:
        return []
    rows = train.take(np.random.default_rng(0).permutation(len(train))[:MAX_LEAK_ROWS])
    task = train.task

    def compute_neighbor_error(labels: np.ndarray) -> float:
        return float(task.compute_label_distances(labels[1:], labels[:-1]).mean())

    # Each row is predicted by its neighbour in the column's order. In a random order that is any other row.
    baseline_error = compute_neighbor_error(rows.labels)
    names = []
    # A series predicts its own level, which is no leak.
    for name, column in rows.inputs.drop(columns=train.schema.forecast.get("series", [])).items():
        codes = column.values if column.dtype.kind in "fMm" else pd.factorize(column)[0]
        error = compute_neighbor_error(rows.labels[np.argsort(codes, kind="stable")])
        if error < 0.9 * baseline_error:
            # Even a perfect order has an error at each boundary between two classes.
            boundary_count = min(len(np.unique(codes)), len(rows.schema.classes)) - 1
            boundary_error = boundary_count / len(rows) if 0 < boundary_count < len(rows) / 5 else 0
            if error - boundary_error <= (1 - MIN_LEAK_FRACTION) * baseline_error:
                names.append(name)
    return names


def format_leak_warnings(names: list[str]) -> list[str]:
    return [
        f"Warning: possible target leakage: {name} alone predicts the target. "
        "If it is not known at prediction time, list it under `ignore`."
        for name in names
    ]
