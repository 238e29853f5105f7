"""What the reader of a report should know before trusting a model."""

import numpy as np

from stopwell.comparison.verdicts import BETTER
from stopwell.core.text import format_count, format_list
from stopwell.evaluation.intervals import estimate_from_jackknife
from stopwell.features.profile import detect_drift
from stopwell.metrics.formatting import format_metric
from stopwell.metrics.registry import get_loss_sign
from stopwell.records.pairing import MetricEvidence
from stopwell.records.run import Record, get_part_directory
from stopwell.records.scripts import ScriptRecord, list_script_runs
from stopwell.records.study_paths import StudyPaths
from stopwell.reporting.leaderboard import Leaderboard
from stopwell.reporting.run_data import DatasetRows, RunData, ScoredRows
from stopwell.reporting.score_tables import count_classes, describe_committed_confusion
from stopwell.tasks.loss_only import LossOnlyTask

MAX_DRIFTED_COLUMNS = 3
MAX_DRIFT_ROWS = 5000
TEST_GAP_STANDARD_ERRORS = 4
TIME_LIMIT_HINT = "Raise `time_limit` and run `dvc repro`."


def _compute_gain(evidence: MetricEvidence, score: float) -> float:
    """Return how much better `score` is than a constant prediction's, or NaN where that is unknown."""
    if evidence.constant_score is None:
        return np.nan
    gain = get_loss_sign(evidence.mode) * (evidence.constant_score - score)
    return gain if abs(gain) > 1e-5 * abs(score) else 0  # The two are stored with different rounding.


def _has_paired_gain(rows: ScoredRows) -> bool:
    """Return whether the loss is significantly below a constant prediction's, row by row."""
    task = rows.task
    constants = [task.predict_baseline(rows.labels)]
    if not task.classes:  # The median is the better constant under an absolute or a logarithmic error.
        constants.append(np.broadcast_to(np.nanmedian(rows.labels, axis=0), constants[0].shape))
    blocks = rows.predictions.block_ids
    weights = np.ones(len(blocks)) if rows.predictions.weights is None else rows.predictions.weights
    for constant in constants:
        gains = weights * (
            task.compute_row_losses(constant, rows.labels) - task.compute_row_losses(rows.scores, rows.labels)
        )
        jackknife_gains, jackknife_weights = (
            values.sum() - np.append(0, np.bincount(blocks, values)) for values in (gains, weights)
        )
        with np.errstate(all="ignore"):
            gain = estimate_from_jackknife(jackknife_gains / jackknife_weights, "loss", len(blocks))
        if gain is None or gain.value <= 0 or not gain.is_significant:
            return False
    return True


def _warn_of_no_gain(leaderboard: Leaderboard, run: RunData) -> str | None:
    """Return a warning if `run` is, or does no better than, a prediction that ignores the inputs."""
    pairing = leaderboard.get_pairing(run.result)
    rows = None if run.rows and isinstance(run.rows.task, LossOnlyTask) else run.rows
    if rows and np.allclose(rows.scores, rows.scores[0], rtol=1e-6, atol=0):
        return f"{run.name} makes the same prediction for all {len(rows.labels):,} {rows.description}."
    if pairing is None:
        return None
    gains = {}
    for metric in (leaderboard.metric, "loss", "auc"):
        estimate = leaderboard.estimate_score(run.result, metric)
        if estimate and pairing.metrics[metric].constant_score is not None:
            gains[metric] = (_compute_gain(pairing.metrics[metric], estimate.value), estimate.half_width)
    has_paired_test = rows is not None and rows.has_probabilities
    has_gain = any(gain > half_width for gain, half_width in gains.values())
    if (gains or has_paired_test) and not (has_gain or (rows and has_paired_test and _has_paired_gain(rows))):
        return f"{run.name} is not significantly better than a constant prediction that ignores the inputs."
    if leaderboard.metric not in gains:
        return None
    evidence = pairing.metrics[leaderboard.metric]
    constant = (
        f"no better than the {format_metric(leaderboard.metric, evidence.constant_score)} of a constant prediction"
    )
    if gains[leaderboard.metric][0] <= 0:
        score = format_metric(leaderboard.metric, leaderboard.get_score(run.result))
        return f"The {leaderboard.metric} of {run.name}, {score}, is {constant}."
    if seed_count := sum(_compute_gain(evidence, seed.score) <= 0 for seed in evidence.seeds):
        return f"In {seed_count} of the {len(evidence.seeds)} seeds of {run.name}, {leaderboard.metric} is {constant}."
    return None


def _warn_of_unlearned_targets(leaderboard: Leaderboard) -> list[str]:
    pairing = leaderboard.get_pairing(leaderboard.chosen)
    if pairing is None or pairing.meaning.get("task") == "multilabel":
        return []
    targets = []
    for target, by_metric in pairing.targets.items():
        evidence = by_metric.get(leaderboard.metric) or by_metric["rmse"]
        if _compute_gain(evidence, float(np.mean([seed.score for seed in evidence.seeds]))) <= 0:
            targets.append(target)
    if not targets:
        return []
    return [f"For {format_list(targets)}, {leaderboard.chosen.name} does no better than a constant prediction."]


def _warn_of_unpredicted_classes(run: RunData) -> list[str]:
    counted = count_classes(run)
    if counted is None:
        return []
    names, (_, actual, predicted) = counted
    unpredicted = [names[index] for index in np.flatnonzero((actual > 0) & (predicted == 0))]
    rows = run.rows.description if run.rows else f"rows {describe_committed_confusion(run.result)}"
    noun = "class" if len(unpredicted) == 1 else "classes"
    return [f"On the {rows}, {run.name} never predicts the {noun} {format_list(unpredicted)}."] if unpredicted else []


def _warn_of_budget(run: RunData) -> list[str]:
    """A cooldown's last check is kept if it is merely within noise of the best, and that shows no gain."""
    count = sum(
        outcome.stop_reason.startswith("max_")
        and outcome.best_epoch == outcome.stopped_epoch
        and outcome.selection != "within_noise"
        and (len(member.points) > 1 or outcome.stopped_epoch != 1)  # A model that fits in one call has no budget.
        for member in run.history.members
        if (outcome := member.outcome)
    )
    if not count:
        return []
    member_count = len(run.history.members)
    members = f", in {count} of its {member_count} members" if member_count > 1 else ""
    return [f"The budget ended {run.name} at the check that it kept{members}, so a larger budget may do better."]


def _warn_of_time_limit(runs: dict[str, RunData]) -> list[str]:
    names = []
    for name, run in runs.items():
        if not run.result.metrics.is_cut_short:
            continue
        members = run.record.members + run.record.refits if run.record else []
        cut_count = sum(member.is_cut_short for member in members)
        names.append(f"{name} ({cut_count} of its {len(members)} members)" if len(members) > 1 else name)
    return [f"The time limit cut short the training of {format_list(names)}. {TIME_LIMIT_HINT}"] if names else []


def _warn_of_test_gap(leaderboard: Leaderboard, dataset: DatasetRows | None) -> list[str]:
    """Without `dataset`, the test rows are taken to be as many as the validation rows."""
    chosen = leaderboard.chosen
    metric = leaderboard.metric
    test_score = chosen.metrics.get_submitted_metrics("test").get(metric)
    estimate = leaderboard.estimate_score(chosen, metric)
    pairing = leaderboard.get_pairing(chosen)
    if test_score is None or estimate is None or pairing is None:
        return []
    row_ratio = pairing.rows / max(1, dataset.test.labeled_mask.sum()) if dataset else 1
    standard_error = estimate.half_width / 2 * (1 + row_ratio) ** 0.5
    if chosen.sign * (test_score - estimate.value) <= TEST_GAP_STANDARD_ERRORS * standard_error:
        return []
    return [
        f"The test {metric} of {chosen.name}, {format_metric(metric, test_score)}, is far worse than its "
        f"{format_metric(metric, estimate.value)} on validation. "
        "The test rows may differ, or validation may be optimistic."
    ]


def _warn_of_drift(run: RunData, dataset: DatasetRows | None, paths: StudyPaths) -> list[str]:
    if run.record is None or run.rows is None or dataset is None:
        return []
    parts = [
        Record.load(get_part_directory(paths.find_model_directory(run.name), name))
        for name in list(run.record.weights)[:1]
    ]
    test = dataset.test
    sample = test.inputs.iloc[:: len(test) // MAX_DRIFT_ROWS + 1]
    drifts = detect_drift((parts or [run.record])[0].profile, sample, test.schema.columns)
    warnings = [f"In the test rows, {sentence}" for sentence in drifts[:MAX_DRIFTED_COLUMNS]]
    if omitted_count := len(drifts[MAX_DRIFTED_COLUMNS:]):
        warnings.append(f"They differ in {format_count(omitted_count, 'more column')}, which `stopwell predict` names.")
    return warnings


def _warn_of_script(run: RunData, paths: StudyPaths) -> list[str]:
    warnings = []
    if not run.result.pairing:
        warnings.append(f"{run.name} scored no validation rows, so it gets no verdict. Call run.score().")
    for directory in list_script_runs(paths, run.name)[-1:]:
        state = ScriptRecord.load(directory).state
        if state in ("failed", "interrupted"):
            ending = "failed" if state == "failed" else "was interrupted"
            warnings.append(f"The latest run of {run.name} here {ending}, so these results are of another run.")
    return warnings


def list_warnings(
    leaderboard: Leaderboard, runs: dict[str, RunData], dataset: DatasetRows | None, paths: StudyPaths
) -> list[str]:
    """Return the warnings about the results on `leaderboard`, whose data is in `runs` by name."""
    chosen = runs[leaderboard.chosen.name]
    warnings = list(filter(None, (_warn_of_no_gain(leaderboard, run) for run in runs.values())))
    warnings += _warn_of_unlearned_targets(leaderboard)
    warnings += _warn_of_unpredicted_classes(chosen)
    warnings += [
        f"{name} is significantly better than {chosen.name}."
        for name, comparison in leaderboard.comparisons.items()
        if comparison.verdict == BETTER
    ]
    if diverged := [name for name, run in runs.items() if "diverged" in (run.result.metrics.stop_reason or "")]:
        warnings.append(f"Training diverged in {format_list(diverged)}. Try a lower learning rate.")
    parts = [runs[name] for name, weight in chosen.result.metrics.weights.items() if weight and name in runs]
    for run in (chosen, *parts):
        warnings += _warn_of_budget(run)
    warnings += _warn_of_time_limit(runs)
    warnings += _warn_of_test_gap(leaderboard, dataset)
    warnings += _warn_of_drift(chosen, dataset, paths)
    for run in runs.values():
        if run.result.script:
            warnings += _warn_of_script(run, paths)
    return warnings
