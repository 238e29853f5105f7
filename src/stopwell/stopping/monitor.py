"""Apply stopping rules to a stream of validation checks, track the best check, and describe the outcome."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, SupportsFloat, TypedDict

from stopwell.core.errors import SettingError, StopwellError, format_unknown_choice
from stopwell.core.text import format_count
from stopwell.metrics.registry import get_loss_sign, infer_direction
from stopwell.stopping.rules import Divergence, MetricCheck, Patience, Rule, RuleState, TimeLimit


@dataclass(frozen=True)
class Cooldown:
    """The steps in which the default policy lowered the learning rate linearly. They count on after a rollback."""

    start_epoch: int | float
    start_step: int
    end_epoch: int | float
    end_step: int
    is_kept: bool
    """False if the weights that ship are from before the cooldown, because it made them worse or was interrupted."""
    trained_on_valid: bool = False
    """Whether it trained on train + validation. The curve then has no checks after `start_step`."""
    rollback_epoch: int | float | None = None
    """The earlier check whose weights the cooldown started from. None if it continued from those of `start_step`."""
    rollback_step: int | None = None


@dataclass(frozen=True)
class Outcome:
    """How a run ended. Epochs count from 1, and are fractions where a check fell inside one.

    The `best_*` fields are of the check whose validation scores are reported. Its weights ship, unless a cooldown on
    train + validation continued from them. In a record of release 0.2, the fields after `explanation` have defaults.
    """

    stop_reason: str
    stopped_epoch: int | float
    stopped_step: int | None
    best_epoch: int | float
    best_step: int | None
    best_value: float
    explanation: str
    """Formatted from the other fields."""
    monitor: str | None = None
    stop_cause: str | None = None
    """`stop_reason` as a clause."""
    selection: Literal["best", "within_noise"] | None = None
    """Whether the reported check is the optimum of the curve, or a later one that is within noise of the optimum."""
    optimum_epoch: int | float | None = None
    optimum_value: float | None = None
    is_averaged: bool = False
    """Whether the reported check was of a running average of the weights."""
    cooldown: Cooldown | None = None
    shipped_steps: int | None = None
    """The steps behind the weights that ship, without those that a rollback discarded. For boosting, rounds."""
    tree_count: int | None = None
    """For boosting, the trees that ship. An epoch is then a boosting round."""
    is_refit: bool = False
    """Whether the run only found the length of a refit, whose weights ship instead."""
    unreproduced_value: float | None = None
    """What the reported check gave, if the restored weights give another value. That one is then `best_value`."""

    @property
    def shipped_epochs(self) -> float:
        """`shipped_steps` in epochs, or `best_epoch` where the steps are not known."""
        if not self.best_step or self.shipped_steps is None:
            return self.best_epoch
        return self.best_epoch * (self.shipped_steps / self.best_step)

    def replace_fields(self, *, epoch_unit: str | None = None, **fields: Any) -> Self:
        """Return a copy with `fields` changed, and with `explanation` formatted again.

        `epoch_unit` is the explanation's word for an epoch. The default is "round" for boosting, and else "epoch".
        """
        outcome = replace(self, **fields)
        default_unit = "epoch" if outcome.tree_count is None else "round"
        return replace(outcome, explanation=_format_explanation(outcome, epoch_unit or default_unit))


def _format_explanation(outcome: Outcome, unit: str) -> str:
    cause = outcome.stop_cause
    cooldown = outcome.cooldown
    clauses = []
    if cooldown:
        start = f"{unit} {cooldown.start_epoch:g}"
        rows = " on train and valid together" if cooldown.trained_on_valid else ""
        if cooldown.rollback_epoch is None:
            clauses.append(f"the learning rate cooled from {start}{rows}")
            plateau_cause = f"{outcome.monitor} had levelled off by {start}"
        else:
            length = format_count(round(cooldown.end_epoch - cooldown.start_epoch, 2), unit)
            clauses.append(f"training went back to {unit} {cooldown.rollback_epoch:g} and cooled for {length}{rows}")
            plateau_cause = f"{outcome.monitor} was worse at {start} than at its best"
        if outcome.stop_reason == "plateau":
            cause = plateau_cause
        if not cooldown.is_kept:
            clauses.append("the cooldown was discarded")
    clauses.append(_format_shipped_weights(outcome, unit))
    if outcome.unreproduced_value is not None:
        clauses.append(
            f"their check gave {outcome.unreproduced_value:.4g}, which the restored weights do not reproduce"
        )
    return f"Stopped at {unit} {outcome.stopped_epoch:g} because {cause}; {'; '.join(clauses)}."


def _format_shipped_weights(outcome: Outcome, unit: str) -> str:
    weights = "weights" if outcome.tree_count is None else format_count(outcome.tree_count, "tree")
    check = f"{unit} {outcome.best_epoch:g}, with {outcome.monitor} {outcome.best_value:.4g}"
    if outcome.selection == "within_noise" and outcome.unreproduced_value is None:
        check += f", which is within noise of the best, {outcome.optimum_value:.4g} at {unit} {outcome.optimum_epoch:g}"
    averaged = "averaged " if outcome.is_averaged else ""
    if outcome.is_refit and outcome.shipped_epochs != outcome.best_epoch:  # a rollback discarded steps
        length = format_count(round(outcome.shipped_epochs, 2), unit)
        return f"the refit trains for {length}. Validation scores are those of {check}"
    if outcome.is_refit:
        return f"the refit trains up to {check}"
    if outcome.cooldown and outcome.cooldown.trained_on_valid and outcome.cooldown.is_kept:
        scored = "the averaged weights of " if outcome.is_averaged else ""
        return f"kept the {weights} after the cooldown. Validation scores are those of {scored}{check}"
    return f"kept the {averaged}{weights} of {check}"


class CheckRecord(TypedDict):
    """The position of a check, and its value of the monitored metric."""

    epoch: float
    step: int | None
    value: float


@dataclass
class MonitorState:
    """The mutable state of a `Monitor`. The field names are stored in checkpoints."""

    rules: list[RuleState] = field(default_factory=list)
    checks: int = 0
    """The number of checks so far."""
    last: CheckRecord | None = None
    best: CheckRecord | None = None
    stop: list[str] | None = None
    """The stop reason and its cause, as in `Outcome`."""
    optimum: CheckRecord | None = None
    """The check with the best value, once `select_last_check` has made another check `best`."""


class Monitor:
    """The evaluator of `rules` on the metric named `monitor`, for one run at a time."""

    def __init__(self, rules: Sequence[Rule], monitor: str = "valid_loss", mode: str | None = None) -> None:
        for rule in rules:
            if isinstance(rule, type) or not hasattr(rule, "name") or not hasattr(rule, "update"):
                raise StopwellError(f"expected a stopping rule such as Patience(10), got {rule!r}.")
        self.rules = list(rules)
        self.set_metric(monitor, mode)
        self.reset_state()

    def set_metric(self, metric: str, mode: str | None) -> None:
        """Select the metric, before the first check. Without a `mode`, the name `metric` must imply its direction."""
        self.metric = metric
        self.mode = infer_direction(metric, mode)
        self.sign = get_loss_sign(self.mode)

    def reset_state(self) -> None:
        self.state = MonitorState(rules=[{} for _ in self.rules])

    @property
    def stopped(self) -> bool:
        return self.state.stop is not None

    @property
    def best_value(self) -> float | None:
        return self.state.best["value"] if self.state.best else None

    @property
    def patience_left(self) -> int | None:
        """The checks without an improvement that would stop the run, or None without a `Patience` rule."""
        remaining_counts = [
            rule.patience - state.get("waited", 0)
            for rule, state in zip(self.rules, self.state.rules, strict=True)
            if isinstance(rule, Patience)
        ]
        return max(0, min(remaining_counts)) if remaining_counts else None

    def record_check(
        self,
        metrics: Mapping[str, SupportsFloat],
        epoch: float | None = None,
        step: int | None = None,
        seconds: float = 0,
        too_early: bool = False,
    ) -> bool:
        """Apply the rules to one check's `metrics`, and return whether it is the new best.

        `epoch` defaults to the number of checks. With `too_early`, only `Divergence` and `TimeLimit` can stop the run.
        """
        if self.metric not in metrics:
            raise SettingError(format_unknown_choice("metric", self.metric, metrics), "monitor")
        state = self.state
        value = float(metrics[self.metric])
        state.checks += 1
        if epoch is None:
            epoch = state.checks
        state.last = {"epoch": epoch, "step": step, "value": value}
        previous_best = self.best_value
        is_best = math.isfinite(value) and (previous_best is None or self.sign * value < self.sign * previous_best)
        if is_best:
            state.best = state.last
        train_loss = float(metrics["train_loss"]) if "train_loss" in metrics else None
        check = MetricCheck(self.metric, value, self.best_value, self.sign, epoch, seconds, train_loss)
        for index, rule in enumerate(self.rules):
            state.rules[index], cause = rule.update(state.rules[index], check)
            if cause and (not too_early or isinstance(rule, Divergence | TimeLimit)):
                self.stop(rule.name, cause)
        return is_best

    def select_last_check(self) -> None:
        """Report the latest check as the best, although an earlier one has a better value."""
        self.state.optimum = self._get_optimum()
        self.state.best = self.state.last

    def _get_optimum(self) -> CheckRecord | None:
        checks = [check for check in (self.state.best, self.state.optimum) if check]
        return min(checks, key=lambda check: self.sign * check["value"], default=None)

    def stop(self, reason: str, cause: str) -> None:
        """End the run with the name `reason` and the clause `cause`, unless it has already ended."""
        if self.state.stop is None:
            self.state.stop = [reason, cause]

    def get_outcome(self) -> Outcome:
        last = self.state.last
        best = self.state.best
        if last is None:
            raise StopwellError(f"{self.metric} was never checked, so there are no best weights.")
        if best is None:
            raise StopwellError(
                f"training diverged: {self.metric} was never finite, so there are no weights to keep. "
                "Try a lower learning rate."
            )
        reason, cause = self.state.stop or ("max_epochs", "training came to its end")
        if not math.isfinite(last["value"]):
            reason = Divergence.name
            cause = f"training diverged ({self.metric} is {last['value']})"
        optimum = self._get_optimum() or best
        return Outcome(
            stop_reason=reason,
            stopped_epoch=last["epoch"],
            stopped_step=last["step"],
            best_epoch=best["epoch"],
            best_step=best["step"],
            best_value=best["value"],
            explanation="",
            monitor=self.metric,
            stop_cause=cause,
            selection="best" if optimum is best else "within_noise",
            optimum_epoch=optimum["epoch"],
            optimum_value=optimum["value"],
            shipped_steps=best["step"],
        ).replace_fields()
