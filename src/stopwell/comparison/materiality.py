"""Find losses that are too large to pass on thin evidence, on a scale that does not depend on the metric.

Every threshold follows from the baseline alone, so a candidate cannot raise its own by being unstable.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from stopwell.comparison.alignment import BlockView
from stopwell.comparison.paired_test import MetricView, PairedTest
from stopwell.evaluation.evidence import select_shipped_rows

DEFAULT_TOLERANCE = 0.1
"""The fraction of the baseline's gain over a constant prediction whose loss is material."""
NOISE_FLOOR = 2.0
"""A loss within this many of the baseline's standard errors is not material, however small its gain."""
PART_NOISE_FLOOR = 3.0
"""The same for a part of the evidence, and for rows that differ."""
PART_TOLERANCE_FACTOR = 2
"""One seed, one fold or the newest rows may lose this multiple of the tolerance."""
MAX_DEPENDENT_FLOOR = 0.5
"""Of the gain. The variance between a few groups or periods never excuses a larger loss."""
MAX_LOG_LOSS_FRACTION = 1 / 3
"""Of the baseline's gain in log loss. Losing more confirms a fall of the main metric that is below the noise floor."""

type Scope = Literal["all rows", "worst seed", "worst fold", "newest rows", "shipped weights", "uneven"]


@dataclass(frozen=True)
class Finding:
    """A reason for which a candidate fails the gate."""

    scope: Scope
    metric: str
    before_score: float
    after_score: float
    lost_fraction: float | None
    """Of the baseline's gain over a constant prediction, if it has one."""
    target: str | None = None
    is_significant: bool = False


def make_finding(scope: Scope, baseline: MetricView, before_score: float, after_score: float) -> Finding:
    has_gain = baseline.evidence.constant_score is not None and baseline.gain > 0
    lost_fraction = baseline.sign * (after_score - before_score) / baseline.gain if has_gain else None
    return Finding(scope, baseline.metric, before_score, after_score, lost_fraction)


def find_material_losses(test: PairedTest, tolerance: float | None, noise_floor: float = NOISE_FLOOR) -> list[Finding]:
    """Return the losses in `test` that exceed both `tolerance` and `noise_floor` standard errors."""
    alignment = test.alignment
    before, after = map(_view_all_rows, (test.before, test.after))
    tolerated_loss = (tolerance or DEFAULT_TOLERANCE) * before.gain
    noise = before.independent_error * math.sqrt(max(1, before.view.row_count / after.view.row_count))
    findings = []
    for scope, before_score, after_score, row_fraction in _iter_scopes(test, before, after):
        is_whole = scope == "all rows"
        has_other_rows = scope == "newest rows" or (not alignment.has_same_rows and not test.alignment.is_paired)
        multiple = noise_floor if is_whole and not has_other_rows else max(noise_floor, PART_NOISE_FLOOR)
        floor = multiple * noise / math.sqrt(row_fraction)
        if has_other_rows or alignment.is_time_shifted:
            dependent_floor = multiple * before.estimate_score().standard_error / math.sqrt(row_fraction)
            floor = max(floor, min(dependent_floor, MAX_DEPENDENT_FLOOR * before.gain))
        threshold = max(tolerated_loss * (1 if is_whole else PART_TOLERANCE_FACTOR), floor)
        if is_whole and not noise_floor:
            threshold = tolerated_loss
        if before.sign * (after_score - before_score) > threshold:
            findings.append(make_finding(scope, before, before_score, after_score))
    return findings


def find_log_loss_collapse(main_test: PairedTest, loss_test: PairedTest, tolerance: float | None) -> list[Finding]:
    """Return a finding if a classifier's worst seed has lost much of the baseline's gain in log loss.

    On few rows, a count of mistakes is too noisy to show a collapse that the probabilities show clearly. Worse
    calibration alone also raises the log loss, so the main metric must fall too, unless the whole gain is lost.
    """
    tolerance = tolerance or DEFAULT_TOLERANCE
    before, after = map(_view_all_rows, (loss_test.before, loss_test.after))
    if before.evidence.constant_score is None or before.gain <= NOISE_FLOOR * before.independent_error:
        return []
    main_before, main_after = map(_view_all_rows, (main_test.before, main_test.after))
    main_loss = main_before.sign * (_get_worst_score(main_after) - _get_worst_score(main_before))
    max_fraction = max(tolerance, MAX_LOG_LOSS_FRACTION) if main_loss > tolerance * main_before.gain else 1
    before_score, after_score = _get_worst_score(before), _get_worst_score(after)
    if after_score - before_score <= max_fraction * before.gain:
        return []
    scope: Scope = "worst seed" if len(after.seed_errors) > 1 else "all rows"
    return [make_finding(scope, before, before_score, after_score)]


def _view_all_rows(side: MetricView) -> MetricView:
    return replace(side, view=BlockView.from_mask(side.view.blocks))


def _get_worst_score(side: MetricView) -> float:
    return float(side.seed_scores[side.seed_errors.argmax()])


def _iter_scopes(
    test: PairedTest, before: MetricView, after: MetricView
) -> Iterator[tuple[Scope, float, float, float]]:
    """Yield each scope with its score before and after, and the fraction of the validation rows that it covers."""
    yield "all rows", before.score, after.score, 1
    worst_before, worst_after = _get_worst_score(before), _get_worst_score(after)
    if len(after.seed_errors) > 1:
        yield "worst seed", worst_before, worst_after, 1
    if test.has_paired_folds:
        fold_count = len(after.fold_influences)
        for errors in zip(
            *(side.seed_errors.mean() + fold_count * side.fold_influences for side in (before, after)), strict=True
        ):
            scores = np.sqrt(np.maximum(errors, 0)) if after.power == 2 else after.sign * np.array(errors)
            yield "worst fold", float(scores[0]), float(scores[1]), 1 / fold_count
    newest = test.alignment.newest
    if newest and after.has_influences:
        yield "newest rows", before.score, replace(after, view=newest).score, float(newest.fractions.sum())
    shipped_scores = [seed.shipped_score for seed in after.evidence.seeds if seed.shipped_score is not None]
    if shipped_scores:
        row_fraction = len(select_shipped_rows(after.view.row_count)) / after.view.row_count
        worst_shipped = max(shipped_scores, key=lambda score: after.sign * score)
        yield "shipped weights", worst_before, worst_shipped, row_fraction
