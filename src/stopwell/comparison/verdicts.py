"""The verdict on a candidate against a baseline, from their pairing.json alone."""

import math
from dataclasses import dataclass, field, replace

import scipy  # Its submodules load on first use, and `special` takes a quarter of a second.

from stopwell.comparison.alignment import Alignment, align_results
from stopwell.comparison.format2_rows import upgrade_pairings
from stopwell.comparison.materiality import (
    NOISE_FLOOR,
    Finding,
    find_log_loss_collapse,
    find_material_losses,
    make_finding,
)
from stopwell.comparison.paired_test import MetricView, PairedTest
from stopwell.evaluation.intervals import SIGNIFICANCE_LEVEL, Estimate
from stopwell.metrics.registry import get_metric
from stopwell.records.pairing import MetricEvidence, Pairing

BETTER = "better"
WORSE = "worse"
WITHIN_NOISE = "within noise"
INCONCLUSIVE = "inconclusive"
NOT_COMPARABLE = "not comparable"
PASSING_VERDICTS = (BETTER, WITHIN_NOISE)

MAX_RELABELED_FRACTION = 0.25
MAX_SCALE_RATIO = 5
"""Where the rows differ too much to count changed labels, a constant's error that falls by more means other units."""


@dataclass(frozen=True)
class ComparisonOptions:
    tolerance: float | None = None
    """The fraction of the baseline's gain whose loss is material. None is the default, with a floor for noise."""
    comparison_count: int = 1
    """How many comparisons share the significance level, by Bonferroni's correction."""
    trial_count: int = 1
    """How many trials the candidate was chosen from on these rows. It widens the interval of a gain only."""
    metric: str | None = None
    """In place of the candidate's main metric."""
    has_run_variance: bool = True


@dataclass(frozen=True)
class Comparison:
    verdict: str = NOT_COMPARABLE
    metric: str = ""
    sign: int = 1
    """1 if lower is better."""
    estimate: Estimate | None = None
    """The candidate's score minus the baseline's. Its interval is the one that decides."""
    scores: tuple[float, ...] = ()
    """Before and after, on the rows that `estimate` covers."""
    alignment: Alignment | None = None
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def compare_results(
    before: Pairing | None, after: Pairing | None, options: ComparisonOptions | None = None
) -> Comparison:
    """Judge the candidate `after` against the baseline `before`."""
    options = options or ComparisonOptions()
    if not before or not after:
        remark = "One of the two scored no validation rows. Call run.score(), or use a stopper in the block."
        return Comparison(remarks=[remark])
    requested_metric = options.metric or after.metric
    undefined = Comparison(remarks=[f"The validation rows leave {requested_metric} undefined for one of the two."])
    if after.metric not in after.metrics:
        return undefined
    before, after = _select_rows(before, after), _select_rows(after, before)
    if not (after.has_same_rows_as(before) and _has_metric(before, after, requested_metric)):
        before, after = upgrade_pairings(before, after)
    alignment = align_results(before, after)
    if reason := _explain_other_target(before, after, alignment):
        return Comparison(remarks=[reason])
    candidates = (requested_metric, before.metric, "loss", "accuracy")
    metric = next((name for name in candidates if _has_metric(before, after, name)), None)
    if metric is None:
        return undefined

    level = SIGNIFICANCE_LEVEL / options.comparison_count
    test = _make_test(metric, before.metrics[metric], after.metrics[metric], alignment, level, options)
    if test.loss < 0 and options.trial_count > 1:
        test = replace(test, level=min(level, SIGNIFICANCE_LEVEL / options.trial_count))
    findings = _find_losses(test, options.tolerance, 0 if options.tolerance else NOISE_FLOOR, min_loss=0)
    if not findings and after.classes and _has_metric(before, after, "loss"):
        loss_test = _make_test("loss", before.metrics["loss"], after.metrics["loss"], alignment, level, options)
        findings += find_log_loss_collapse(test, loss_test, options.tolerance)
    findings += _find_target_losses(before, after, test, options)
    if any(finding.is_significant for finding in findings):
        verdict = WORSE
    elif findings:
        verdict = INCONCLUSIVE
    else:
        verdict = BETTER if test.loss < 0 and test.estimate.is_significant else WITHIN_NOISE
    remarks = []
    if metric != requested_metric:
        remarks.append(f"The earlier results do not hold today's {requested_metric}, so the verdict is on {metric}.")
    scores = (test.before.score, test.after.score)
    return Comparison(verdict, metric, test.after.sign, test.estimate, scores, alignment, findings, remarks)


def _select_rows(pairing: Pairing, other: Pairing) -> Pairing:
    """Return the evidence on the valid split alone if `pairing` is out of fold and `other` is not."""
    split = pairing.valid_split
    # Format 2 did not record whether its rows were out of fold, so their count has to tell.
    is_other_a_split = split and not other.valid_split and other.rows < (split.rows + pairing.rows) / 2
    return split if split and is_other_a_split else pairing


def _has_metric(before: Pairing, after: Pairing, metric: str) -> bool:
    if metric not in before.metrics or metric not in after.metrics:
        return False
    if get_metric(metric).uses_positive_class and before.positive != after.positive:
        # A class that was only renamed keeps its index among the same labels.
        is_renamed = before.classes != after.classes and before.positive and after.positive
        return bool(is_renamed)
    return before.metrics[metric].mode == after.metrics[metric].mode


def _explain_other_target(before: Pairing, after: Pairing, alignment: Alignment) -> str | None:
    """Return why the two scores do not measure the same problem, or None if they do."""
    before_task, after_task = before.meaning.get("task"), after.meaning.get("task")
    if before_task and after_task and before_task != after_task:
        return f"The task changed from {before_task} to {after_task}."
    if alignment.has_same_rows and not alignment.relabeled_fraction:
        return None
    if alignment.relabeled_fraction > MAX_RELABELED_FRACTION:
        return "Many of the shared rows have other labels, so this is another target."
    before_target, after_target = before.meaning.get("target"), after.meaning.get("target")
    if before_target and after_target and before_target != after_target and not alignment.has_same_rows:
        return f"The target changed from {before_target} to {after_target}."
    if alignment.has_same_rows and len(after.classes) < len(before.classes):
        return f"{len(before.classes):,} classes became {len(after.classes):,}, so this is another target."
    before_error, after_error = (
        side.metrics["rmse"].constant_score if "rmse" in side.metrics else None for side in (before, after)
    )
    if before_error and after_error and before_error > MAX_SCALE_RATIO * after_error:
        return f"The target varies {before_error / after_error:.3g} times less than before, so its units have changed."
    return None


def _make_test(
    metric: str,
    before: MetricEvidence,
    after: MetricEvidence,
    alignment: Alignment,
    level: float,
    options: ComparisonOptions,
) -> PairedTest:
    if before.constant_score is None:  # Formats 1 and 2 stored none.
        before = before.model_copy(update={"constant_score": after.constant_score})
    views = MetricView(metric, before, alignment.before), MetricView(metric, after, alignment.after)
    return PairedTest(*views, alignment, level, options.has_run_variance)


def _find_losses(test: PairedTest, tolerance: float | None, noise_floor: float, min_loss: float) -> list[Finding]:
    """Return the material losses, and any loss above `min_loss` that is significant or hidden by its own variance."""
    findings = find_material_losses(test, tolerance, noise_floor)
    if test.loss <= min_loss:
        return findings
    if test.estimate.is_significant:
        finding = make_finding("all rows", test.before, test.before.score, test.after.score)
        finding = replace(finding, is_significant=not test.alignment.has_disjoint_periods)
        return [finding, *(other for other in findings if other.scope != "all rows")]
    if not findings and test.is_masked_loss:
        return [make_finding("uneven", test.before, test.before.score, test.after.score)]
    return findings


def _find_target_losses(before: Pairing, after: Pairing, test: PairedTest, options: ComparisonOptions) -> list[Finding]:
    """Judge each target or label on its own scale, with the level and the noise floor corrected for their number."""
    targets = [name for name in after.targets if name in before.targets]
    level = SIGNIFICANCE_LEVEL / options.comparison_count / max(1, len(targets))
    noise_floor = max(NOISE_FLOOR, -float(scipy.special.ndtri(SIGNIFICANCE_LEVEL / 2 / max(1, len(targets)))))
    findings = []
    for target in targets:
        shared_metrics = [name for name in after.targets[target] if name in before.targets[target]]
        metric = test.after.metric if test.after.metric in shared_metrics else shared_metrics[0]
        evidence = before.targets[target][metric], after.targets[target][metric]
        target_test = _make_test(metric, *evidence, test.alignment, level, options)
        min_loss = noise_floor * target_test.before.independent_error
        findings += [
            replace(finding, target=target)
            for finding in _find_losses(target_test, options.tolerance, noise_floor, min_loss)
        ]
    return sorted(findings, key=lambda finding: (not finding.is_significant, -(finding.lost_fraction or -math.inf)))
