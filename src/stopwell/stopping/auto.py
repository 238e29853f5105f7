"""The default policy: validate averaged, calibrated weights, and cool down the learning rate before stopping.

docs/stopping.md gives the reasons for each part.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from stopwell.core.errors import StopwellError
from stopwell.stopping.monitor import Cooldown, Monitor, Outcome
from stopwell.stopping.plateau import Plateau, PlateauState, is_within_noise
from stopwell.stopping.rules import Divergence, Rule, Target
from stopwell.stopping.stopper import Budget, StepDrivenStopper, StepsPerEpoch, Weights
from stopwell.stopping.validation import Assess, Validation, assess_validation

AVERAGE_INTERVAL_STEPS = 4
AVERAGE_EXPONENT = 12
"""Step t has the weight t ** AVERAGE_EXPONENT in the average, which so spans about the last twelfth of the run."""
CHECK_INTERVAL_FRACTION = 0.125
"""The interval between checks grows as this fraction of the steps so far."""
MIN_CHECK_INTERVAL_STEPS = 20
MIN_FULL_RATE_STEPS = 160
"""Steps at the full learning rate before a plateau counts, so that a tiny dataset does not stop by chance."""
COOLDOWN_FRACTION = 0.2
"""The length of the cooldown, as a fraction of the steps before it."""
BATCH_NORM_BATCHES = 8
"""The number of batches from which batch-norm statistics are recomputed before a check."""


def create_auto_monitor(rules: Sequence[Rule], monitor: str, mode: str | None = None) -> Monitor:
    """Return a monitor for the default policy. `rules` may hold only `Target` and `Divergence`."""
    for rule in rules:
        if not isinstance(rule, Target | Divergence):
            raise StopwellError(
                f"the default policy detects the plateau itself, so it does not accept the rule {rule!r}. "
                "It takes Target and Divergence, and a time limit as max_minutes."
            )
    # Once the weights are not finite, their average never recovers.
    return Monitor([*rules, Divergence()], monitor, mode)


class AutoStopper(StepDrivenStopper):
    """The stopper of the default policy."""

    STORED_NAME = "AutoStopper"
    STORED_ATTRIBUTES = StepDrivenStopper.STORED_ATTRIBUTES | {
        "gain": "plateau_state",
        "plateau_at": "plateau_at",
        "check_cost": "check_cost",
        "rollback_to": "rollback_to",
        "timed_cooldown_step": "timed_cooldown_step",
        "unaveraged_step": "unaveraged_step",
    }

    def __init__(
        self,
        weights: Weights,
        monitor: Monitor,
        validate: Callable[[], Validation],
        steps_per_epoch: StepsPerEpoch,
        budget: Budget,
        plateau: Plateau,
        update_batch_norm: Callable[[], None],
        min_steps: float = 0,
        check_every: int | None = None,
        assess: Assess = assess_validation,
        give_back: bool = False,
        check_cost: float = 0.0,
    ) -> None:
        """With `give_back`, the caller must train on train + validation while `is_training_on_valid` is true."""
        super().__init__(weights, monitor, validate, steps_per_epoch, budget, check_every, assess)
        self.plateau = plateau
        self.plateau_state: PlateauState = {}
        self.update_batch_norm = update_batch_norm
        self.min_steps = min_steps
        self.give_back = give_back
        self.check_cost = check_cost
        """The number of steps that process as many rows as one check."""
        self.plateau_at: tuple[int, float] | None = None
        """The step and epoch at which a plateau began the cooldown."""
        self.rollback_to: tuple[int, float] | None = None
        """The step and epoch of the earlier check from which that cooldown started, if any."""
        self.timed_cooldown_step: int | None = None
        """The step at which a limit on time began a cooldown."""
        self.unaveraged_step: int | None = None
        """The step of the final check, which is of the live weights."""
        weights.set_average(weights.get())
        self._plan_cooldown()

    def set_steps_per_epoch(self, steps_per_epoch: StepsPerEpoch) -> None:
        if steps_per_epoch != self.steps_per_epoch:
            self.steps_per_epoch = steps_per_epoch
            self._plan_cooldown()

    def _plan_cooldown(self) -> None:
        self.last_step = self.budget.get_last_step(self.steps_per_epoch)
        self._planned_cooldown_step = self.last_step / (1 + COOLDOWN_FRACTION)
        if self.plateau_at:
            self._planned_cooldown_step = self.plateau_at[0]
            self.last_step = min(self.last_step, math.ceil(self._planned_cooldown_step * (1 + COOLDOWN_FRACTION)))

    def get_rate_factors(self, step_count: int) -> np.ndarray:
        deadline = self._get_deadline()
        time_factor = 1.0
        if math.isfinite(deadline):
            time_factor = float(np.clip((1 - self.seconds / deadline) * (1 + 1 / COOLDOWN_FRACTION), 0, 1))
            self.is_cut_short |= time_factor < 1 and self._is_time_limit_first
        if math.isinf(self.last_step):
            return np.full(step_count, time_factor)
        remaining_steps = self.last_step - np.arange(self.step, self.step + step_count)
        return np.clip(remaining_steps / (self.last_step - self._planned_cooldown_step), 0, time_factor)

    def get_ema_rates(self, step_count: int) -> np.ndarray:
        steps = np.arange(self.step + 1, self.step + step_count + 1)
        ema_rates = (AVERAGE_EXPONENT + 1) / (steps // AVERAGE_INTERVAL_STEPS + AVERAGE_EXPONENT)
        return np.where(steps % AVERAGE_INTERVAL_STEPS, 0, ema_rates)

    def process_steps(
        self, step_count: int, train_metrics: Mapping[str, float] | None = None
    ) -> dict[str, float] | None:
        """Update the average after `step_count` steps of an external loop. Return a check's metrics if one was due."""
        ema_rate = float(1 - np.prod(1 - self.get_ema_rates(step_count)))
        if ema_rate:
            self.weights.update_average(ema_rate)
        return self.check(train_metrics) if self.advance_steps(step_count) else None

    def advance_steps(self, step_count: int) -> bool:
        is_check_due = super().advance_steps(step_count)
        if self.timed_cooldown_step is None and self.step < self._planned_cooldown_step and self.is_cooling:
            self.timed_cooldown_step = self.step
        return is_check_due

    @property
    def is_cooling(self) -> bool:
        return bool(self.step >= self._planned_cooldown_step or self.get_rate_factors(1)[0] < 1)

    @property
    def is_training_on_valid(self) -> bool:
        return self.give_back and self.plateau_at is not None

    @property
    def cooldown_epoch(self) -> float | None:
        start_step = self._get_cooldown_start()
        return None if start_step is None else self._convert_to_epoch(start_step)

    def _get_cooldown_start(self) -> int | None:
        """Return the number of steps before the cooldown, or None if it has taken no step yet."""
        start_step = self.timed_cooldown_step or self._planned_cooldown_step
        return math.floor(round(start_step, 6)) if self.step > start_step else None

    @property
    def status(self) -> str:
        if not self.is_cooling:
            return ""
        return "cooling down on train and valid" if self.is_training_on_valid else "cooling down"

    def _can_start_cooldown(self) -> bool:
        min_steps = max(self.min_steps, max(self.warmup.until, 0) + MIN_FULL_RATE_STEPS)
        return self.step >= min_steps and not self.is_cooling and not self.stopped

    def _get_check_interval(self) -> int:
        if self.is_training_on_valid:
            return int(self.last_step)
        min_interval = max(MIN_CHECK_INTERVAL_STEPS, self.steps_per_epoch // 8, self.check_cost)
        return self.check_every or math.ceil(max(min_interval, CHECK_INTERVAL_FRACTION * self.checked_step))

    @contextmanager
    def _load_candidate(self, use_average: bool) -> Iterator[None]:
        """Load the weights to validate into the model, and restore the live weights on exit."""
        live_weights = self.weights.get()
        try:
            if use_average and self.step >= AVERAGE_INTERVAL_STEPS:
                self.weights.set(self.weights.get_average())
            self.update_batch_norm()
            yield
        finally:
            self.weights.set(live_weights)

    def compute_metrics(self) -> dict[str, float]:
        with self._load_candidate(use_average=True):
            return self.assess(self.validate(), calibrate=True).metrics

    def _run_check(self, train_metrics: Mapping[str, float], is_final: bool) -> dict[str, float]:
        monitor = self.monitor
        if self.is_training_on_valid:
            assert monitor.state.last
            monitor.state.last = {"epoch": self.epoch, "step": self.step, "value": monitor.state.last["value"]}
            if is_final:
                self._validate_cooldown()
            return {}
        if is_final:
            self.unaveraged_step = self.step
        # At a learning rate of zero the live weights have converged, and the average only lags behind them.
        with self._load_candidate(use_average=not is_final):
            assessment = self.assess(self.validate(), calibrate=True)
            metrics = self._record_assessment(assessment, train_metrics)
            value = metrics[monitor.metric]
            standard_error = assessment.standard_errors.get(monitor.metric, 0.0)
            self.plateau_state = self.plateau.update(self.plateau_state, self.step, value)
            is_plateau = self._can_start_cooldown() and self.plateau.is_reached(
                self.plateau_state, monitor.sign, standard_error, float(self.steps_per_epoch)
            )
            # The best of many checks has an optimistic bias, so a later one only has to be within noise of it.
            is_near_best = self._is_near_best(value, standard_error)
            if is_near_best and (is_final or is_plateau) and monitor.state.best != monitor.state.last:
                monitor.select_last_check()
                self.best = self.weights.get()
                self.temperature = assessment.temperature
        if is_plateau:
            self._start_cooldown(roll_back=not is_near_best)
        return metrics

    def _start_cooldown(self, roll_back: bool) -> None:
        """Start the cooldown from the live weights or, with `roll_back`, from the best ones."""
        self.plateau_at = (self.step, self.epoch)
        self._plan_cooldown()
        if roll_back and self.best is not None:
            self.weights.set(self.best)
            self.weights.set_average(self.best)
            self._record_rollback()

    def _record_rollback(self) -> None:
        best = self.monitor.state.best
        if best and best["step"] is not None and self.plateau_at and best["step"] < self.plateau_at[0]:
            self.rollback_to = (best["step"], best["epoch"])

    def _is_near_best(self, value: float, standard_error: float) -> bool:
        best_value = self.monitor.best_value
        return best_value is not None and is_within_noise(value, best_value, self.monitor.sign, standard_error)

    def _validate_cooldown(self) -> None:
        """Set `final`, unless the weights score worse on the validation rows although they have trained on them."""
        with self._load_candidate(use_average=False):
            assessment = self.assess(self.validate(), calibrate=True)
            metric = self.monitor.metric
            if metric in assessment.metrics:
                standard_error = assessment.standard_errors.get(metric, 0.0)
                is_accepted = self._is_near_best(assessment.metrics[metric], standard_error)
            else:  # the monitored metric is a training metric
                is_accepted = all(map(math.isfinite, assessment.metrics.values()))
            self.final = self.weights.get() if is_accepted else None

    def _get_stop_reason(self) -> tuple[str, str]:
        if self.plateau_at and self.step >= self.last_step:
            return "plateau", f"{self.monitor.metric} had reached a plateau"
        return super()._get_stop_reason()

    def _build_outcome(self) -> Outcome:
        outcome = super()._build_outcome()
        best_step = outcome.best_step or 0
        is_averaged = best_step >= AVERAGE_INTERVAL_STEPS and best_step != self.unaveraged_step
        start_step = self._get_cooldown_start()
        if start_step is None:
            return outcome.replace_fields(is_averaged=is_averaged)
        rollback_step, rollback_epoch = self.rollback_to or (None, None)
        cooldown = Cooldown(
            start_epoch=self.plateau_at[1] if self.plateau_at else self._convert_to_epoch(start_step),
            start_step=start_step,
            end_epoch=self.epoch,
            end_step=self.step,
            is_kept=self.final is not None or best_step > start_step,
            trained_on_valid=self.is_training_on_valid,
            rollback_epoch=rollback_epoch,
            rollback_step=rollback_step,
        )
        shipped_steps = best_step if self.final is None else self.step
        if cooldown.is_kept and rollback_step is not None:
            shipped_steps -= start_step - rollback_step
        return outcome.replace_fields(is_averaged=is_averaged, cooldown=cooldown, shipped_steps=shipped_steps)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["weights"]["average"] = self.weights.get_average()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.weights.set_average(state["weights"]["average"])
        self._plan_cooldown()
        if "rollback_to" not in state["pace"]:  # a state of release 0.2
            self._record_rollback()
            self.unaveraged_step = self.step if self.step >= self.last_step else None
