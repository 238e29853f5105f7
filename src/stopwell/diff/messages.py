"""What a review says, in plain text. The formatters only lay it out."""

import json
from collections import Counter

from stopwell.comparison.messages import describe_findings, describe_rows
from stopwell.comparison.verdicts import BETTER, INCONCLUSIVE, NOT_COMPARABLE, WITHIN_NOISE, WORSE
from stopwell.diff.review import NEW, NOT_RERUN, REMOVED, UNCHANGED, Change, Review
from stopwell.evaluation.correctness import PredictionFlips
from stopwell.evaluation.intervals import SIGNIFICANCE_LEVEL
from stopwell.evaluation.results import format_estimate
from stopwell.metrics.formatting import format_change, format_metric, get_change_unit
from stopwell.metrics.registry import get_metric
from stopwell.records.results import THRESHOLD_SENTENCE, ExperimentResult
from stopwell.records.run import VALID_SENTENCES
from stopwell.reporting.history import get_result_unit

ORDER = (WORSE, INCONCLUSIVE, BETTER, WITHIN_NOISE, NOT_COMPARABLE, NOT_RERUN, NEW, REMOVED, UNCHANGED)


def format_overall_verdict(review: Review) -> str:
    counts = Counter(change.verdict for change in review.changes)
    stale_count = sum(bool(change.stale) for change in review.changes if change.study in review.watched)
    tally = [f"{counts[name]} {name}" for name in ORDER if counts[name]]
    if stale_count:
        tally.append(f"{stale_count} stale")
    leads = (
        (counts[WORSE] and counts[BETTER], "Mixed"),
        (counts[WORSE], "Worse"),
        (stale_count, "Stale"),
        (counts[INCONCLUSIVE], "Inconclusive"),
        (counts[NOT_COMPARABLE], "Not comparable"),
        (counts[BETTER], "Better"),
        (counts[WITHIN_NOISE], "Within noise"),
        (counts[NEW] or counts[REMOVED], "Nothing to compare"),
        (True, "No change"),
    )
    lead = next(word for holds, word in leads if holds)
    return f"{lead}: {', '.join(tally)}, against {review.base} ({review.commit[:7]})."


def describe_submissions(review: Review) -> list[str]:
    """Return a line for each dataset whose submission has changed, and for an only dataset in any case."""
    changes = [change for change in review.changes if change.submits]
    lines = []
    for change in changes:
        if change.verdict == UNCHANGED and not change.is_renamed and len(changes) > 1:
            continue
        metric, before, after, difference = format_headline(change)
        label = f"Submitted for {change.submits}" if len(changes) > 1 else "Submitted"
        figures = f"; valid {metric} {before} → {after}, {difference}" if difference else ""
        lines.append(f"{label}: {change.name}, {change.verdict}{figures}.")
    return lines


def select_detailed_changes(review: Review) -> list[Change]:
    """Return the changes that get a section: the submitted models, and then the worst first."""
    changes = [
        change
        for change in review.changes
        if change.verdict in ORDER[: ORDER.index(NEW)] or (change.verdict == UNCHANGED and change.params)
    ]
    return sorted(changes, key=lambda change: (not change.submits, ORDER.index(change.verdict)))


def _format_score(result: ExperimentResult | None, split: str, metric: str) -> str:
    if result is None or metric not in getattr(result.metrics, split):
        return ""
    text = format_metric(metric, getattr(result.metrics, split)[metric])
    deviation = result.metrics.spread.get(split, {}).get(metric)
    return text if deviation is None else f"{text} ± {format_change(metric, deviation, '')}"


def format_headline(change: Change) -> list[str]:
    """Return the main metric's name, its values before and after, and the change with its interval."""
    result = change.after or change.before
    if result is None:
        return [""] * 4
    comparison = change.comparison
    metric = comparison.metric or result.metric
    scores = [_format_score(side, "valid", metric) for side in (change.before, change.after)]
    alignment = comparison.alignment
    if alignment and (alignment.is_time_shifted or alignment.after.row_count != _count_rows(change)):
        scores = [format_metric(metric, value) for value in comparison.scores]
    return [metric, *scores, format_estimate(metric, comparison.estimate) if comparison.estimate else ""]


def _count_rows(change: Change) -> int | None:
    """Return how many validation rows each side has in all, if they have equally many."""
    counts = {side.pairing.rows for side in (change.before, change.after) if side and side.pairing}
    return counts.pop() if len(counts) == 1 else None


def _format_param(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or "default"
    return json.dumps(value, ensure_ascii=False, default=str)


def build_change_table(change: Change) -> list[list[str]]:
    """Return rows of a name, its value before and its value after."""
    sides = (change.before, change.after)
    rows = [[key, *map(_format_param, values)] for key, values in change.params.items()]
    if change.verdict in (UNCHANGED, NOT_RERUN):
        return rows
    main_metric = format_headline(change)[0]
    for split in ("valid", "test"):
        names = dict.fromkeys(name for side in sides if side for name in getattr(side.metrics, split))
        for name in sorted(names, key=lambda name: name != main_metric):
            if name == main_metric or name not in ("precision", "recall"):
                rows.append([f"{split} {name}", *(_format_score(side, split, name) for side in sides)])
    if all(side.metrics.stop_reason for side in sides if side):
        return [*rows, ["stopped", *map(_format_stop, sides)], ["scored at", *map(_format_best_epoch, sides)]]
    # A blend, or a script without a stopper.
    side_weights = [side.metrics.weights if side else {} for side in sides]
    for part in dict.fromkeys(name for weights in side_weights for name in weights):
        rows.append(
            [f"weight of {part}", *(f"{weights[part]:.2f}" if part in weights else "" for weights in side_weights)]
        )
    return rows


def _format_stop(result: ExperimentResult | None) -> str:
    if result is None:
        return ""
    return f"{get_result_unit(result).format_position(result.metrics.stopped_epoch or 0)}, {result.metrics.stop_reason}"


def _format_best_epoch(result: ExperimentResult | None) -> str:
    return get_result_unit(result).format_position(result.metrics.best_epoch or 0) if result else ""


def list_remarks(change: Change, review: Review) -> list[str]:
    comparison, before, after = change.comparison, change.before, change.after
    lines = []
    if change.stale:
        lines.append(f"Stale: {change.stale}. {'Run it again' if after and after.script else 'Run dvc repro'}.")
    lines += comparison.remarks
    if after and after.pairing:
        lines += describe_findings(comparison, after.pairing)
    if change.verdict in (INCONCLUSIVE, NOT_COMPARABLE) and change.study in review.gated and not review.accepted:
        lines.append(
            "The check fails unless this is accepted, with --accept or the pull request label stopwell-accept."
        )
    estimate, alignment = comparison.estimate, comparison.alignment
    if not (estimate and alignment and before and before.pairing and after and after.pairing):
        return lines
    lines += describe_rows(comparison, before.pairing, after.pairing)
    if alignment.has_same_rows and not alignment.relabeled_fraction and before.source_hash != after.source_hash:
        lines.append(f"The data changed, but the {alignment.shared_row_count:,} validation rows are the same.")
    if after.metrics.valid_is_of:
        lines.append(VALID_SENTENCES[after.metrics.valid_is_of])
    if after.metrics.tuned_on_valid and not get_metric(comparison.metric).needs_probabilities:
        lines.append(THRESHOLD_SENTENCE)
    if change.search:
        lines.append(
            f"A sweep found it the best of {change.search.trials} trials on these rows. The interval allows for it."
        )
    seed_counts = before.pairing.seed_count, after.pairing.seed_count
    if max(seed_counts) > 1:
        lines.append(
            "The interval covers the choice of rows and the spread between seeds: "
            f"{seed_counts[0]} before, {seed_counts[1]} after."
        )
    elif alignment.has_same_folds:
        lines.append("With one seed a side, the variance between runs is estimated from their folds.")
    elif any(seed.check_deviation for entry in after.pairing.metrics.values() for seed in entry.seeds):
        lines.append("With one seed a side, the variance between runs is estimated from their validation checks.")
    else:
        lines.append("With one seed a side, this compares these two models; another seed could fall otherwise.")
    if estimate.level < SIGNIFICANCE_LEVEL:
        lines.append(f"Its level is {100 * (1 - estimate.level):.4g}%, to correct for several comparisons.")
    if change.verdict == WITHIN_NOISE:
        size = format_change(comparison.metric, estimate.detectable_change, "") + get_change_unit(comparison.metric)
        lines.append(f"This evidence could have shown a change of about {size}, and not a much smaller one.")
    if change.flips:
        lines.append(_describe_flips(change.flips, max(seed_counts)))
    return lines


def _describe_flips(flips: PredictionFlips, seed_count: int) -> str:
    sentence = f"Of {flips.rows:,} rows, {flips.fixed:,} fixed and {flips.broken:,} broken"
    sentence += ", averaged over the seeds." if seed_count > 1 else "."
    classes = ", ".join(f"{entry['class']} (+{entry['fixed']} −{entry['broken']})" for entry in flips.classes)
    return f"{sentence} Classes that moved most: {classes}." if classes else sentence


def group_other_changes(review: Review) -> list[tuple[str, list[str]]]:
    """Return titles, each with the experiments under it that need only be named."""

    def format_with_score(change: Change) -> str:
        metric, before, after, _ = format_headline(change)
        return f"{change.name} ({f'{metric} {after or before}' if metric else 'no results'})"

    detailed_changes = select_detailed_changes(review)
    others = [change for change in review.changes if not any(change is other for other in detailed_changes)]
    stale: dict[str, list[str]] = {}
    for change in others:
        if change.stale:
            label = "Stale" if change.study in review.watched else "Stale, but not checked"
            stale.setdefault(f"{label} ({change.stale})", []).append(change.name)
    named = [
        (title.capitalize(), [format_with_score(change) for change in others if change.verdict == title])
        for title in (NEW, REMOVED)
    ]
    return [(title, names) for title, names in (*named, *stale.items()) if names]


def list_unchanged_names(review: Review) -> list[str]:
    return [change.name for change in review.changes if change.verdict == UNCHANGED and not change.params]


METHOD = (
    "Each verdict follows from the interval beside it, at 95% unless it says otherwise, or from a material loss that "
    "it names. Test scores decide nothing."
)
