"""Decode the validation rows that pairing.json held in format 2, so that those results pair with later ones."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from stopwell.core.files import decode_array
from stopwell.evaluation.evidence import RunDetails, build_pairing
from stopwell.evaluation.validation_predictions import Prediction, ValidationPredictions
from stopwell.records.pairing import Pairing
from stopwell.records.schema import Schema
from stopwell.tasks import create_task

MIN_PROBABILITY = 1e-15
STEPS_PER_LOGIT = 6


def load_sample(pairing: Pairing, positive: str | None) -> ValidationPredictions | None:
    """Return the stored rows, with `positive` as the class of precision, recall and F1; None if there are none."""
    if "keys" not in pairing.sample:
        return None
    meaning: dict[str, Any] = pairing.meaning | {"positive": positive if positive in pairing.classes else None}
    if ":" in meaning["metric"]:  # The user's function may have changed or gone.
        meaning |= {"metric": "loss", "metric_mode": None, "metric_reads": None}
    task = create_task(Schema(classes=pairing.classes, **meaning), **pairing.fitted)
    arrays = {name: decode_array(text) for name, text in pairing.sample.items()}
    labels = arrays["labels"].astype(np.int64) if pairing.classes else arrays["labels"]
    prefixes = sorted({name.partition(".")[0] for name in arrays if "." in name}, key=int)
    members = []
    for prefix in prefixes:
        member = {name.partition(".")[2]: array for name, array in arrays.items() if name.startswith(f"{prefix}.")}
        members.append(_decode_prediction(member, labels, len(pairing.classes)))
    return ValidationPredictions(
        task, labels, members, arrays["keys"], arrays.get("blocks"), weights=arrays.get("weights")
    )


def _upgrade_pairing(pairing: Pairing, positive: str | None) -> Pairing:
    """Return `pairing` with today's blocks, if it holds independent rows to compute them from; else unchanged.

    Format 2 stored neither groups nor times, so dependent rows keep the jackknife that was stored for them.
    """
    predictions = None if "blocks" in pairing.sample else load_sample(pairing, positive)
    if predictions is None:
        return pairing
    return _rebuild_pairing(pairing, predictions)


def upgrade_to_rows(pairing: Pairing, rows: ValidationPredictions) -> Pairing:
    """Return `pairing` with today's blocks. If it holds the same keys as `rows`, those supply its groups."""
    stored = load_sample(pairing, rows.task.schema.positive)
    if stored is None or stored.keys is None or rows.keys is None:
        return pairing
    _, stored_indices, indices = np.intersect1d(stored.keys, rows.keys.astype(np.uint32), return_indices=True)
    if not len(indices) == len(stored) == len(rows):
        return pairing
    return _rebuild_pairing(pairing, replace(stored.take(stored_indices), groups=rows.take(indices).groups))


def upgrade_pairings(before: Pairing, after: Pairing) -> tuple[Pairing, Pairing]:
    """Upgrade both. Two of format 2 are reduced to the rows that they share, as that release compared them."""
    before_rows, after_rows = load_sample(before, after.positive), load_sample(after, after.positive)
    if before_rows is not None and after_rows is not None:
        assert before_rows.keys is not None and after_rows.keys is not None
        _, before_indices, after_indices = np.intersect1d(before_rows.keys, after_rows.keys, return_indices=True)
        if len(after_indices) > min(len(before_rows), len(after_rows)) / 2:
            after_rows = after_rows.take(after_indices)
            before_rows = replace(before_rows.take(before_indices), groups=after_rows.groups)
            return _rebuild_pairing(before, before_rows), _rebuild_pairing(after, after_rows)
    return _upgrade_pairing(before, after.positive), _upgrade_pairing(after, after.positive)


def _rebuild_pairing(pairing: Pairing, predictions: ValidationPredictions) -> Pairing:
    seeds = pairing.metrics[pairing.metric].seeds if pairing.metric in pairing.metrics else []
    details = [RunDetails({pairing.metric: seed.check_deviation}) for seed in seeds]
    return build_pairing(predictions, details, pairing.has_probabilities)


def _decode_prediction(arrays: dict[str, np.ndarray], labels: np.ndarray, class_count: int) -> Prediction:
    if "errors" in arrays:
        decisions = labels + arrays["errors"].astype(float)
        return decisions.reshape(len(labels), -1), decisions
    if "logits" in arrays:
        return arrays["logits"] / STEPS_PER_LOGIT, np.unpackbits(arrays["decided"], 1, labels.shape[1]).astype(np.int8)
    # Classes were stored as offsets from the label.
    decisions = (arrays["decided"][:, 0] + labels) % class_count
    if "logit" in arrays:
        return np.column_stack([np.zeros(len(labels)), arrays["logit"]]), decisions
    # The probabilities of the label and of the two likeliest classes; the other classes share the remainder.
    stored_classes = np.column_stack([labels, (arrays["likeliest"] + labels[:, None]) % class_count])
    probabilities = np.zeros((len(labels), class_count))
    log_probabilities = math.log(MIN_PROBABILITY) * (arrays["losses"] / 255) ** 3
    np.put_along_axis(probabilities, stored_classes, np.exp(log_probabilities), axis=1)
    other_count = np.maximum(1, (probabilities == 0).sum(axis=1, keepdims=True))
    remainder = np.maximum((1 - probabilities.sum(axis=1, keepdims=True)) / other_count, MIN_PROBABILITY)
    return np.log(np.where(probabilities > 0, probabilities, remainder)), decisions
