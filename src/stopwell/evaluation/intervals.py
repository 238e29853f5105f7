"""Confidence intervals of scores and of their differences. docs/review.md gives the method."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # Its submodules load on first use, and `special` takes a quarter of a second.

from stopwell.metrics.registry import get_metric

SIGNIFICANCE_LEVEL = 0.05
POWER = 0.8


class VarianceTerm(NamedTuple):
    variance: float
    degrees_of_freedom: float

    def scale_to_level(self, level: float) -> float:
        """Return the squared half-width of a two-sided t interval at `level` from this term alone."""
        return self.variance * float(scipy.special.stdtrit(self.degrees_of_freedom, 1 - level / 2)) ** 2


@dataclass(frozen=True)
class Estimate:
    """A value whose variance is a sum of independent terms.

    The terms' half-widths add in quadrature (Banerjee, 1960). Unlike Welch's approximation, the interval then widens
    whenever a term grows, which the gate's monotonicity needs.
    """

    value: float
    terms: tuple[VarianceTerm, ...]
    level: float = SIGNIFICANCE_LEVEL
    """The probability that the interval misses, after any correction for several comparisons."""

    @property
    def standard_error(self) -> float:
        return math.sqrt(sum(term.variance for term in self.terms))

    @property
    def half_width(self) -> float:
        return math.sqrt(sum(term.scale_to_level(self.level) for term in self.terms))

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - self.half_width, self.value + self.half_width

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes zero."""
        return abs(self.value) > self.half_width

    @property
    def p_value(self) -> float:
        """The uncorrected level at which the interval would just reach zero."""
        if not self.standard_error:
            return float(not self.value)
        # It lies between the p-values under the highest and the lowest degrees of freedom.
        statistic = abs(self.value) / self.standard_error
        bounds = [2 * float(scipy.special.stdtr(term.degrees_of_freedom, -statistic)) for term in self.terms]
        low, high = min(bounds), max(bounds)
        for _ in range(40):
            middle = (low + high) / 2
            if Estimate(self.value, self.terms, middle).is_significant:
                high = middle
            else:
                low = middle
        return high

    @property
    def detectable_change(self) -> float:
        """The true change that would be significant with probability `POWER`."""
        return self.half_width + Estimate(self.value, self.terms, 2 * (1 - POWER)).half_width


def get_variance_floor(metric: str, row_count: int) -> float:
    """Return the variance of one more row going each way (Bonett and Price, 2012), for a rate such as accuracy."""
    return 2 / row_count**2 if get_metric(metric).is_rate else 0


def estimate_from_jackknife(jackknife: np.ndarray, metric: str, row_count: int) -> Estimate | None:
    """Return the estimate from a value and its leave-one-block-out values, or None if any is undefined.

    The difference of two models' jackknives on the same blocks gives their paired difference.
    """
    value, left_out = jackknife[0], jackknife[1:]
    if not np.isfinite(jackknife).all() or len(left_out) < 2:
        return None
    variance = (len(left_out) - 1) * float(left_out.var()) + get_variance_floor(metric, row_count)
    return Estimate(float(value), (VarianceTerm(variance, len(left_out) - 1),))


def clip_interval(estimate: Estimate, metric: str) -> tuple[float, float]:
    """Return the interval of a score, within the range of `metric`."""
    low, high = estimate.interval
    lower_bound, upper_bound = get_metric(metric).bounds
    return max(low, lower_bound), min(high, upper_bound)
