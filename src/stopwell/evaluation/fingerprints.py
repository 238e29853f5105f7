"""Tell whether two results have the same rows and labels, and roughly how many differ, without storing any."""

import numpy as np

from stopwell.core import hashing
from stopwell.evaluation.blocks import get_row_hashes
from stopwell.evaluation.validation_predictions import ValidationPredictions

MAX_SKETCH_SIZE = 64
ROWS_PER_SKETCH_ENTRY = 16
"""A sketch has far fewer bits than the labels that it sums over, so that they cannot be solved for."""
LABEL_DIGEST_LENGTH = 4
"""Hexadecimal digits. A longer digest would let the labels of a few dozen rows be found by enumeration."""


def compute_fingerprints(predictions: ValidationPredictions) -> dict[str, str]:
    """Return digests that depend neither on the order of keyed rows nor on the names of the classes."""
    row_hashes = get_row_hashes(predictions)
    order = np.argsort(row_hashes, kind="stable")
    labels = predictions.labels[order]
    if predictions.task.schema.classes:
        _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
        labels = first_indices[inverse]
    fingerprints = {} if predictions.keys is None else {"keys": hashing.compute_digest(row_hashes[order])}
    fingerprints["labels"] = hashing.compute_digest(hashing.hash_numbers(labels.astype(float)))[:LABEL_DIGEST_LENGTH]
    if predictions.folds is not None:
        fingerprints["folds"] = hashing.compute_digest(predictions.folds[order].astype(np.int32))[:LABEL_DIGEST_LENGTH]
    return fingerprints


def compute_sketches(predictions: ValidationPredictions) -> dict[str, list[int]]:
    """Return sketches (Alon, Matias and Szegedy, 1996) of the keys, and of the keys with their labels."""
    if predictions.keys is None:
        return {}
    row_hashes = get_row_hashes(predictions)
    labeled_hashes = hashing.mix_hash(row_hashes, _hash_labels(predictions))
    label_sketch_size = min(MAX_SKETCH_SIZE, max(2, len(predictions) // ROWS_PER_SKETCH_ENTRY))
    return {"keys": _sum_signs(row_hashes, MAX_SKETCH_SIZE), "labels": _sum_signs(labeled_hashes, label_sketch_size)}


def estimate_symmetric_difference(first_sketch: list[int], second_sketch: list[int]) -> float:
    """Return the estimated number of elements that only one of the two sketched sets holds."""
    return float(np.mean([(first - second) ** 2 for first, second in zip(first_sketch, second_sketch, strict=False)]))


def _hash_labels(predictions: ValidationPredictions) -> np.ndarray:
    schema, labels = predictions.task.schema, predictions.labels
    if schema.classes:
        return hashing.hash_strings([*schema.classes, ""])[labels]
    hashes = hashing.hash_numbers(labels.astype(float))
    if labels.ndim == 1:
        return hashes
    # Zeros add nothing, so a new label changes only the rows that have it.
    return (hashing.mix_hash(hashes, hashing.hash_strings(schema.targets)) * (labels != 0)).sum(axis=1, dtype=np.uint64)


def _sum_signs(hashes: np.ndarray, size: int) -> list[int]:
    return [2 * int(np.count_nonzero(hashes & np.uint64(1 << bit))) - len(hashes) for bit in range(size)]
