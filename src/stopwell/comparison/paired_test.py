"""The difference between two results in one metric, with a variance from their rows, folds, seeds and checks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stopwell.comparison.alignment import Alignment, BlockView
from stopwell.evaluation.evidence import RANDOM_BLOCK_COUNT
from stopwell.evaluation.intervals import Estimate, VarianceTerm, get_variance_floor
from stopwell.metrics.registry import get_loss_sign, get_metric
from stopwell.records.pairing import MetricEvidence

CHECK_DEGREES_OF_FREEDOM = 4
"""How many seeds the variance between a run's checks is worth."""
MAX_CHECK_DEVIATION_RATIO = 3
"""A candidate's checks count as at most this much noisier than the baseline's, so that instability buys no slack."""
ROW_ERROR_FACTOR = 1.6
"""For runs without folds. The disagreement between two runs is partly systematic, which the blocks do not see."""
RATE_ROW_ERROR_FACTOR = 1.15
"""The same for a rate such as accuracy, whose differences between seeds are mostly independent between rows."""
FEW_BLOCKS = 8
"""Fewer blocks than this all move the same way by chance too often for their agreement to be evidence."""
GAIN_PER_RELABELED_FRACTION = 2.5
"""Relabeling a fraction of the rows can move the score by this multiple of it, in units of the baseline's gain."""
GAIN_BETWEEN_PERIODS = 0.1
"""The same model's score can differ by about this fraction of its gain between two periods."""
KNOWN_VARIANCE = 1e6
"""The degrees of freedom of a term that is not estimated."""


@dataclass(frozen=True)
class MetricView:
    """One result's metric on the blocks of `view`, as an error: lower is better, and an RMSE is squared."""

    metric: str
    evidence: MetricEvidence
    view: BlockView

    @property
    def sign(self) -> int:
        return get_loss_sign(self.evidence.mode)

    @property
    def power(self) -> int:
        return 2 if get_metric(self.metric).is_root_of_mean else 1

    @property
    def has_influences(self) -> bool:
        return all(seed.influences for seed in self.evidence.seeds)

    @cached_property
    def _block_influences(self) -> np.ndarray:
        """A row for each seed, relative to the weight of the blocks in view."""
        if not self.has_influences:
            return np.zeros((len(self.evidence.seeds), self.view.common_count))
        merged = [self.view.merge_values(seed.influences) for seed in self.evidence.seeds]
        return self.sign * np.array(merged) / self.view.fractions.sum()

    @cached_property
    def seed_errors(self) -> np.ndarray:
        errors = self.sign * np.array([seed.score for seed in self.evidence.seeds]) ** self.power
        is_subset = (self.view.common_ids < 0).any()
        return errors + self._block_influences.sum(axis=1) if is_subset else errors

    @cached_property
    def seed_scores(self) -> np.ndarray:
        """In the metric's own units."""
        return np.sqrt(self.seed_errors.clip(min=0)) if self.power == 2 else self.sign * self.seed_errors

    @property
    def score(self) -> float:
        return float(self.seed_scores.mean())

    @cached_property
    def fractions(self) -> np.ndarray:
        return self.view.fractions / self.view.fractions.sum()

    @cached_property
    def influences(self) -> np.ndarray:
        influences = self._block_influences.mean(axis=0)
        return influences - self.fractions * influences.sum()

    @property
    def fold_influences(self) -> np.ndarray:
        rows = [seed.fold_influences for seed in self.evidence.seeds]
        return self.sign * np.mean(rows, axis=0) if all(rows) else np.zeros(0)

    @property
    def gain(self) -> float:
        """Over a constant prediction. Without one, the magnitude of the score stands in."""
        score = float(np.mean([seed.score for seed in self.evidence.seeds]))
        constant_score = self.evidence.constant_score
        return abs(score) if constant_score is None else max(0.0, self.sign * (constant_score - score))

    @property
    def independent_error(self) -> float:
        """The standard error of the score on all the result's rows, as if they were independent."""
        variance = np.mean([seed.standard_error**2 for seed in self.evidence.seeds])
        return math.sqrt(variance + get_variance_floor(self.metric, sum(self.view.blocks.row_counts)))

    def estimate_score(self) -> Estimate:
        """Return the score with its interval. Dependent rows count by their blocks, if those give the wider one."""
        block_count = self.view.common_count
        term = VarianceTerm(self.independent_error**2, min(self.view.row_count, RANDOM_BLOCK_COUNT) - 1)
        if not self.view.has_independent_rows and block_count > 1:
            slope = 2 * self.score if self.power == 2 else 1
            variance = block_count * float(self.influences.var(ddof=1)) / (slope**2 or 1)
            term = max(term, VarianceTerm(variance, block_count - 1), key=lambda term: term.scale_to_level(0.05))
        return Estimate(self.score, (term,))


def _cap_deviations(deviations: np.ndarray) -> np.ndarray:
    """Return the vector of least norm that sums to zero and is nowhere above `deviations`, whose sum is 0 or more."""
    sums_below = np.append(0, np.sort(deviations).cumsum()[:-1])
    return np.minimum(deviations, (-sums_below / np.arange(len(deviations), 0, -1)).max())


@dataclass(frozen=True)
class PairedTest:
    before: MetricView
    after: MetricView
    alignment: Alignment
    level: float
    has_run_variance: bool = True
    """False where these two very models are compared on new rows, so that their seeds and checks add nothing."""

    @property
    def loss(self) -> float:
        """How much worse the later score is, in the metric's units."""
        return self.after.sign * (self.after.score - self.before.score)

    @property
    def _is_paired(self) -> bool:
        return self.alignment.is_paired and self.before.has_influences and self.after.has_influences

    @property
    def has_paired_folds(self) -> bool:
        fold_counts = len(self.before.fold_influences), len(self.after.fold_influences)
        return self.alignment.has_same_folds and fold_counts[0] == fold_counts[1] > 1

    @property
    def _error_increase(self) -> float:
        return float(self.after.seed_errors.mean() - self.before.seed_errors.mean())

    @property
    def _slope(self) -> float:
        """Of the error by the score, at the baseline."""
        return 2 * self.before.score if self.before.power == 2 else 1

    @cached_property
    def estimate(self) -> Estimate:
        """The later score minus the earlier, in the metric's units."""
        slope = self.before.score + self.after.score if self.before.power == 2 else 1
        terms = self._compute_terms(self._error_increase, is_capped=False)
        scaled_terms = tuple(term._replace(variance=term.variance / (slope**2 or 1)) for term in terms)
        return Estimate(self.after.score - self.before.score, scaled_terms, self.level)

    @cached_property
    def is_masked_loss(self) -> bool:
        """Whether the loss would be significant if the candidate's worst blocks, folds or seeds were less bad.

        A t-test alone is not monotonic: one more broken seed widens the interval faster than it moves the mean. This
        tests every smaller loss with the least variance that it could have. The margin is concave in that loss.
        """
        low, high = 0.0, self._error_increase
        if high <= 0:
            return False

        def compute_margin(increase: float) -> float:
            return increase - Estimate(increase, self._compute_terms(increase, is_capped=True), self.level).half_width

        for _ in range(12):
            increases = np.linspace(low, high, 5)
            margins = [compute_margin(float(increase)) for increase in increases]
            if max(margins) > 0:
                return True
            best_index = int(np.argmax(margins))
            low, high = increases[max(best_index - 1, 0)], increases[min(best_index + 1, 4)]
        return False

    def _compute_terms(self, increase: float, is_capped: bool) -> tuple[VarianceTerm, ...]:
        """Return the variance terms of a candidate whose error is `increase` above the baseline's."""
        terms = self._compute_row_terms(increase) if self._is_paired else self._compute_unpaired_terms(is_capped)
        if self.has_run_variance:
            terms.append(self._compute_run_term(increase))
        allowance = GAIN_PER_RELABELED_FRACTION * self.alignment.relabeled_fraction
        if self.alignment.has_disjoint_periods:
            allowance += GAIN_BETWEEN_PERIODS
        if allowance:
            terms.append(VarianceTerm((allowance * self.before.gain * self._slope / 2) ** 2, KNOWN_VARIANCE))
        return tuple(terms)

    def _compute_row_terms(self, increase: float) -> list[VarianceTerm]:
        floor = get_variance_floor(self.after.metric, self.after.view.row_count) * self._slope**2
        if self.after.view.common_count < FEW_BLOCKS and not self.after.view.has_independent_rows:
            floor += (self.before.independent_error * self._slope) ** 2 / self.after.view.common_count
        excess = self._error_increase - increase

        def compute_term(differences: np.ndarray, fractions: np.ndarray | float) -> VarianceTerm:
            deviations = _cap_deviations(differences + fractions * excess)
            return VarianceTerm(len(deviations) * float(deviations.var(ddof=1)) + floor, len(deviations) - 1)

        term = compute_term(self.after.influences - self.before.influences, self.after.fractions)
        if not self.has_run_variance:
            return [term]
        if self.has_paired_folds:
            # Each fold has its own model, so the differences between folds include the variance of training.
            fold_differences = self.after.fold_influences - self.before.fold_influences
            fold_term = compute_term(fold_differences, 1 / len(fold_differences))
            return [max(term, fold_term, key=lambda term: term.scale_to_level(self.level))]
        factor = RATE_ROW_ERROR_FACTOR if get_metric(self.after.metric).is_rate else ROW_ERROR_FACTOR
        return [term._replace(variance=term.variance * factor**2)]

    def _compute_unpaired_terms(self, is_capped: bool) -> list[VarianceTerm]:
        """The candidate's rows count as no less variable than the baseline's, and if `is_capped` as no more."""
        (before_term,) = self.before.estimate_score().terms
        before_term = before_term._replace(variance=before_term.variance * self._slope**2)
        row_ratio = self.before.view.row_count / self.after.view.row_count
        after_term = before_term._replace(variance=before_term.variance * row_ratio)
        if not is_capped:
            (term,) = self.after.estimate_score().terms
            slope = 2 * self.after.score if self.after.power == 2 else 1
            term = term._replace(variance=term.variance * slope**2)
            after_term = max(after_term, term, key=lambda term: term.scale_to_level(self.level))
        return [before_term, after_term]

    def _compute_run_term(self, increase: float) -> VarianceTerm:
        """Pool the variance between seeds with that between checks, which is all that a lone run has."""
        before_errors, after_errors = self.before.seed_errors, self.after.seed_errors
        after_deviations = _cap_deviations(after_errors - before_errors.mean() - increase)
        sum_of_squares = len(before_errors) * before_errors.var() + (after_deviations**2).sum()
        degrees_of_freedom = CHECK_DEGREES_OF_FREEDOM + len(before_errors) + len(after_errors) - 2
        variance = (CHECK_DEGREES_OF_FREEDOM * self._check_variance + sum_of_squares) / degrees_of_freedom
        return VarianceTerm(float(variance) * (1 / len(before_errors) + 1 / len(after_errors)), degrees_of_freedom)

    @cached_property
    def _check_variance(self) -> float:
        if self.has_paired_folds and self._is_paired:
            return 0
        before, after = (
            float(np.mean([seed.check_deviation**2 for seed in side.evidence.seeds]))
            for side in (self.before, self.after)
        )
        after = min(after, max(MAX_CHECK_DEVIATION_RATIO**2 * before, self.before.independent_error**2))
        return self._slope**2 * (before + after) / 2
