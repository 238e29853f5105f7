"""Detect a warm-up from the learning rates alone, whichever scheduler sets them."""

from dataclasses import dataclass

FULL_RATE_FRACTION = 0.999
"""A rate of at least this fraction of the planned rate has reached it."""


@dataclass
class Warmup:
    """The period in which the rate rises, extended by a grace period after each rise that is short of the planned rate.

    The field names are stored in checkpoints.
    """

    peak: float | None = None
    """The highest rate so far."""
    until: float = -1
    """The last step or check of the warm-up."""
    is_over: bool = False

    def record_rate(self, position: float, rate: float, planned_rate: float, grace_period: float) -> None:
        """Update the warm-up with `rate`. `position` and `grace_period` are both in steps, or both in checks."""
        if self.is_over or rate == self.peak:
            return
        if self.peak is not None and rate < self.peak:
            self.is_over = True
            self.until = min(self.until, position - 1)
            return
        if rate < FULL_RATE_FRACTION * planned_rate:
            self.until = position + grace_period
        elif self.peak is not None:
            self.until = position
        self.peak = rate
