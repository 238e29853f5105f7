"""The classic stopping rules.

A rule is a frozen value. The caller holds its JSON-serialisable `RuleState`, so one rule can serve any number of runs,
and resume and replay need nothing more.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import ClassVar, Protocol, TypedDict

from stopwell.core.errors import SettingError
from stopwell.core.text import format_count


class RuleState(TypedDict, total=False):
    """What a rule carries from one check to the next. The keys are stored in checkpoints."""

    reference: float | None
    """`Patience`: the value of the last improvement."""
    waited: int
    """`Patience`: the number of checks since the last improvement."""
    losses: list[float]
    """`PQ`: the training losses of the current strip."""
    last: float | None
    """`UP`: the last finite value at the end of a strip."""
    rises: int
    """`UP`: the number of successive strips that got worse."""
    checks: int
    """`UP`: the number of checks so far."""


type RuleUpdate = tuple[RuleState, str | None]
"""The next state and, if the run should stop, the cause as a clause."""


@dataclass(frozen=True)
class MetricCheck:
    """One evaluation of the monitored metric."""

    monitor: str
    value: float
    best: float | None
    """The best finite value so far, including `value`."""
    sign: int
    """1 if lower is better, -1 if higher is."""
    epoch: float
    seconds: float = 0.0
    train_loss: float | None = None

    def compute_gain(self, reference: float) -> float:
        """Return how much better `value` is than `reference`, or -inf if `value` is not finite."""
        return self.sign * (reference - self.value) if math.isfinite(self.value) else -math.inf

    @property
    def relative_excess(self) -> float:
        """How much worse `value` is than `best`, as a fraction of `best`."""
        if self.best is None:
            return math.inf
        return _divide_by_magnitude(-self.compute_gain(self.best), self.best)


def _divide_by_magnitude(numerator: float, denominator: float) -> float:
    """Return `numerator / abs(denominator)`, where 0 / 0 is 0 and any other division by zero is inf."""
    if denominator:
        return numerator / abs(denominator)
    return math.inf if numerator else 0.0


class Rule(Protocol):
    name: ClassVar[str]

    def update(self, state: RuleState, check: MetricCheck) -> RuleUpdate:
        """Return the state after `check` and the cause of a stop, if any. `state` is empty at the first check."""


def validate_number(name: str, value: float, minimum: float = -math.inf, *, is_integer: bool = False) -> None:
    """Raise unless `value`, of the parameter `name`, is a finite number of at least `minimum`."""
    has_valid_type = isinstance(value, Integral if is_integer else Real) and not isinstance(value, bool)
    if has_valid_type and math.isfinite(value) and value >= minimum:
        return
    expected = "an integer" if is_integer else "a finite number"
    if math.isfinite(minimum):
        expected += f" of at least {minimum:g}"
    raise SettingError(f"{name} must be {expected}, got {value!r}.", name)


def validate_positive(name: str, value: float) -> None:
    validate_number(name, value)
    if value <= 0:
        raise SettingError(f"{name} must be above 0, got {value!r}.", name)


@dataclass(frozen=True)
class Patience:
    """Stop after `patience` successive checks without an improvement.

    Args:
        patience: The number of checks without an improvement that stops the run.
        min_delta: The margin by which a value must beat the last improvement, so that small steady gains add up.
        relative: Whether `min_delta` is a fraction of the last improvement's value.
        min_epochs: The first epoch at which the run can stop. Only a check without an improvement stops it.
        baseline: As in Keras, an improvement that does not also beat this value does not reset the count.
    """

    patience: int = 10
    min_delta: float = 0.0
    relative: bool = False
    min_epochs: float = 0
    baseline: float | None = None
    name: ClassVar[str] = "patience"

    def __post_init__(self) -> None:
        validate_number("patience", self.patience, 0, is_integer=True)
        validate_number("min_delta", self.min_delta, 0)
        validate_number("min_epochs", self.min_epochs, 0)
        if self.baseline is not None:
            validate_number("baseline", self.baseline)

    def update(self, state: RuleState, check: MetricCheck) -> RuleUpdate:
        reference = state.get("reference")
        wait_count = state.get("waited", 0) + 1
        if self._is_improvement(check, reference):
            if self._is_improvement(check, self.baseline):
                wait_count = 0
            return {"reference": check.value, "waited": wait_count}, None
        state = {"reference": reference, "waited": wait_count}
        if wait_count < self.patience or check.epoch < self.min_epochs:
            return state, None
        return state, self._format_cause(check.monitor, wait_count)

    def _is_improvement(self, check: MetricCheck, reference: float | None) -> bool:
        if reference is None:
            return math.isfinite(check.value)
        return check.compute_gain(reference) > self.min_delta * (abs(reference) if self.relative else 1)

    def _format_cause(self, monitor: str, wait_count: int) -> str:
        cause = f"{monitor} had not improved"
        if self.min_delta:
            margin = f"{self.min_delta * 100:g}%" if self.relative else f"{self.min_delta:g}"
            cause += f" by more than {margin}"
        if self.baseline is not None:
            cause += f" past the baseline of {self.baseline:g}"
        return f"{cause} for {format_count(wait_count, 'check')}"


@dataclass(frozen=True)
class Target:
    """Stop once the monitored metric is at least as good as `value`."""

    value: float
    name: ClassVar[str] = "target"

    def __post_init__(self) -> None:
        validate_number("value", self.value)

    def update(self, state: RuleState, check: MetricCheck) -> RuleUpdate:
        if check.compute_gain(self.value) >= 0:
            return state, f"{check.monitor} reached its target of {self.value:g}"
        return state, None


@dataclass(frozen=True)
class Divergence:
    """Stop at the first value that is not finite, or is worse than `threshold`."""

    threshold: float | None = None
    name: ClassVar[str] = "diverged"

    def __post_init__(self) -> None:
        if self.threshold is not None:
            validate_number("threshold", self.threshold)

    def update(self, state: RuleState, check: MetricCheck) -> RuleUpdate:
        if not math.isfinite(check.value):
            return state, f"training diverged ({check.monitor} is {check.value})"
        if self.threshold is not None and check.compute_gain(self.threshold) < 0:
            return state, f"training diverged ({check.monitor} is {check.value:.4g}, past {self.threshold:g})"
        return state, None


@dataclass(frozen=True)
class TimeLimit:
    """Stop at the first check after `minutes` of training."""

    minutes: float
    name: ClassVar[str] = "max_minutes"

    def __post_init__(self) -> None:
        validate_positive("minutes", self.minutes)

    def update(self, state: RuleState, check: MetricCheck) -> RuleUpdate:
        if check.seconds >= self.minutes * 60:
            return state, f"the limit of {format_count(self.minutes, 'minute')} had passed"
        return state, None


@dataclass(frozen=True)
class GL:
    """Stop when the generalisation loss, 100 × (value / best - 1), exceeds `alpha`.

    Like `PQ` and `UP`, it is from Lutz Prechelt, "Early Stopping - But When?" (1998). One noisy check can trigger it.
    """

    alpha: float = 5.0
    name: ClassVar[str] = "gl"

    def __post_init__(self) -> None:
        validate_number("alpha", self.alpha, 0)

    def update(self, state: RuleState, check: MetricCheck) -> RuleUpdate:
        loss = 100 * check.relative_excess
        if loss > self.alpha:
            return state, f"{check.monitor} was {loss:.3g}% worse than its best, past the limit of {self.alpha:g}%"
        return state, None


@dataclass(frozen=True)
class PQ:
    """Stop when the quotient of generalisation loss and training progress exceeds `alpha` at the end of a strip.

    Progress is 1000 × (mean / minimum - 1) of the training loss over a strip of `strip` checks, so the rule does not
    trigger while the training loss still falls fast.
    """

    alpha: float = 1.0
    strip: int = 5
    name: ClassVar[str] = "pq"

    def __post_init__(self) -> None:
        validate_number("alpha", self.alpha, 0)
        validate_number("strip", self.strip, 2, is_integer=True)

    def update(self, state: RuleState, check: MetricCheck) -> RuleUpdate:
        if check.train_loss is None:
            raise SettingError("PQ needs the training loss at every check, as train_loss.", "pq")
        train_losses = [*state.get("losses", []), check.train_loss]
        if len(train_losses) < self.strip:
            return {"losses": train_losses}, None
        min_loss = min(train_losses)
        mean_excess = sum(loss - min_loss for loss in train_losses) / self.strip
        progress = _divide_by_magnitude(1000 * mean_excess, min_loss)
        threshold = self.alpha * progress if self.alpha else 0  # 0 × inf would be NaN
        generalisation_loss = 100 * check.relative_excess
        if generalisation_loss > threshold:
            return {}, f"{check.monitor} was {generalisation_loss:.3g}% worse than its best while training stalled"
        return {}, None


@dataclass(frozen=True)
class UP:
    """Stop when the monitored metric got worse over each of `strips` successive strips of `strip` checks."""

    strips: int = 2
    strip: int = 5
    name: ClassVar[str] = "up"

    def __post_init__(self) -> None:
        validate_number("strips", self.strips, 1, is_integer=True)
        validate_number("strip", self.strip, 1, is_integer=True)

    def update(self, state: RuleState, check: MetricCheck) -> RuleUpdate:
        reference = state.get("last")
        rise_count = state.get("rises", 0)
        check_count = state.get("checks", 0) + 1
        if check_count % self.strip == 0:
            is_finite = math.isfinite(check.value)
            is_worse = not is_finite or (reference is not None and check.compute_gain(reference) < 0)
            rise_count = rise_count + 1 if is_worse else 0
            if is_finite:
                reference = check.value
        state = {"last": reference, "rises": rise_count, "checks": check_count}
        if check_count % self.strip or rise_count < self.strips:
            return state, None
        span = f"{format_count(self.strips, 'strip')} of {format_count(self.strip, 'check')}"
        return state, f"{check.monitor} got worse over {span}"
