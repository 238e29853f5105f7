"""Sentences about one run: how good it is, which weights ship, and how each of its members stopped."""

from dataclasses import replace

from stopwell.evaluation.intervals import clip_interval
from stopwell.metrics.formatting import format_metric
from stopwell.records.results import ExperimentResult
from stopwell.records.run import BEFORE_COOLDOWN, BEFORE_REFIT
from stopwell.reporting.history import describe_shipped_weights, describe_stop, get_rollback_span
from stopwell.reporting.leaderboard import Leaderboard, format_level, get_scored_stages
from stopwell.reporting.run_data import RunData
from stopwell.reporting.score_tables import CLASS_METRICS, describe_averaging, get_target_metric, score_valid_targets

MAX_LISTED_TARGETS = 6


def describe_score(leaderboard: Leaderboard, result: ExperimentResult) -> str:
    """Return the validation score of `result`, with its interval, its rows and what a constant prediction scores."""
    metric = leaderboard.metric
    score = leaderboard.get_score(result)
    if score is None:
        return ""
    pairing = leaderboard.get_pairing(result)
    if pairing is None:
        return f"The validation {metric} that it logged is {format_metric(metric, score)}."
    sentence = f"Its {metric} is {format_metric(metric, score)}"
    if estimate := leaderboard.estimate_score(result, metric):
        low, high = (format_metric(metric, bound) for bound in clip_interval(estimate, metric))
        sentence += f" ({format_level(estimate)} interval {low} to {high})"
    sentence += f" on {pairing.rows:,} validation rows"
    if result.script and result.metrics.seeds > 1:
        sentence += f", as the mean of {result.metrics.seeds} seeds"
    evidence = pairing.metrics.get(metric)
    if evidence and evidence.constant_score is not None:
        constant_score = 0 if abs(evidence.constant_score) < 1e-9 * abs(score) else evidence.constant_score  # as of R²
        sentence += f", where a constant prediction has {format_metric(metric, constant_score)}"
    return f"{sentence}."


def describe_target_scores(run: RunData, out_of_fold: bool) -> str:
    scores = score_valid_targets(run, out_of_fold)
    if not scores:
        return ""
    metric = get_target_metric(run.result)
    metric = metric if all(metric in values for values in scores.values()) else "rmse"
    listed = [f"{target} {format_metric(metric, values[metric])}" for target, values in scores.items()]
    if len(listed) > MAX_LISTED_TARGETS:
        listed[MAX_LISTED_TARGETS:] = [f"and {len(listed) - MAX_LISTED_TARGETS:,} more"]
    return f"By target, the valid {metric} of {run.name} is: {'; '.join(listed)}."


def describe_performance(leaderboard: Leaderboard, run: RunData) -> str:
    """Return the score of `run`, and what it means in the target's units."""
    sentences = [describe_score(leaderboard, run.result), describe_target_scores(run, leaderboard.ranking.out_of_fold)]
    if rows := run.rows:
        # A script's target has no name.
        task = (
            replace(rows.task, schema=replace(rows.task.schema, target="prediction"))
            if run.result.script
            else rows.task
        )
        if plain_sentences := task.describe_performance(rows.decisions, rows.labels):
            sentences.append(plain_sentences if rows.is_complete else f"On the {rows.description}: {plain_sentences}")
        if rows.predictions.weights is not None:
            sentences.append(f"The {leaderboard.metric} counts each row by its weight, and the other figures do not.")
    if leaderboard.metric in CLASS_METRICS:
        sentences.append(describe_averaging(run.result))
    return " ".join(filter(None, sentences))


def _describe_refits(run: RunData) -> str:
    if not run.record:
        return "What ships is a refit on all train and valid rows."
    refits = run.record.refits
    lengths = ", ".join(f"{refit.epochs:.4g}" for refit in refits)
    subject = "a refit," if len(refits) == 1 else f"the averaged prediction of {len(refits)} refits, one for each seed,"
    unit = run.history.unit.name if lengths == "1" else f"{run.history.unit.name}s"
    return f"What ships is {subject} trained on all {refits[0].rows or 0:,} train and valid rows for {lengths} {unit}."


def _describe_members(run: RunData) -> str:
    history = run.history
    metrics = run.result.metrics
    if len(history.members) == 1:
        if not history.outcomes:
            return ""
        subject = "The stopper left in the model" if run.result.script else "What ships is"
        return f"{subject} {describe_shipped_weights(history.outcomes[0], history.unit)}."
    sentences = []
    if not run.result.script:
        units = ["seed"] if metrics.seeds > 1 else []
        units += ["fold"] if metrics.folds else []
        member_count = metrics.seeds * (metrics.folds or 1)
        sentences.append(
            f"What ships is the averaged prediction of {member_count} models, one per {' and '.join(units)}."
        )
    if rollback_count := sum(map(bool, map(get_rollback_span, history.outcomes))):
        members = f"the {len(history.members)} seeds" if run.result.script else "them"
        sentences.append(
            f"In {rollback_count} of {members}, training went back to an earlier check before its cooldown."
        )
    return " ".join(sentences)


def describe_shipped_model(run: RunData) -> str:
    """Return which weights make the predictions of `run`, and which its validation scores are of if others."""
    metrics = run.result.metrics
    stages = get_scored_stages(run.result)
    if metrics.weights:
        weights = ", ".join(f"{name} {weight:.2f}" for name, weight in metrics.weights.items() if weight)
        sentences = [f"What ships is a blend with the weights {weights}."]
        if dropped := [name for name, weight in metrics.weights.items() if not weight]:
            sentences.append(f"It drops {', '.join(dropped)}.")
        sentences.append("Each validation row is scored under blend weights that were fitted without it.")
        if stages:
            sentences.append("A part that went on to train on the validation rows is scored as it was before that.")
        return " ".join(sentences)
    if BEFORE_REFIT in stages:
        return f"{_describe_refits(run)} The validation scores and curves are of the training that found that length."
    sentences = [_describe_members(run)]
    if BEFORE_COOLDOWN in stages and len(run.history.members) == 1 and run.history.outcomes:
        scored_position = run.history.unit.format_position(run.history.outcomes[0].best_epoch)
        sentences.append(f"The validation scores are from {scored_position}, before it trained on those rows.")
    elif BEFORE_COOLDOWN in stages:
        sentences.append("The validation scores are from before any cooldown on train + validation.")
    return " ".join(filter(None, sentences))


def describe_variation(run: RunData) -> str:
    """Return how the score of `run` varies between its seeds and its folds."""
    metrics = run.result.metrics
    metric = run.result.metric
    sentences = []
    if metrics.seeds > 1 and metric in metrics.spread.get("valid", {}):
        rows = "out-of-fold" if metrics.folds else "valid"
        mean = format_metric(metric, metrics.valid[metric])
        sentences.append(
            f"Taken alone, its {metrics.seeds} seeds have a mean {rows} {metric} of {mean} "
            f"and a standard deviation of {format_metric(metric, metrics.spread['valid'][metric])}."
        )
    if metric in metrics.fold_spread:
        deviation = format_metric(metric, metrics.fold_spread[metric])
        sentences.append(f"Between its {metrics.folds} folds, {metric} has a standard deviation of {deviation}.")
    return " ".join(sentences)


def list_member_stops(run: RunData) -> list[str]:
    """Return a line for each member: why it stopped and, for one of a script's seeds, its score."""
    script = run.result.script
    metric = run.result.metric
    seed_scores = [metrics.valid.get(metric) for metrics in script.seeds.values()] if script else []
    lines = []
    for index, member in enumerate(run.history.members):
        sentences = [describe_stop(member.outcome, run.history.unit)] if member.outcome else []
        if len(seed_scores) > 1 and seed_scores[index] is not None:
            sentences.insert(0, f"valid {metric} {format_metric(metric, seed_scores[index])}.")
        if sentences:
            lines.append(" ".join([f"{member.label.capitalize()}:", *sentences] if member.label else sentences))
    return lines
