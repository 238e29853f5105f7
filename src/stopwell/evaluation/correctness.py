"""Which validation rows a classifier got right. It is stored with the predictions, and never in git."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stopwell.core.files import Arrays
from stopwell.evaluation.validation_predictions import ValidationPredictions

MAX_LISTED_CLASSES = 3


@dataclass(frozen=True)
class PredictionFlips:
    """Rows that one result gets right and the other wrong. With several seeds, a row counts by its share of them."""

    rows: int
    fixed: int
    broken: int
    classes: list[dict[str, Any]]
    """Those whose net count is largest, each with its `class`, `fixed` and `broken`."""


def pack_correctness(predictions: ValidationPredictions) -> Arrays:
    """Return the arrays that `count_flips` reads; none where a count of rows would not agree with the accuracy."""
    if predictions.keys is None or predictions.weights is not None or not predictions.task.schema.classes:
        return {}
    correct = np.mean([decisions == predictions.labels for _, decisions in predictions.members], axis=0)
    return {"valid_keys": predictions.keys, "valid_labels": predictions.labels, "valid_correct": correct}


def count_flips(before: list[Arrays], after: list[Arrays], classes: list[str]) -> PredictionFlips | None:
    """Count the rows that changed between two sides, each given as files of equally many seeds on the same rows."""
    if not before or not after or any("valid_correct" not in arrays for arrays in (*before, *after)):
        return None
    keys = np.sort(after[0]["valid_keys"])
    if any(not np.array_equal(np.sort(arrays["valid_keys"]), keys) for arrays in (*before, *after)):
        return None
    before_correct, after_correct = (
        np.mean([arrays["valid_correct"][arrays["valid_keys"].argsort()] for arrays in side], axis=0)
        for side in (before, after)
    )
    labels = after[0]["valid_labels"][after[0]["valid_keys"].argsort()]
    change = after_correct - before_correct
    fixed = np.bincount(labels, change.clip(min=0), len(classes))
    broken = np.bincount(labels, -change.clip(max=0), len(classes))
    class_indices = np.argsort(-abs(fixed - broken), kind="stable")[:MAX_LISTED_CLASSES]
    class_counts = [
        {"class": classes[index], "fixed": round(fixed[index]), "broken": round(broken[index])}
        for index in class_indices
        if round(fixed[index]) != round(broken[index])
    ]
    return PredictionFlips(len(keys), round(fixed.sum()), round(broken.sum()), class_counts)
