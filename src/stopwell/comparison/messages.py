"""Sentences that explain a comparison: which rows it covers, why it fails, and what would settle it."""

from stopwell.comparison.materiality import Finding
from stopwell.comparison.verdicts import INCONCLUSIVE, Comparison
from stopwell.metrics.formatting import format_metric
from stopwell.records.pairing import Pairing

MAX_LISTED_FINDINGS = 3
SUBJECTS = {
    "all rows": "{metric} goes from {before} to {after}",
    "uneven": "{metric} goes from {before} to {after}",
    "worst seed": "the worst seed's {metric} goes from {before} to {after}",
    "worst fold": "one fold's {metric} goes from {before} to {after}",
    "newest rows": "{metric} on the newest rows is {after}, where the baseline had {before} on its own",
    "shipped weights": "the weights that ship have {metric} {after} on rows that they trained on, where the baseline "
    "had {before} on rows that it held out",
}
NEW_ROWS_HINT = "compare the two models on later labeled rows with `stopwell score`"


def describe_rows(comparison: Comparison, before: Pairing, after: Pairing) -> list[str]:
    """Return how the two sides' rows and labels differ, and whether they were paired; nothing for the same ones."""
    alignment = comparison.alignment
    if alignment is None:
        return []
    counts = f"{sum(alignment.before.blocks.row_counts):,} before and {sum(alignment.after.blocks.row_counts):,} after"
    sentences = []
    if alignment.has_same_rows:
        if before.rows != after.rows:
            sentences.append(
                f"Only one side has folds, so this is on the {alignment.shared_row_count:,} rows of the valid split."
            )
        if not alignment.is_paired:
            sentences.append("The rows are too few for enough blocks, so the comparison is unpaired.")
    elif alignment.is_paired and alignment.is_time_shifted:
        sentences.append(
            f"Paired on the {alignment.shared_row_count:,} rows of the period that both held out. "
            f"The other rows are checked for a material loss: {counts} in all."
        )
    elif alignment.is_paired:
        sentences.append(
            f"Each side is scored on all of its validation rows, {counts}. "
            f"About {alignment.shared_row_count:,} are the same and are paired, and the others widen the interval."
        )
    elif "order" in (before.blocks.by, after.blocks.by):
        sentences.append(
            f"The rows are not known to be the same, so the comparison is unpaired: {counts}. "
            "Pass ids= to run.score() for a narrower interval."
        )
    else:
        sentences.append(f"Few or none of the rows are known to be the same, so the comparison is unpaired: {counts}.")
    if alignment.relabeled_fraction:
        count = max(1, round(alignment.relabeled_fraction * alignment.shared_row_count))
        sentences.append(
            f"Roughly {count:,} of the labels changed. "
            "Each side is scored under its own, and the interval allows for that."
        )
    return sentences


def describe_findings(comparison: Comparison, after: Pairing) -> list[str]:
    """Return each loss that the headline does not show, and for an inconclusive verdict what would settle it."""
    findings = comparison.findings
    if comparison.verdict != INCONCLUSIVE:
        findings = [finding for finding in findings if finding.target or finding.scope == "newest rows"]
    # A target or a run that is lost as a whole is lost in each of its folds too.
    first_by_target = {finding.target: finding for finding in reversed(findings)}
    sentences = [_describe_finding(finding) for finding in reversed(first_by_target.values())][:MAX_LISTED_FINDINGS]
    if len(first_by_target) > MAX_LISTED_FINDINGS:
        sentences.append(f"{len(first_by_target) - MAX_LISTED_FINDINGS:,} more targets have such a loss.")
    if comparison.verdict == INCONCLUSIVE:
        sentences.append(f"To settle it, {_suggest_evidence(comparison, after)}.")
    return sentences


def _describe_finding(finding: Finding) -> str:
    scores = {
        "before": format_metric(finding.metric, finding.before_score),
        "after": format_metric(finding.metric, finding.after_score),
    }
    sentence = SUBJECTS[finding.scope].format(metric=f"valid {finding.metric}", **scores)
    sentence = f"For {finding.target}, {sentence}" if finding.target else sentence[0].upper() + sentence[1:]
    if finding.lost_fraction is not None:
        fraction = "all" if finding.lost_fraction >= 1 else f"{finding.lost_fraction:.0%}"
        sentence += f", which loses {fraction} of the gain over a constant prediction"
    if finding.scope == "uneven":
        sentence += ". That would be significant if the loss were spread more evenly over the seeds and rows"
    return f"{sentence}."


def _suggest_evidence(comparison: Comparison, after: Pairing) -> str:
    alignment, estimate = comparison.alignment, comparison.estimate
    assert alignment and estimate
    scopes = {finding.scope for finding in comparison.findings}
    if alignment.is_time_shifted:
        return f"check the newest rows for errors, since a refit or a cooldown trains on them, and {NEW_ROWS_HINT}"
    if scopes == {"shipped weights"}:
        return f"look for divergence in the cooldown or the refit, or {NEW_ROWS_HINT}"
    if alignment.relabeled_fraction:
        return "change the labels in one commit and the model in another"
    if not alignment.has_same_rows:
        return "score both on the same validation rows"
    row_term, *other_terms = estimate.terms
    is_seed_limited = other_terms and other_terms[-1].variance > row_term.variance
    if "worst seed" in scopes or "worst fold" in scopes:
        return "find why some of the runs train badly, or run more seeds on both sides"
    if is_seed_limited:
        return f"run more seeds than {after.seed_count} on both sides"
    if after.blocks.by == "series":
        return "run more seeds on both sides; more evidence than that takes a longer history"
    if after.blocks.by == "group":
        return "hold out more groups, with `folds` or a larger `valid`"
    return "hold out more rows, with `folds` or a larger `valid`, or run more seeds"
