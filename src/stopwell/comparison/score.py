"""`stopwell score`: stored models on new labelled rows, with intervals and, for two, the paired verdict."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from tabulate import tabulate

from stopwell.comparison.messages import describe_findings
from stopwell.comparison.verdicts import ComparisonOptions, compare_results
from stopwell.core import user_code
from stopwell.core.errors import StopwellError, format_unknown_choice, prefix_errors
from stopwell.core.names import match_names
from stopwell.core.text import replace_control_characters
from stopwell.data.columns.image import make_image_table
from stopwell.data.inputs import read_labeled_inputs
from stopwell.data.labels import LabelColumn, read_weights
from stopwell.data.modalities import get_modality
from stopwell.data.parsing import to_stripped_strings
from stopwell.data.settings import ReadOptions
from stopwell.evaluation.evidence import build_pairing
from stopwell.evaluation.intervals import clip_interval, estimate_from_jackknife
from stopwell.evaluation.results import format_estimate
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.features.images import ImageFeatures
from stopwell.inference.model import Model
from stopwell.inference.predict import load_model
from stopwell.metrics.formatting import format_metric
from stopwell.metrics.registry import get_metric, resolve_metric_alias
from stopwell.records.run import require_model_directory
from stopwell.records.study_paths import StudyPaths
from stopwell.training.training_index import TrainingIndex, hash_inputs, load_training_index


def _choose_metric(model: Model, index: TrainingIndex | None, requested: str | None) -> str:
    """Return `requested`, or else the study's metric. The schema holds only the one that training went by."""
    if requested and resolve_metric_alias(requested) not in model.task.METRICS:
        raise StopwellError(format_unknown_choice("metric", requested, model.task.METRICS))
    if requested and get_metric(resolve_metric_alias(requested)).needs_history:
        raise StopwellError(f"{requested} scores only a study's own rows. Choose another metric, such as wape.")
    if requested:
        return resolve_metric_alias(requested)
    metric = index.metric if index and index.metric in model.task.METRICS else model.schema.metric
    return "mae" if get_metric(metric).needs_history else metric


@dataclass(frozen=True)
class _ScoredFile:
    predictions: ValidationPredictions
    """Of the labelled rows, keyed by their index in the file."""
    seen_keys: np.ndarray
    """Of the rows that the model was trained or stopped on."""
    notes: list[str]
    drift_messages: list[str]


@dataclass(frozen=True)
class NewRowPredictions:
    sides: list[ValidationPredictions]
    """Each model's predictions for the same labelled rows."""
    are_unseen: bool
    """Whether no model was trained or stopped on those rows. Otherwise the file has fewer than two such rows."""
    notes: list[str]
    """On the rows that were left out, and on how labels were read."""
    drift_messages: list[str]


class MetricScore(NamedTuple):
    value: float
    interval: tuple[float, float] | None


def _parse_inputs(model: Model, inputs: pd.DataFrame) -> pd.DataFrame:
    """Return `inputs` as the splits store them. An encoder's features would read an image's file, not its pixels."""
    if get_modality(model.schema).is_visual:
        return make_image_table(ImageFeatures(model.task, tuple(model.schema.image_shape)).transform(inputs))
    return model.parse_inputs(inputs)


def _predict_file(
    model: Model,
    index: TrainingIndex | None,
    file: Path,
    labels_file: Path | None,
    read_options: ReadOptions,
    image_directory: Path | None,
) -> _ScoredFile:
    dataset = model.record.dataset
    labeled = read_labeled_inputs(file, labels_file, model.schema, read_options, image_directory)
    table = labeled.table

    def find_role_column(role: str) -> pd.Series | None:
        matches = match_names(filter(None, [dataset.get(role)]), table.columns)
        return next((table[name] for name in matches.values()), None)

    with prefix_errors(file):
        column = LabelColumn.from_table(
            table, labeled.targets, labeled.value_format, dataset.get("label_map"), False, dataset.get("order", ())
        )
        labels, notes = model.task.read_labels(column)
        labeled_indices = np.flatnonzero(model.task.get_labeled_mask(labels))
        if len(labeled_indices) < 2:
            raise StopwellError("it needs two labelled rows or more.")
        weights = None
        if (weight_column := find_role_column("weight")) is not None:
            weights = read_weights(weight_column.iloc[labeled_indices], labeled.value_format)
        scores = model.predict_scores(labeled.inputs)
        drift_messages = model.drift(labeled.inputs)
        seen_keys = np.zeros(0, int)
        if index is None:
            notes.append(f"{model.folder} holds no record of its training rows, so every row is taken to be new.")
        else:
            row_hashes = hash_inputs(_parse_inputs(model, labeled.inputs), model.schema)
            seen_keys = np.flatnonzero(np.isin(row_hashes, index.row_hashes))
    if len(labeled_indices) < len(labels):
        notes.append(f"Rows without a label, left out: {len(labels) - len(labeled_indices):,}.")
    group_column = find_role_column("group")
    groups = None if group_column is None else pd.factorize(to_stripped_strings(group_column))[0]
    predictions = ValidationPredictions(
        model.task, labels, [(scores, model.decide(scores))], np.arange(len(labels)), groups
    )
    return _ScoredFile(replace(predictions.take(labeled_indices), weights=weights), seen_keys, notes, drift_messages)


def estimate_metrics(predictions: ValidationPredictions, has_intervals: bool) -> dict[str, MetricScore]:
    """Return each metric that these rows define, the main one first."""
    task = predictions.task
    # A regression's loss is on the model's own scale, which says little, and the AUC of many classes is slow.
    omitted_metric = {0: "loss", 2: None}.get(len(task.classes), "auc")
    scores = {}
    for metric in dict.fromkeys([task.schema.metric, *(name for name in task.METRICS if name != omitted_metric)]):
        if get_metric(metric).needs_history:
            continue
        rows = replace(predictions, task=task.replace_metric(metric))
        name = rows.task.schema.metric_name
        jackknife = rows.compute_jackknife(rows.members[0])
        if not np.isfinite(jackknife[0]):
            continue
        estimate = estimate_from_jackknife(jackknife, name, len(rows))
        interval = clip_interval(estimate, name) if estimate and has_intervals else None
        scores[name] = MetricScore(float(jackknife[0]), interval)
    return scores


def _format_score(metric: str, score: MetricScore) -> str:
    text = format_metric(metric, score.value)
    if score.interval is None:
        return text
    low, high = score.interval
    return f"{text} ({format_metric(metric, low)} to {format_metric(metric, high)})"


def _describe_comparison(sources: list[str], sides: list[ValidationPredictions]) -> str:
    before, after = map(build_pairing, sides)
    # These two models are in question, on rows that neither has stopped on, so seeds add no variance.
    comparison = compare_results(before, after, ComparisonOptions(has_run_variance=False))
    sentence = f"Against {sources[0]}, {sources[1]} is {comparison.verdict}"
    if comparison.estimate:
        sentence += f": {comparison.metric} {format_estimate(comparison.metric, comparison.estimate)}"
    return " ".join([f"{sentence}.", *comparison.remarks, *describe_findings(comparison, after)])


def predict_new_rows(
    models: list[Model],
    file: Path,
    labels_file: Path | None,
    read_options: ReadOptions,
    metric: str | None,
    image_directory: Path | None,
) -> NewRowPredictions:
    """Return the predictions of one or two `models` for those labelled rows of `file` that are new to them."""
    if not models[-1].task.is_comparable_to(models[0].task):
        raise StopwellError(f"one predicts {' and the other '.join(model.task.description for model in models)}.")
    indexes = [load_training_index(model.folder, model.record) for model in models]
    metric = _choose_metric(models[-1], indexes[-1], metric)
    files = [
        _predict_file(model, index, file, labels_file, read_options, image_directory)
        for model, index in zip(models, indexes, strict=True)
    ]
    labeled_keys = np.intersect1d(np.asarray(files[0].predictions.keys), np.asarray(files[-1].predictions.keys))
    unseen_keys = np.setdiff1d(labeled_keys, np.concatenate([scored.seen_keys for scored in files]))
    has_unseen_rows = len(unseen_keys) > 1
    keys = unseen_keys if has_unseen_rows else labeled_keys
    sides = []
    for scored in files:
        rows = scored.predictions.take(np.flatnonzero(np.isin(np.asarray(scored.predictions.keys), keys)))
        sides.append(replace(rows, task=rows.task.replace_metric(metric)))

    notes = [note for scored in files for note in scored.notes]
    if len(keys) < len(labeled_keys):
        notes.append(f"Rows that a model was trained or stopped on, left out: {len(labeled_keys) - len(keys):,}.")
    drift_messages = [message for scored in files for message in scored.drift_messages]
    return NewRowPredictions(sides, has_unseen_rows, list(dict.fromkeys(notes)), list(dict.fromkeys(drift_messages)))


def score_models(
    sources: list[str],
    file: Path,
    labels_file: Path | None,
    read_options: ReadOptions,
    metric: str | None,
    paths: StudyPaths,
    image_directory: Path | None = None,
) -> str:
    """Return the scores of one or two models on those rows of `file` that are new to them, and the verdict on two."""
    user_code.make_importable(paths.custom_directory)
    models = [load_model(str(require_model_directory(source, paths)), read_options) for source in sources]
    predicted = predict_new_rows(models, file, labels_file, read_options, metric, image_directory)
    for message in predicted.drift_messages:
        print(replace_control_characters(f"warning: {file}: {message}"), file=sys.stderr)

    parts = ["\n".join(map(replace_control_characters, predicted.notes))] if predicted.notes else []
    row_count = len(predicted.sides[0])
    if predicted.are_unseen:
        parts.append(f"On {row_count:,} rows of {file}, with 95% intervals:")
    else:
        parts.append(
            f"On {row_count:,} rows of {file}. They were trained or stopped on, so these scores are optimistic, "
            "and get no interval or verdict:"
        )
    columns = [estimate_metrics(side, predicted.are_unseen) for side in predicted.sides]
    table_rows = [
        [name, *(_format_score(name, column[name]) if name in column else "" for column in columns)]
        for name in columns[-1]
    ]
    parts.append(tabulate(table_rows, ["", *sources], disable_numparse=True))
    if len(predicted.sides) == 2 and predicted.are_unseen:
        parts.append(_describe_comparison(sources, predicted.sides))
    return "\n\n".join(parts)
