"""Validation predictions and their committed evidence, without training a model."""

import numpy as np

from stopwell.core import hashing
from stopwell.evaluation.evidence import build_pairing
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.records.schema import Schema
from stopwell.tasks import create_task


def make_predictions(seed_scores, labels, metric=None, ids=None, **row_arrays):
    """Integer labels are classes, or several labels if they have columns; any others are numbers."""
    names = [f"c{index}" for index in range(seed_scores[0].shape[1])]
    if labels.dtype.kind == "f":
        schema = Schema("regressions", targets=names, metric=metric or "rmse")
        schema = schema if labels.ndim > 1 else Schema("regression", metric=metric or "rmse")
    elif labels.ndim > 1:
        schema = Schema("multilabel", targets=names, metric=metric or "f1")
    else:
        schema = Schema("classification", classes=names, metric=metric or "accuracy")
    task = create_task(schema)
    members = [(scores, task.decide(scores, None)) for scores in seed_scores]
    keys = hashing.mix_hash(np.arange(len(labels)) if ids is None else ids)
    return ValidationPredictions(task, labels, members, keys, **row_arrays)


def make_classifier_pairing(seed_correctness, details=(), ids=None, **row_arrays):
    """Return the evidence of a classifier of two balanced classes that is right on the given rows, for each seed."""
    labels = (np.arange(len(seed_correctness[0])) if ids is None else ids) % 2
    seed_scores = [np.eye(2)[np.where(correct, labels, 1 - labels)] for correct in seed_correctness]
    return build_pairing(make_predictions(seed_scores, labels, ids=ids, **row_arrays), details)


def make_regressor_pairing(labels, seed_errors, details=(), **options):
    seed_scores = [(labels + errors).reshape(len(labels), -1) for errors in seed_errors]
    return build_pairing(make_predictions(seed_scores, labels, **options), details)
