"""Stoppers, which apply a monitor to a model: they keep its best weights, schedule checks and enforce a budget."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass
from fractions import Fraction
from time import monotonic
from typing import Any, ClassVar, Protocol, SupportsFloat, runtime_checkable

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.core.files import check_version
from stopwell.core.text import format_count
from stopwell.stopping.monitor import Monitor, MonitorState, Outcome
from stopwell.stopping.rules import validate_number, validate_positive
from stopwell.stopping.validation import Assess, Assessment, Validation, assess_validation
from stopwell.stopping.warmup import Warmup

STATE_FORMAT = 1
TIME_LIMIT_REASON = "time_limit"

type StepsPerEpoch = int | Fraction
"""Optimiser steps per epoch, which under gradient accumulation need not be an integer."""

Snapshot = dict[str, Any]
"""A copy of the weights that training changes. The values are the framework's arrays, and opaque to a stopper."""


class Weights(Protocol):
    """A model's live weights, and their running average, which `set_average` initialises."""

    def get(self) -> Snapshot: ...

    def set(self, snapshot: Snapshot, /) -> None: ...

    def get_average(self) -> Snapshot: ...

    def set_average(self, snapshot: Snapshot, /) -> None: ...

    def update_average(self, ema_rate: float, /) -> None:
        """Add `ema_rate` × (live weights - average) to the average."""


@runtime_checkable
class TreeEnsemble(Protocol):
    """The `Weights` of boosting, where a step is a round and there is no average."""

    def count_trees(self) -> int:
        """Return the number of trees in the live weights."""


class Stopper:
    """The stopper of one run whose caller decides when to check."""

    STORED_NAME: ClassVar[str] = "Stopper"
    """Identifies the class in a saved state, so it must not change."""

    def __init__(self, weights: Weights, monitor: Monitor) -> None:
        self.weights = weights
        self.monitor = monitor
        monitor.reset_state()
        self.best: Snapshot | None = None
        self.final: Snapshot | None = None
        """The weights after a cooldown on train + validation. They ship instead of `best`."""
        self.temperature = 1.0
        """The divisor that calibrates the logits of `best`."""
        self.warmup = Warmup()
        self.epoch_unit = "round" if isinstance(weights, TreeEnsemble) else "epoch"
        """What messages call an epoch."""
        self.synchronized_seconds: float | None = None
        """The elapsed time that all processes of a distributed run use, so that they make the same decisions."""
        self._start_time = monotonic()

    @property
    def stopped(self) -> bool:
        return self.monitor.stopped

    @property
    def local_seconds(self) -> float:
        return monotonic() - self._start_time

    @property
    def seconds(self) -> float:
        return self.local_seconds if self.synchronized_seconds is None else self.synchronized_seconds

    def record_check(
        self,
        metrics: Mapping[str, SupportsFloat],
        epoch: float | None = None,
        step: int | None = None,
        too_early: bool = False,
        snapshot: Snapshot | None = None,
    ) -> bool:
        """Record `metrics` of the weights `snapshot`, by default the model's, and return whether they are the best."""
        is_best = not self.stopped and self.monitor.record_check(metrics, epoch, step, self.seconds, too_early)
        if is_best:
            self.best = self.weights.get() if snapshot is None else snapshot
        return is_best

    def finish(self, is_refit: bool = False) -> Outcome:
        """Load the selected weights into the model. With `is_refit`, a refit's weights will ship instead."""
        outcome = self._build_outcome()
        assert self.best is not None
        self.weights.set(self.best if self.final is None else self.final)
        if isinstance(self.weights, TreeEnsemble):
            outcome = outcome.replace_fields(tree_count=self.weights.count_trees(), is_averaged=False)
        return outcome.replace_fields(epoch_unit=self.epoch_unit, is_refit=is_refit)

    def _build_outcome(self) -> Outcome:
        return self.monitor.get_outcome()

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which is JSON-serialisable except for the snapshots under the key "weights"."""
        snapshots = {"best": self.best, "final": self.final}
        return {
            "format": STATE_FORMAT,
            "judging": self._format_signature(),
            "standing": asdict(self.monitor.state),
            "seconds": self.seconds,
            "warmup": asdict(self.warmup),
            "weights": {name: snapshot for name, snapshot in snapshots.items() if snapshot is not None},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(state["format"], STATE_FORMAT)
        signature = self._format_signature()
        if state["judging"] != signature:
            raise StopwellError(f"this state is for {state['judging']}, so {signature} cannot resume it.")
        self.monitor.state = MonitorState(**deepcopy(state["standing"]))
        self.best = state["weights"].get("best")
        self.final = state["weights"].get("final")
        self.warmup = Warmup(**state.get("warmup", {}))
        self._start_time = monotonic() - state["seconds"]

    def _format_signature(self) -> str:
        """Return the class, rules and metric, all of which a saved state must match."""
        rule_names = ", ".join(rule.name for rule in self.monitor.rules)
        return f"{self.STORED_NAME}({rule_names}) on {self.monitor.mode} {self.monitor.metric}"


@dataclass(frozen=True)
class Budget:
    max_epochs: int | None = None
    max_steps: int | None = None
    max_minutes: float | None = None

    def __post_init__(self) -> None:
        if self.max_epochs is not None:
            validate_number("max_epochs", self.max_epochs, 1, is_integer=True)
        if self.max_steps is not None:
            validate_number("max_steps", self.max_steps, 1, is_integer=True)
        if self.max_minutes is not None:
            validate_positive("max_minutes", self.max_minutes)

    def get_last_step(self, steps_per_epoch: StepsPerEpoch) -> float:
        """Return the last step that `max_epochs` and `max_steps` allow, or inf without either."""
        epoch_limit = math.ceil(self.max_epochs * steps_per_epoch) if self.max_epochs else math.inf
        return min(epoch_limit, self.max_steps or math.inf)

    def get_stop_reason(self, step: int, steps_per_epoch: StepsPerEpoch, epoch_unit: str) -> tuple[str, str]:
        """Return the stop reason and its cause for a run that exhausted this budget at `step`."""
        if step < self.get_last_step(steps_per_epoch):
            reason, unit = "max_minutes", "minute"
        elif self.max_steps and step >= self.max_steps:
            # Only a model that takes one step per epoch has another word for an epoch.
            reason, unit = "max_steps", "step" if epoch_unit == "epoch" else epoch_unit
        else:
            reason, unit = "max_epochs", epoch_unit
        return reason, f"the budget of {format_count(getattr(self, reason), unit)} was used up"


class StepDrivenStopper(Stopper):
    """A stopper that counts a run's steps, and validates it every `check_every` steps and after its last."""

    STORED_NAME = "PacedStopper"
    STORED_ATTRIBUTES: ClassVar[dict[str, str]] = {
        "step": "step",
        "checked_step": "checked_step",
        "temperature": "temperature",
    }
    """The attribute behind each key of a saved state's "pace". The keys must not change."""

    def __init__(
        self,
        weights: Weights,
        monitor: Monitor,
        validate: Callable[[], Validation],
        steps_per_epoch: StepsPerEpoch,
        budget: Budget,
        check_every: int | None = None,
        assess: Assess = assess_validation,
    ) -> None:
        """`assess` converts what `validate` returns to metrics. `check_every` defaults to one epoch."""
        super().__init__(weights, monitor)
        self.validate = validate
        self.steps_per_epoch = steps_per_epoch
        self.budget = budget
        self.check_every = check_every
        self.assess = assess
        self.step = 0
        self.checked_step = 0
        """The step of the latest check."""
        self.last_step = budget.get_last_step(steps_per_epoch)
        self.time_limit_seconds = math.inf
        """The value of `seconds` by which the study's `time_limit` requires the run to end."""
        self.is_cut_short = False
        """Whether `time_limit_seconds` has changed the run, which then depends on the machine's speed."""
        self._check_duration = 0.0
        self._advance_duration = 0.0
        self._advance_start_seconds = 0.0

    @property
    def epoch(self) -> float:
        """The epochs trained so far, which is an integer at the end of an epoch."""
        return self._convert_to_epoch(self.step)

    def _convert_to_epoch(self, step: int) -> float:
        full_epochs, remainder = divmod(step, self.steps_per_epoch)
        if not remainder:
            return int(full_epochs)
        digits = max(2, len(str(int(self.steps_per_epoch))) - 1)
        return round(float(step / self.steps_per_epoch), digits)

    @property
    def steps_to_check(self) -> int:
        """The steps that remain until the next check."""
        return int(min(self.checked_step + self._get_check_interval(), self.last_step)) - self.step

    @property
    def status(self) -> str:
        patience_left = self.monitor.patience_left
        return "" if patience_left is None else f"patience left {patience_left}"

    @property
    def cooldown_epoch(self) -> float | None:
        """The epoch at which the learning-rate cooldown began, if it has."""
        return None

    @property
    def is_training_on_valid(self) -> bool:
        """Whether the next steps must train on train + validation."""
        return False

    def get_rate_factors(self, step_count: int) -> np.ndarray:
        """Return the multiplier of the learning rate for each of the next `step_count` steps."""
        return np.ones(step_count)

    def get_ema_rates(self, step_count: int) -> np.ndarray:
        """Return the argument of `Weights.update_average` after each of the next `step_count` steps; 0 for no call."""
        return np.zeros(step_count)

    def advance_steps(self, step_count: int) -> bool:
        """Count `step_count` completed steps, and return whether a check is due."""
        self.step += step_count
        self._advance_duration = self.seconds - self._advance_start_seconds
        self._advance_start_seconds = self.seconds
        return self.steps_to_check <= 0 or self.seconds >= self._get_deadline()

    def check(self, train_metrics: Mapping[str, float] | None = None) -> dict[str, float]:
        """Validate the model, apply the rules, and return `train_metrics` with the validation metrics.

        The result is empty once the model has trained on the validation rows.
        """
        start_seconds = self.seconds
        is_final = self.step >= self.last_step or start_seconds >= self._get_deadline()
        metrics = self._run_check(train_metrics or {}, is_final)
        self.checked_step = self.step
        self._advance_start_seconds = self.seconds
        self._check_duration = self.seconds - start_seconds
        if is_final or self.seconds >= self._get_deadline():
            reason, cause = self._get_stop_reason()
            self.is_cut_short |= reason == TIME_LIMIT_REASON
            self.monitor.stop(reason, cause)
        return metrics

    def compute_metrics(self) -> dict[str, float]:
        """Return the validation metrics that a check would give now, without applying the rules."""
        return self.assess(self.validate(), calibrate=False).metrics

    def _run_check(self, train_metrics: Mapping[str, float], is_final: bool) -> dict[str, float]:
        return self._record_assessment(self.assess(self.validate(), calibrate=False), train_metrics)

    def _record_assessment(self, assessment: Assessment, train_metrics: Mapping[str, float]) -> dict[str, float]:
        metrics = {**train_metrics, **assessment.metrics}
        if self.record_check(metrics, self.epoch, self.step, too_early=self.step <= self.warmup.until):
            self.temperature = assessment.temperature
        return metrics

    def _get_check_interval(self) -> int:
        return self.check_every or math.ceil(self.steps_per_epoch)

    def _get_stop_reason(self) -> tuple[str, str]:
        if self.step < self.last_step and self._is_time_limit_first:
            return TIME_LIMIT_REASON, "its share of the study's time limit was used up"
        return self.budget.get_stop_reason(self.step, self.steps_per_epoch, self.epoch_unit)

    @property
    def _is_time_limit_first(self) -> bool:
        """Whether `time_limit_seconds` ends the run before `max_minutes` does."""
        return self.time_limit_seconds < 60 * (self.budget.max_minutes or math.inf)

    def _get_deadline(self) -> float:
        """Return the elapsed seconds at which the last check must start, to end within both limits on time."""
        limit = min(self.time_limit_seconds, 60 * (self.budget.max_minutes or math.inf))
        if math.isinf(limit):
            return math.inf
        reserve = 0.02 * limit + 1.5 * (self._check_duration + self._advance_duration)
        # Capped, because the first steps and the first check include one-off work such as tracing.
        # Under `time_limit` later members absorb an overrun, so the cap is too small to displace a whole cooldown.
        return limit - min(reserve, (0.08 if self._is_time_limit_first else 0.25) * limit)

    def state_dict(self) -> dict[str, Any]:
        attributes = {key: deepcopy(getattr(self, name)) for key, name in self.STORED_ATTRIBUTES.items()}
        return super().state_dict() | {"pace": attributes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for key, name in self.STORED_ATTRIBUTES.items():
            if key in state["pace"]:  # a state of an earlier release has fewer keys
                setattr(self, name, deepcopy(state["pace"][key]))
        self._advance_start_seconds = self.seconds
