"""Convert the result of a validation pass to the metrics that a stopper monitors."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, SupportsFloat, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from stopwell.core.errors import StopwellError
from stopwell.metrics.calibration import fit_temperature
from stopwell.metrics.classification import compute_log_losses
from stopwell.metrics.registry import CLASSIFICATION_METRICS, resolve_metric_alias
from stopwell.metrics.scoring import compute_classification_metrics


@dataclass(frozen=True)
class PerRowValidation:
    """The result of a validation pass for each row."""

    losses: np.ndarray
    """Multiplied by any normalised weights, so that their mean is the loss."""
    logits: np.ndarray | None = None
    labels: np.ndarray | None = None
    is_plain_cross_entropy: bool = False
    """Whether the loss is the unweighted cross-entropy of `logits`, the only loss that is calibrated."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics that the user's code computed."""
    keys: np.ndarray | None = None
    """For each of `losses`, a uint64 hash of the model inputs of its row; None where they cannot be tied to the rows.

    Rows with equal inputs share a key, and so do the tokens of one sequence where each token has a loss.
    """

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the rows of all `parts`, with logits only if all have them for the same number of classes."""
        losses = np.concatenate([part.losses for part in parts])
        part_keys = [part.keys for part in parts if part.keys is not None]
        keys = np.concatenate(part_keys) if len(part_keys) == len(parts) else None
        part_logits = [part.logits for part in parts if part.logits is not None]
        if len(part_logits) < len(parts) or len({logits.shape[1] for logits in part_logits}) > 1:
            return cls(losses, metrics=parts[0].metrics, keys=keys)
        labels = np.concatenate([part.labels for part in parts if part.labels is not None])
        is_plain_cross_entropy = all(part.is_plain_cross_entropy for part in parts)
        return cls(losses, np.concatenate(part_logits), labels, is_plain_cross_entropy, parts[0].metrics, keys)


Validation = float | Mapping[str, float] | tuple[Any, Any] | np.ndarray | PerRowValidation
"""A loss, named metrics, a classifier's logits and labels as arrays of any framework, or each row's loss."""


@dataclass(frozen=True)
class Assessment:
    metrics: dict[str, float]
    standard_errors: dict[str, float] = field(default_factory=dict)
    """The sampling error of each metric for which it can be estimated."""
    temperature: float = 1.0
    rows: PerRowValidation | None = None


class Assess(Protocol):
    def __call__(self, validation: Validation, /, calibrate: bool) -> Assessment: ...


def assess_validation(validation: Validation, calibrate: bool) -> Assessment:
    """Return the metrics of `validation`. With `calibrate`, a plain cross-entropy is taken at its best temperature."""
    if isinstance(validation, PerRowValidation):
        return _assess_rows(validation, calibrate)
    if isinstance(validation, Mapping):
        return Assessment({name: float(value) for name, value in validation.items()})
    if isinstance(validation, tuple):
        logits, labels = validation
        return _assess_rows(score_logits(np.asarray(logits), np.asarray(labels)), calibrate)
    losses = np.asarray(validation, float)
    if losses.size == 1:
        return Assessment({"valid_loss": float(losses.item())})
    return _assess_rows(PerRowValidation(losses.reshape(len(losses), -1).mean(axis=1)), calibrate)


def _assess_rows(rows: PerRowValidation, calibrate: bool) -> Assessment:
    class_metrics: dict[str, float] = {}
    errors: dict[str, float] = {}
    temperature = 1.0
    if rows.logits is not None and rows.labels is not None:
        if rows.is_plain_cross_entropy and calibrate and np.isfinite(rows.logits).all():
            temperature = fit_temperature(rows.logits, rows.labels)
        logits = rows.logits / temperature
        class_metrics = compute_classification_metrics(logits, rows.labels)
        if np.isfinite(logits).all():
            errors = compute_standard_errors(logits, rows.labels, class_metrics)
    metrics = add_valid_prefix(class_metrics) | rows.metrics
    if rows.is_plain_cross_entropy:
        metrics["valid_loss"] = class_metrics["loss"]
    else:
        losses = rows.losses
        metrics["valid_loss"] = rows.metrics.get("valid_loss", float(losses.mean()))
        errors["loss"] = float(losses.std()) / math.sqrt(len(losses)) if np.isfinite(losses).all() else 0.0
    standard_errors = {}
    for name in metrics:
        # A framework may log a metric under an alias, such as `log_loss`.
        registered_name = resolve_metric_alias(name.removeprefix("valid_"))
        if name.startswith("valid_") and registered_name in errors:
            standard_errors[name] = errors[registered_name]
    return Assessment(metrics, standard_errors, temperature, rows)


def merge_validations(validations: Sequence[Validation]) -> Validation:
    """Return one validation result from that of each process in `validations`."""
    if len(validations) == 1:
        return validations[0]
    assessments = [assess_validation(validation, calibrate=False) for validation in validations]
    parts = [assessment.rows for assessment in assessments if assessment.rows]
    if len(parts) < len(validations):
        return average_metrics([assessment.metrics for assessment in assessments])
    # Processes that each validate on all rows give the same losses, and those count once.
    distinct_parts = {part.losses.tobytes(): part for part in parts}
    merged = PerRowValidation.concatenate(list(distinct_parts.values()))
    return replace(merged, metrics=average_metrics([part.metrics for part in parts]))


def average_metrics(metrics_by_process: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each metric that all of `metrics_by_process` have."""
    names = [name for name in metrics_by_process[0] if all(name in metrics for metrics in metrics_by_process)]
    return {name: sum(metrics[name] for metrics in metrics_by_process) / len(metrics_by_process) for name in names}


def repeat_keys(keys: np.ndarray | None, row_count: int) -> np.ndarray | None:
    """Return `keys` with each repeated for the tokens or pixels of its example, to make `row_count` in all."""
    return None if keys is None else keys.repeat(row_count // len(keys))


def compute_standard_errors(logits: np.ndarray, labels: np.ndarray, metrics: dict[str, float]) -> dict[str, float]:
    """Return the standard error of the loss, and the binomial one of each other classification metric in `metrics`."""
    sqrt_row_count = math.sqrt(len(labels))
    errors = {
        name: math.sqrt(abs(metrics[name] * (1 - metrics[name]))) / sqrt_row_count
        for name in CLASSIFICATION_METRICS[1:]
        if name in metrics
    }
    # If all rows are correct their losses barely vary, but another sample could hold a row at chance level.
    min_loss_error = math.log(logits.shape[1]) / len(labels)
    errors["loss"] = max(float(compute_log_losses(logits, labels).std()) / sqrt_row_count, min_loss_error)
    return errors


def add_valid_prefix(metrics: dict[str, float]) -> dict[str, float]:
    return {f"valid_{name}": value for name, value in metrics.items()}


def normalize_logged_metrics(logs: Mapping[str, object]) -> dict[str, float]:
    """Return the scalars among a framework's `logs`, under their normalised names."""
    return {normalize_metric_name(name): float(value) for name, value in logs.items() if _is_scalar(value)}


def _is_scalar(value: object) -> TypeGuard[SupportsFloat]:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1


def normalize_metric_name(name: str) -> str:
    """Return `name` with a standard prefix: `val_loss`, `eval/loss` and `loss/val` all become `valid_loss`."""
    if name == "loss":
        return "train_loss"
    name = re.sub(r"^loss[_/](val|valid|train)$", r"\1_loss", name)
    name = re.sub(r"^train[/ -]", "train_", name)
    return re.sub(r"^(val|valid|validation|eval|dev)[_/ -]", "valid_", name)


def score_logits(
    logits: np.ndarray,
    labels: np.ndarray,
    class_weights: ArrayLike | None = None,
    row_weights: ArrayLike | None = None,
    ignored: int | None = None,
    keys: np.ndarray | None = None,
) -> PerRowValidation:
    """Return each row's weighted cross-entropy, without rows of weight zero or with a negative or `ignored` label."""
    if logits.size == labels.size:  # one logit per row, for the second of two classes
        logits = np.stack([np.zeros(logits.size, logits.dtype), logits.ravel()], axis=1)
    logits = logits.reshape(-1, logits.shape[-1])
    labels = labels.ravel()
    weights = np.ones(len(labels)) if row_weights is None else np.ravel(row_weights)
    row_mask = (labels >= 0) & (labels != ignored) & (weights != 0)
    if len(logits) != len(labels) or (labels % 1).any() or labels[row_mask].max(initial=0) >= logits.shape[1]:
        raise StopwellError(
            "validation must give logits of shape (rows, classes) and one class index per row. "
            "For any other task, give the validation loss as a number."
        )
    keys = repeat_keys(keys, len(labels))
    if not row_mask.all():
        keys = None if keys is None else keys[row_mask]
        logits = logits[row_mask]
        labels = labels[row_mask]
        weights = weights[row_mask]
    labels = labels.astype(np.int64)
    has_class_weights = False
    if class_weights is not None:
        weights = weights * np.asarray(class_weights)[labels]
        has_class_weights = bool(np.ptp(np.asarray(class_weights)))
    is_unweighted = not has_class_weights and len(np.unique(weights)) < 2
    with np.errstate(all="ignore"):
        losses = compute_log_losses(logits, labels) * weights / weights.mean()
    return PerRowValidation(losses, logits, labels, is_unweighted, keys=keys)
