"""Infer the task and the classes from the arrays that a script gives to `run.score`, or refuse if two readings fit."""

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.core.text import format_list

MAX_UNCHECKED_CLASSES = 10
"""Whole-number labels with more distinct values are classes only if the errors do not look like a regression's."""
MIN_ERROR_COUNT = 10


def format_names(values: np.ndarray) -> list[str]:
    """Return the values as names, which are the same for 7, 7.0 and "7"."""
    return [str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values.tolist()]


def are_classes(labels: np.ndarray, predictions: np.ndarray) -> bool:
    """Return whether `predictions` are classes and not numbers, for a script that names no metric and no classes."""
    if predictions.dtype.kind not in "fiu" or labels.dtype.kind not in "fiu":
        return True
    if (np.append(labels, predictions) % 1).any():
        return False
    values = np.unique(labels)
    if len(values) <= 2:
        return True
    are_indices = values[0] >= 0 and values[-1] < 2 * len(labels)
    if len(values) > max(MAX_UNCHECKED_CLASSES, len(labels) / 2) and not are_indices:
        return False
    errors = np.abs(predictions.astype(float) - labels)[predictions != labels]
    if len(np.union1d(values, predictions)) <= MAX_UNCHECKED_CLASSES or len(errors) < MIN_ERROR_COUNT:
        return True
    # A wrong class is about as far from the label as a random one, and a rounded number is much nearer.
    random_errors = np.abs(np.random.default_rng(0).permutation(labels).astype(float) - labels)
    relative_distance = errors.mean() / random_errors[random_errors > 0].mean()
    is_mostly_wrong = len(errors) > 0.7 * len(labels)
    are_unseen = np.isin(predictions, values).mean() < 0.5
    if are_unseen or relative_distance < (0.85 if is_mostly_wrong else 0.35):
        raise StopwellError(
            f"labels has {len(values):,} distinct whole numbers, and predictions could be classes or rounded numbers. "
            "Pass metric='rmse' or metric='accuracy' to stopwell.track()."
        )
    return True


def infer_column_classes(labels: np.ndarray, scores: np.ndarray) -> list[str]:
    """Return the class of each column of `scores`: the sorted labels, or indices from 0 or from 1."""
    column_count = scores.shape[1]
    distinct_names = format_names(np.unique(labels))
    if len(distinct_names) == column_count:
        return distinct_names
    numberings = [[str(index + start) for index in range(column_count)] for start in (0, 1)]
    candidates = [classes for classes in numberings if {*distinct_names} <= {*classes}]
    if len(candidates) == 2:
        # Neither the first nor the last class occurs. The scores decide if only one reading makes sense of them.
        hit_counts = [int((scores.argmax(axis=1) + start == labels.astype(int)).sum()) for start in (0, 1)]
        if abs(hit_counts[0] - hit_counts[1]) > max(3 * sum(hit_counts) ** 0.5, sum(hit_counts) / 2):
            candidates = [candidates[int(np.argmax(hit_counts))]]
    if len(candidates) != 1:
        problem = "could count from 0 or from 1 in" if candidates else "do not fit"
        raise StopwellError(
            f"the labels {format_list(distinct_names)} {problem} the {column_count} columns. Name those with classes=."
        )
    return candidates[0]
