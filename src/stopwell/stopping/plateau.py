"""Plateau detection: whether further training promises the minimum gain that the default policy requires."""

import math
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from stopwell.stopping.rules import validate_positive

MIN_GAIN_PER_EPOCH = 0.002
"""The fraction of the loss that an epoch must be expected to gain."""
MIN_STEPS_PER_EPOCH = 10
MIN_CHECKS = 4
TREND_STANDARD_ERRORS = 1.5
"""Standard errors of the trend that are added to it, so that noisy checks are not mistaken for a plateau."""

# The next four bound the slope of the trend, which is a gain per unit of the logarithm of the step.
NOISE_FRACTION = 0.85
"""A fraction of a check's standard error."""
MATERIAL_GAIN_FRACTION = 0.02
"""A fraction of the loss."""
SLOW_START_FRACTION = 0.1
"""A fraction of the progress so far. It caps the noise margin, so that a slow start is not mistaken for a plateau."""
PROGRESS_FLOOR_FRACTION = 3e-4
"""A fraction of the progress so far. A loss that decays towards zero keeps its relative gain, but no absolute one."""

WITHIN_NOISE_FRACTION = 0.3
"""A fraction of a check's standard error. Checks share their rows, so their difference has a far lower variance."""


class PlateauState(TypedDict, total=False):
    """What `Plateau` carries from one check to the next. The keys are stored in checkpoints."""

    first: float
    """The first finite value."""
    checks: list[list[float]]
    """The step and value of each check in the window."""


@dataclass(frozen=True)
class Plateau:
    """A test of the trend over the checks in the latest half of the run, which no single check dominates.

    `effort` divides the minimum gain per epoch. Above 1 it also divides the margin for small gains.
    """

    effort: float = 1.0

    def __post_init__(self) -> None:
        validate_positive("effort", self.effort)

    def update(self, state: PlateauState, step: int, value: float) -> PlateauState:
        if not math.isfinite(value):
            return state
        checks = [*state.get("checks", ()), [step, value]]
        window_size = max(MIN_CHECKS, sum(2 * check_step >= step for check_step, _ in checks))
        return {"first": state.get("first", value), "checks": checks[-window_size:]}

    def is_reached(self, state: PlateauState, sign: int, standard_error: float, steps_per_epoch: float) -> bool:
        """Return whether the upper bound of the trend is below the required gain. `sign` is 1 if lower is better."""
        if len(state.get("checks", ())) < MIN_CHECKS:
            return False
        steps, values = np.array(state["checks"]).T
        (slope, _), covariance = np.polyfit(np.log(steps), values - values[-1], 1, cov="unscaled")
        check_variance = np.mean(np.diff(values, 2) ** 2) / 6  # second differences remove the trend
        max_gain = -sign * slope + TREND_STANDARD_ERRORS * math.sqrt(check_variance * covariance[0, 0])
        progress = abs(state["first"] - values[-1])
        scale = min(_get_headroom(values[-1], sign), progress)
        noise = min(NOISE_FRACTION * standard_error, SLOW_START_FRACTION * progress)
        margin = max(MATERIAL_GAIN_FRACTION * scale, noise, PROGRESS_FLOOR_FRACTION * progress) / max(1, self.effort)
        min_gain = MIN_GAIN_PER_EPOCH * scale * steps[-1] / max(MIN_STEPS_PER_EPOCH, steps_per_epoch) / self.effort
        return bool(max_gain <= margin + min_gain)


def _get_headroom(value: float, sign: int) -> float:
    """Return the distance from `value` to a perfect score."""
    return 1 - value if sign < 0 and 0 <= value <= 1 else abs(value)


def is_within_noise(value: float, best: float, sign: int, standard_error: float) -> bool:
    """Return whether `value` is no worse than `best` beyond noise.

    If `standard_error` is 0, which means unknown, a small fraction of the loss replaces it.
    """
    noise = standard_error or MATERIAL_GAIN_FRACTION * _get_headroom(best, sign)
    return math.isfinite(value) and sign * (value - best) <= WITHIN_NOISE_FRACTION * noise
