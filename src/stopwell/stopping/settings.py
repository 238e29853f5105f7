"""The `stopping` section of an experiment."""

from collections.abc import Callable, Mapping
from typing import Literal, Self

from pydantic import Field, model_validator

from stopwell.core.errors import SettingError
from stopwell.core.settings import Count, NonNegative, Positive, Settings
from stopwell.metrics.registry import Direction, get_known_direction
from stopwell.stopping.auto import AutoStopper, create_auto_monitor
from stopwell.stopping.monitor import Monitor
from stopwell.stopping.plateau import Plateau
from stopwell.stopping.rules import GL, PQ, UP, Divergence, Patience, Rule, Target
from stopwell.stopping.stopper import Budget, StepDrivenStopper, Weights
from stopwell.stopping.validation import Assess, Validation

SIGNED_METRICS = ("_r2", "_qwk", "_error")
"""Suffixes of the metrics that can be negative. A custom metric named `error` may be any number."""
CLASSIC_KEYS = ("patience", "gl", "pq", "up")
CLASSIC_MAX_EPOCHS = 1000


def _get_default_max_epochs(values: Mapping[str, object]) -> int | None:
    """Return a budget for a classic rule that has none in `values`, since the rule may never trigger."""
    has_rule = any(values.get(key) is not None for key in (*CLASSIC_KEYS, "target"))
    has_budget = values.get("max_steps") or values.get("max_minutes")
    return CLASSIC_MAX_EPOCHS if values.get("policy") == "classic" and has_rule and not has_budget else None


class Stopping(Settings):
    policy: Literal["auto", "classic"] = "auto"
    """The default is `classic` if one of `CLASSIC_KEYS` is set."""
    monitor: str = "valid_loss"
    mode: Direction | None = None
    effort: Positive = 1.0
    give_back: bool = True
    """At a plateau, train on train + validation during the learning-rate cooldown."""
    patience: int | None = Field(default=None, ge=0)
    min_delta: NonNegative = 0.0
    relative: bool = False
    baseline: float | None = None
    min_epochs: NonNegative = 0
    target: float | None = None
    diverged_at: float | None = None
    gl: NonNegative | None = None
    pq: NonNegative | None = None
    up: Count | None = None
    strip: int = Field(default=5, ge=2)
    check_every: Count | None = None
    """The interval between validation checks, in steps."""
    max_steps: Count | None = None
    max_minutes: Positive | None = None
    max_epochs: Count | None = Field(default_factory=_get_default_max_epochs)

    @model_validator(mode="before")
    @classmethod
    def _infer_policy(cls, values: object) -> object:
        if isinstance(values, dict) and any(values.get(key) is not None for key in CLASSIC_KEYS):
            return {"policy": "classic", **values}
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        # Without a known direction the metric is custom or misspelt, which `Experiment.check_monitor` decides.
        direction = get_known_direction(self.monitor)
        if direction and self.mode not in (None, direction):
            raise SettingError(
                f"{self.monitor} needs mode {direction}; {self.mode} would keep the worst weights.", "mode"
            )
        self._check_unused_keys()
        if self.max_epochs and self.min_epochs > self.max_epochs:
            raise SettingError(f"{self.min_epochs:g} exceeds max_epochs, {self.max_epochs}.", "min_epochs")
        if direction and not self.monitor.endswith(SIGNED_METRICS):
            self._check_thresholds(direction)
        if self.policy == "classic" and self.budget == Budget():
            raise SettingError(
                "nothing is sure to stop this run. Add patience, or a budget such as max_epochs.", "policy"
            )
        return self

    def _check_unused_keys(self) -> None:
        is_auto = self.policy == "auto"
        has_patience = self.patience is not None
        requirements = [
            (CLASSIC_KEYS, not is_auto, "policy: classic"),
            (("min_delta", "relative", "baseline"), has_patience, "patience"),
            (("effort", "give_back"), is_auto, "the auto policy, which patience, gl, pq and up switch off"),
            (("min_epochs",), is_auto or has_patience, "patience or the auto policy"),
            (("strip",), self.pq is not None or self.up is not None, "pq or up"),
        ]
        for keys, is_met, requirement in requirements:
            for key in keys:
                if not is_met and getattr(self, key) != Stopping.model_fields[key].default:
                    raise SettingError(f"this has an effect only with {requirement}.", key)

    def _check_thresholds(self, direction: str) -> None:
        for key in ("target", "baseline", "diverged_at"):
            value = getattr(self, key)
            if value is not None and (value < 0 or (direction == "max" and value > 1)):
                valid_range = "between 0 and 1" if direction == "max" else "at 0 or above"
                raise SettingError(f"{self.monitor} lies {valid_range}, so it cannot reach {value:g}.", key)

    @property
    def budget(self) -> Budget:
        return Budget(self.max_epochs, self.max_steps, self.max_minutes)

    def _create_rules(self) -> list[Rule]:
        rules: list[Rule] = []
        if self.target is not None:
            rules.append(Target(self.target))
        # Patience counts a non-finite value as a check without an improvement. No other rule would end such a run.
        if self.diverged_at is not None or self.patience is None:
            rules.append(Divergence(self.diverged_at))
        if self.patience is not None:
            rules.append(Patience(self.patience, self.min_delta, self.relative, self.min_epochs, self.baseline))
        if self.gl is not None:
            rules.append(GL(self.gl))
        if self.pq is not None:
            rules.append(PQ(self.pq, self.strip))
        if self.up is not None:
            rules.append(UP(self.up, self.strip))
        return rules

    def create_stopper(
        self,
        weights: Weights,
        validate: Callable[[], Validation],
        assess: Assess,
        update_batch_norm: Callable[[], None],
        steps_per_epoch: int,
        warmup_steps: int,
        check_cost: float,
    ) -> StepDrivenStopper:
        rules = self._create_rules()
        if self.policy == "classic":
            monitor = Monitor(rules, self.monitor, self.mode)
            return StepDrivenStopper(weights, monitor, validate, steps_per_epoch, self.budget, self.check_every, assess)
        return AutoStopper(
            weights,
            create_auto_monitor(rules, self.monitor, self.mode),
            validate,
            steps_per_epoch,
            self.budget,
            Plateau(self.effort),
            update_batch_norm,
            min_steps=max(self.min_epochs * steps_per_epoch, warmup_steps),
            check_every=self.check_every,
            assess=assess,
            give_back=self.give_back,
            check_cost=check_cost,
        )
