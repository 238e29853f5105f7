"""The rows that a user's script scores, from the arrays that it has at hand."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from stopwell.core import hashing
from stopwell.core.errors import StopwellError, format_unknown_choice
from stopwell.core.files import read_arrays, write_arrays
from stopwell.core.text import format_list
from stopwell.evaluation.correctness import pack_correctness
from stopwell.evaluation.results import summarize_metrics
from stopwell.evaluation.user_labels import are_classes, format_names, infer_column_classes
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.integrations.boosting.validation import RegressionValidation
from stopwell.metrics.registry import get_metric
from stopwell.records.results import MetricValues
from stopwell.records.schema import Schema
from stopwell.stopping.validation import PerRowValidation
from stopwell.tasks import TASKS, Task, create_task
from stopwell.tasks.interfaces.scoring import MIN_PROBABILITY
from stopwell.tasks.loss_only import LossOnlyTask

FORMS = ("logits", "probabilities", "predictions", "losses")
MAX_ONE_HOT_CELLS = 200_000_000


@dataclass(frozen=True)
class UserPredictions:
    validation: ValidationPredictions
    """Sorted by key or else by label, so that the order in which a script scores its rows changes no result."""
    row_names: np.ndarray
    """Each row's id, or its index in the script's arrays."""
    has_probabilities: bool = True

    @property
    def values(self) -> MetricValues:
        with np.errstate(all="ignore"):
            values = self.validation.task.compute_metrics(self.validation.members[0][0], self.validation.labels, None)
        omitted = [] if self.has_probabilities else [name for name in values if get_metric(name).needs_probabilities]
        return summarize_metrics([{name: value for name, value in values.items() if name not in omitted}])

    def save(self, path: Path) -> None:
        validation = self.validation
        arrays = {"scores": validation.members[0][0].astype(np.float32), "labels": validation.labels}
        details = {"schema": asdict(validation.task.schema), "has_probabilities": self.has_probabilities}
        arrays["row_names"] = np.frombuffer("\0".join(self.row_names).encode(errors="replace"), np.uint8)
        write_arrays(path, arrays | pack_correctness(validation), **details)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, details = read_arrays(path)
        task, scores = create_task(Schema(**details["schema"])), arrays["scores"].astype(float)
        validation = ValidationPredictions(task, arrays["labels"], [(scores, task.decide(scores, None))])
        row_names = np.array(arrays["row_names"].tobytes().decode().split("\0"))
        return cls(validation, row_names, details["has_probabilities"])


def read_user_predictions(
    metric: str | None,
    ids: ArrayLike | None,
    labels: ArrayLike | None,
    groups: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    keys: np.ndarray | None = None,
    **forms: ArrayLike | None,
) -> UserPredictions:
    """Return the rows of one call of `run.score`. `keys` are hashes that identify the rows in place of `ids`."""
    passed_forms = {form: values for form, values in forms.items() if values is not None}
    if len(passed_forms) != 1:
        raise StopwellError(f"give exactly one of {', '.join(f'{form}=' for form in FORMS)}.")
    ((form, values),) = passed_forms.items()
    task, label_array, scores = _read_scores(form, _to_array(form, values), labels, classes, metric)
    row_names = np.arange(len(scores)).astype(str)
    if ids is not None:
        row_names = np.array(format_names(_to_array("ids", ids, len(scores))))
        keys = hashing.hash_strings(row_names)
        if (is_repeated := keys != hashing.deduplicate_hashes(keys)).any():
            raise StopwellError(
                f"the id {str(row_names[is_repeated.argmax()])!r} names two rows. "
                "Rows that belong together can share one of groups=."
            )
    validation = ValidationPredictions(task, label_array, [(scores, task.decide(scores, None))])
    if groups is not None:
        validation = replace(
            validation, groups=hashing.hash_strings(format_names(_to_array("groups", groups, len(scores))))
        )
    if keys is None:
        order = np.argsort(label_array, kind="stable")
    else:
        order = np.lexsort([label_array, keys])
        unique_keys = np.empty_like(keys)
        unique_keys[order] = hashing.deduplicate_hashes(keys[order])
        validation = replace(validation, keys=unique_keys)
    return UserPredictions(validation.take(order), row_names[order], form != "predictions" or not task.schema.classes)


def read_stopper_predictions(
    scored: PerRowValidation, temperature: float, metric: str | None
) -> UserPredictions | None:
    """Return the rows of a stopper's validation pass, or None if they cannot give `metric`."""
    keys = scored.keys
    if isinstance(scored, RegressionValidation) and metric in (None, *TASKS["regression"].METRICS) and metric != "loss":
        # A metric keeps labels that are whole numbers from being read as classes.
        return read_user_predictions(metric or "rmse", None, scored.labels, predictions=scored.predictions)
    is_class_metric = metric in (None, *TASKS["classification"].METRICS) and (
        scored.is_plain_cross_entropy or metric != "loss"
    )
    if scored.logits is not None and len(scored.logits) == len(scored.losses) and is_class_metric:
        logits = np.asarray(scored.logits) / temperature
        classes = np.arange(max(2, logits.shape[1]))  # The loss indexes the logits by the labels.
        return read_user_predictions(metric, None, scored.labels, classes=classes, keys=keys, logits=logits)
    if metric in (None, *LossOnlyTask.METRICS) and len(scored.losses) > 1:
        return read_user_predictions(metric, None, None, keys=keys, losses=scored.losses)
    return None


def _to_array(name: str, values: Any, row_count: int | None = None) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    array = np.asarray(values if hasattr(values, "__array__") else list(values))
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if not array.ndim or len(array) < 2 or len(array) != (row_count or len(array)):
        raise StopwellError(
            f"{name} must have an entry for each of {row_count or 'two or more'} rows, not the shape {array.shape}."
        )
    return array


def _to_numbers(name: str, values: np.ndarray, max_ndim: int = 1) -> np.ndarray:
    try:
        numbers = values.astype(float)
    except ValueError, TypeError:
        raise StopwellError(f"{name} must be numbers, not {values.dtype}.") from None
    if numbers.ndim > max_ndim:
        raise StopwellError(f"{name} has the shape {numbers.shape}. For several targets, give losses= instead.")
    is_finite = np.isfinite(numbers).reshape(len(numbers), -1).all(axis=1)
    if not is_finite.all():
        raise StopwellError(f"{name} is not finite in row {is_finite.argmin() + 1}.")
    return numbers


def _create_task(name: str, metric: str | None, classes: list[str] | None = None) -> Task:
    choices = (TASKS | {"losses": LossOnlyTask})[name].METRICS
    if metric not in (None, *choices):
        raise StopwellError(format_unknown_choice(f"metric for {name}", metric, choices))
    default_metric = {"classification": "accuracy", "regression": "rmse"}.get(name, "loss")
    positive = classes[1] if classes in (["0", "1"], ["False", "True"]) and classes else None
    return create_task(Schema(name, metric=metric or default_metric, classes=classes or [], positive=positive))


def _index_labels(names: list[str], classes: list[str]) -> np.ndarray:
    indices = {name: index for index, name in enumerate(classes)}
    if unknown_names := sorted({*names} - indices.keys()):
        raise StopwellError(f"the labels {format_list(unknown_names)} are not among classes={format_list(classes)}.")
    return np.array([indices[name] for name in names])


def _read_scores(
    form: str, values: np.ndarray, labels: ArrayLike | None, classes: ArrayLike | None, metric: str | None
) -> tuple[Task, np.ndarray, np.ndarray]:
    """Return the task, its labels and its scores."""
    if form == "losses":
        return _create_task("losses", metric), np.zeros(len(values)), _to_numbers(form, values)[:, None]
    if labels is None:
        raise StopwellError(f"{form} need their labels. Without labels, give each row's loss as losses=.")
    label_array = _to_array("labels", labels, len(values))
    class_names = None if classes is None else format_names(np.asarray(classes))
    if form == "predictions":
        return _read_decisions(values, label_array, class_names, metric)

    scores = _to_numbers(form, values, max_ndim=2)
    if form == "probabilities":
        scores = np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores
        if scores.min() < 0 or not np.allclose(scores.sum(axis=1), 1, atol=0.02):
            raise StopwellError("a row's probabilities must be positive and add up to 1. Are they logits?")
        scores = np.log(scores + MIN_PROBABILITY)
    scores = np.column_stack([0 * scores, scores]) if scores.ndim == 1 else scores
    if label_array.ndim > 1:
        if label_array.shape != scores.shape or (label_array.sum(axis=1) != 1).any():
            raise StopwellError("a row can have one class. For several labels to a row, give losses= instead.")
        class_names = class_names or [str(index) for index in range(scores.shape[1])]
        label_array = np.array(class_names)[label_array.argmax(axis=1) % len(class_names)]
    class_names = class_names or infer_column_classes(label_array, scores)
    if len(class_names) != scores.shape[1]:
        raise StopwellError(f"classes= names {len(class_names)} classes, but {form} has {scores.shape[1]} columns.")
    task = _create_task("classification", metric, class_names)
    return task, _index_labels(format_names(label_array), class_names), scores


def _read_decisions(
    predictions: np.ndarray, labels: np.ndarray, classes: list[str] | None, metric: str | None
) -> tuple[Task, np.ndarray, np.ndarray]:
    if labels.ndim > 1 or predictions.ndim > 1:
        is_classification = False
    elif metric not in (None, "loss"):
        is_classification = metric in TASKS["classification"].METRICS
    else:
        is_classification = classes is not None or are_classes(labels, predictions)
    if not is_classification:
        scores = _to_numbers("predictions", predictions)[:, None]
        return _create_task("regression", metric), _to_numbers("labels", labels), scores
    if get_metric(metric or "").needs_probabilities or (predictions.dtype.kind == "f" and (predictions % 1).any()):
        raise StopwellError(f"for {metric}, give classes as predictions=, or give probabilities= or logits=.")
    values = np.append(labels, predictions)
    if labels.dtype != predictions.dtype:
        values = np.array(format_names(labels) + format_names(predictions))
    classes = classes or format_names(np.unique(values))
    if len(labels) * len(classes) > MAX_ONE_HOT_CELLS:
        raise StopwellError(
            f"{len(labels):,} rows of {len(classes):,} classes exceed the limit of {MAX_ONE_HOT_CELLS:,} scores. "
            "Give each row's error as losses=."
        )
    indices = _index_labels(format_names(values), classes)
    one_hot = (indices[len(labels) :, None] == np.arange(len(classes))).astype(np.float32)
    return _create_task("classification", metric, classes), indices[: len(labels)], one_hot
