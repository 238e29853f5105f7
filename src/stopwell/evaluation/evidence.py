"""Reduce validation predictions to the aggregates that pairing.json holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stopwell.evaluation.blocks import MAX_BLOCK_COUNT, get_row_hashes, partition_rows
from stopwell.evaluation.fingerprints import compute_fingerprints, compute_sketches
from stopwell.evaluation.validation_predictions import Prediction, ValidationPredictions
from stopwell.metrics.registry import get_metric, infer_direction
from stopwell.metrics.scoring import compute_metric_row_errors
from stopwell.metrics.weights import select_weights
from stopwell.records.pairing import MetricEvidence, Pairing, SeedEvidence

SCHEMA_FIELDS = ("task", "target", "label_type", "positive", "metric", "metric_mode", "metric_reads", "targets")
MAX_INFLUENCE_COUNT = 2048
"""Of one seed over all targets. With many targets there are fewer blocks, down to `MIN_BLOCK_COUNT`."""
MIN_BLOCK_COUNT = 12
RANDOM_BLOCK_COUNT = 32
MAX_JACKKNIFE_SCORES = 200_000
"""Above this, a block is large enough to be scored alone, which takes one pass over the rows and not one per block."""
MAX_SHIPPED_ROWS = 2000

type Scorer = Callable[[np.ndarray], dict[str, float]]
"""Some metrics of one prediction, as a function of the mask of the rows that count."""


@dataclass(frozen=True)
class RunDetails:
    """What is known of one seed beside its predictions."""

    check_deviations: dict[str, float] = field(default_factory=dict)
    shipped_scores: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Partitions:
    """Three ways to divide the same rows, each as an index for every row."""

    blocks: np.ndarray
    random_blocks: np.ndarray
    folds: np.ndarray | None
    weights: np.ndarray


def select_shipped_rows(row_count: int) -> np.ndarray:
    """Return the indices of the validation rows on which the shipped weights are scored."""
    return np.arange(row_count)[:: math.ceil(row_count / MAX_SHIPPED_ROWS)]


def combine_run_details(parts: Sequence[Pairing], weights: Sequence[float]) -> RunDetails:
    """Return the details of a blend. What ships is taken to score as the weighted mean of what its parts ship."""
    details = RunDetails()
    for metric in (name for name in parts[0].metrics if all(name in part.metrics for part in parts)):
        seeds_by_part = [part.metrics[metric].seeds for part in parts]
        variances = [np.mean([seed.check_deviation**2 for seed in seeds]) / len(seeds) for seeds in seeds_by_part]
        details.check_deviations[metric] = math.sqrt(np.square(weights) @ variances)
        if any(seeds[0].shipped_score is not None for seeds in seeds_by_part):
            scores = [
                [seed.score if seed.shipped_score is None else seed.shipped_score for seed in seeds]
                for seeds in seeds_by_part
            ]
            details.shipped_scores[metric] = float(np.dot(weights, [np.mean(part) for part in scores]))
    return details


def build_pairing(
    predictions: ValidationPredictions, details: Sequence[RunDetails] = (), has_probabilities: bool = True
) -> Pairing:
    """Return the evidence on every metric and target. `details` has an entry for each seed, or none."""
    task, schema = predictions.task, predictions.task.schema
    details = details or [RunDetails()] * len(predictions.members)
    max_block_count = np.clip(MAX_INFLUENCE_COUNT // max(1, len(schema.targets)), MIN_BLOCK_COUNT, MAX_BLOCK_COUNT)
    blocks, block_ids = partition_rows(predictions, int(max_block_count))
    random_block_ids = block_ids
    if blocks.by in ("group", "series", "time") or len(blocks.row_counts) < RANDOM_BLOCK_COUNT:
        random_block_ids = get_row_hashes(predictions).argsort().argsort() % RANDOM_BLOCK_COUNT
    partitions = _Partitions(
        block_ids,
        random_block_ids,
        None if predictions.folds is None else np.unique(predictions.folds, return_inverse=True)[1],
        np.ones(len(predictions)) if predictions.weights is None else predictions.weights,
    )
    with np.errstate(all="ignore"):
        metrics = _summarize_metrics(predictions, partitions, details)
        targets = _summarize_targets(predictions, partitions, details) if task.is_multi_output else {}
    return Pairing(
        metric=schema.metric_name,
        mode=schema.mode,
        positive=schema.positive,
        rows=len(predictions),
        fingerprints=compute_fingerprints(predictions),
        sketches=compute_sketches(predictions),
        classes=schema.classes,
        meaning={key: value for key in SCHEMA_FIELDS if (value := getattr(schema, key)) not in (None, [])},
        has_probabilities=has_probabilities,
        blocks=blocks,
        metrics={
            name: entry
            for name, entry in metrics.items()
            if has_probabilities or not get_metric(name).needs_probabilities
        },
        targets=targets,
    )


def _summarize_metrics(
    predictions: ValidationPredictions, partitions: _Partitions, details: Sequence[RunDetails]
) -> dict[str, MetricEvidence]:
    task, labels, weights = predictions.task, predictions.labels, predictions.weights
    main_metric = task.schema.metric_name
    is_large = predictions.members[0][0].size > MAX_JACKKNIFE_SCORES

    def make_main_scorer(prediction: Prediction) -> Scorer:
        compute_metric = task.make_metric_scorer(*prediction, labels, weights)
        return lambda mask: {main_metric: compute_metric(mask)}

    def make_other_scorer(prediction: Prediction) -> Scorer:
        scores, decisions = prediction

        def compute_metrics(mask: np.ndarray) -> dict[str, float]:
            values = task.compute_builtin_metrics(
                scores[mask], decisions[mask], labels[mask], set(), select_weights(weights, mask)
            )
            return {name: value for name, value in values.items() if name in task.METRICS and name != main_metric}

        return compute_metrics

    all_rows = np.ones(len(labels), bool)
    constants = [task.predict_baseline(labels)]
    if not task.classes:  # The median is the better constant under an absolute or a logarithmic error.
        constants.append(np.broadcast_to(np.nanmedian(labels, axis=0), constants[0].shape))
    evidence = {}
    for make_scorer, is_jackknife in ((make_main_scorer, True), (make_other_scorer, not is_large)):
        seeds = [_summarize_seed(make_scorer(member), partitions, is_jackknife) for member in predictions.members]
        constant_scores = [make_scorer((scores, task.decide(scores, None)))(all_rows) for scores in constants]
        for name in (name for name in seeds[0] if all(name in seed for seed in seeds)):
            mode = task.schema.mode if name == main_metric else infer_direction(name)
            candidates = [values[name] for values in constant_scores if math.isfinite(values.get(name, math.nan))]
            constant_score = (min if mode == "min" else max)(candidates, default=None)
            if task.schema.task == "losses":  # Without labels there is nothing to predict.
                constant_score = None
            entries = [_add_details(seed[name], name, run) for seed, run in zip(seeds, details, strict=True)]
            evidence[name] = MetricEvidence.model_validate(
                {"mode": mode, "constant_score": constant_score and _round(constant_score), "seeds": entries}
            )
    return evidence


def _summarize_targets(
    predictions: ValidationPredictions, partitions: _Partitions, details: Sequence[RunDetails]
) -> dict[str, dict[str, MetricEvidence]]:
    """Return each label's log loss, or each number's RMSE and its main metric."""
    task, labels = predictions.task, predictions.labels
    names = (
        ["loss"]
        if task.classes
        else [name for name in ("rmse", "mae", "rmsle") if name in ("rmse", task.schema.metric)]
    )
    constant = task.predict_baseline(labels)
    targets: dict[str, dict[str, MetricEvidence]] = {}
    for index, target in enumerate(task.schema.targets):
        is_labeled = labels[:, index] >= 0 if task.classes else np.isfinite(labels[:, index])
        target_partitions = replace(partitions, weights=partitions.weights * is_labeled)
        if not target_partitions.weights.any():
            continue
        for name in names:
            constant_errors = _compute_row_errors(name, constant[:, index], labels[:, index])
            constant_seed = _summarize_row_errors(name, constant_errors, target_partitions)
            seeds = []
            for scores, _ in predictions.members:
                errors = _compute_row_errors(name, scores[:, index], labels[:, index])
                seed = _summarize_row_errors(name, errors, target_partitions)
                if name == "loss":
                    # A rare label's loss varies mostly with how many rows have it, which the constant's does too.
                    gain = _summarize_row_errors(name, constant_errors - errors, target_partitions)
                    seed.standard_error = min(seed.standard_error, gain.standard_error)
                seeds.append(seed)
            entry = MetricEvidence(mode="min", constant_score=constant_seed.score, seeds=seeds)
            targets.setdefault(target, {})[name] = entry
    return targets


def _compute_row_errors(metric: str, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    if metric == "loss":
        return np.logaddexp(0, np.where(actual > 0, -predicted, predicted).astype(float))
    return np.nan_to_num(compute_metric_row_errors(metric, predicted, actual))


def _summarize_row_errors(metric: str, errors: np.ndarray, partitions: _Partitions) -> SeedEvidence:
    """Return the evidence on a metric that is the mean of `errors`, or the root of that mean."""
    fractions = partitions.weights / partitions.weights.sum()
    mean_error = float(errors @ fractions)
    row_influences = fractions * (errors - mean_error)
    score = math.sqrt(mean_error) if get_metric(metric).is_root_of_mean else mean_error
    return _make_seed_evidence(
        metric,
        score,
        np.bincount(partitions.blocks, row_influences),
        row_influences,
        np.zeros(0) if partitions.folds is None else np.bincount(partitions.folds, row_influences),
    )


def _summarize_seed(scorer: Scorer, partitions: _Partitions, is_jackknife: bool) -> dict[str, SeedEvidence]:
    """Return the evidence on each metric of `scorer` that these rows define."""
    scores = scorer(np.ones(len(partitions.weights), bool))

    def compute_influences(block_ids: np.ndarray | None) -> dict[str, np.ndarray]:
        if block_ids is None or not block_ids.any():
            return dict.fromkeys(scores, np.zeros(0 if block_ids is None else 1))
        fractions = np.bincount(block_ids, partitions.weights) / partitions.weights.sum()
        partial_scores = [scorer((block_ids == index) != is_jackknife) for index in range(len(fractions))]
        influences = {}
        for name, score in scores.items():
            power = 2 if get_metric(name).is_root_of_mean else 1
            changes = np.array([values.get(name, math.nan) for values in partial_scores]) ** power - score**power
            values = np.where(fractions > 0, changes * (fractions - 1 if is_jackknife else fractions), 0)
            influences[name] = values - fractions * values.sum()
        return influences

    block_influences = compute_influences(partitions.blocks)
    is_random = partitions.random_blocks is partitions.blocks
    random_influences = block_influences if is_random else compute_influences(partitions.random_blocks)
    fold_influences = compute_influences(partitions.folds)
    return {
        name: _make_seed_evidence(name, score, block_influences[name], random_influences[name], fold_influences[name])
        for name, score in scores.items()
        if np.isfinite([score, *random_influences[name]]).all()
    }


def _make_seed_evidence(
    metric: str, score: float, influences: np.ndarray, random_influences: np.ndarray, fold_influences: np.ndarray
) -> SeedEvidence:
    """Influences are left out where the metric is undefined without one block, as AUC is without a class."""
    standard_error = math.sqrt(len(random_influences) * random_influences.var(ddof=1))
    if get_metric(metric).is_root_of_mean and score:
        standard_error /= 2 * score
    return SeedEvidence(
        score=_round(score),
        standard_error=_round(standard_error, 3),
        influences=[_round(value, 4) for value in influences] if np.isfinite(influences).all() else [],
        fold_influences=[_round(value, 4) for value in fold_influences] if np.isfinite(fold_influences).all() else [],
    )


def _add_details(seed: SeedEvidence, metric: str, details: RunDetails) -> SeedEvidence:
    seed.check_deviation = _round(details.check_deviations.get(metric, 0), 3)
    if math.isfinite(details.shipped_scores.get(metric, math.nan)):
        seed.shipped_score = _round(details.shipped_scores[metric])
    return seed


def _round(value: float, digits: int = 8) -> float:
    return float(f"{value:.{digits}g}") + 0.0
