"""The adapter for the default policy, and the one constructor that declares its options."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, get_args

from stopwell.integrations.adapter import MAX_WARMUP_PAUSE_EPOCHS, Adapter, AdapterState, verify_outcome
from stopwell.integrations.checkpoints import SelectionMetric
from stopwell.integrations.model_handle import ModelHandle
from stopwell.stopping.auto import AutoStopper, create_auto_monitor
from stopwell.stopping.monitor import Monitor, Outcome
from stopwell.stopping.plateau import Plateau
from stopwell.stopping.rules import Rule
from stopwell.stopping.stopper import Budget, StepsPerEpoch
from stopwell.stopping.validation import Validation, assess_validation, average_metrics


class AutoOptions(TypedDict, total=False):
    """The keywords that a subclass forwards to `AutoAdapter.__init__`.

    `give_back` is not among them, because a hand-written loop passes it to `batches`.
    """

    effort: float
    max_steps: int | None
    max_minutes: float | None
    monitor: str | None
    mode: str | None
    verbose: bool


class AutoAdapter(Adapter):
    """An adapter that follows each optimizer step, validates when a check is due, and cools the learning rate."""

    _stopper: AutoStopper

    def __init__(
        self,
        *rules: Rule,
        effort: float = 1.0,
        give_back: bool = False,
        max_steps: int | None = None,
        max_minutes: float | None = None,
        monitor: str | None = None,
        mode: str | None = None,
        verbose: bool = True,
    ) -> None:
        """Configure the default policy.

        Args:
            rules: `Target` or `Divergence` rules, which may end training before a plateau.
            effort: How long to pursue small gains. Doubling it halves the minimum gain per epoch.
            give_back: Whether the learning-rate cooldown trains on the validation rows too.
            max_steps: The budget in optimizer steps, including the cooldown.
            max_minutes: The budget in wall-clock minutes, including the cooldown.
            monitor: The name of the metric to monitor.
            mode: "min" or "max". By default it is inferred from the name of the metric.
            verbose: Whether to print why training stopped.
        """
        super().__init__(*rules, monitor=monitor, mode=mode, verbose=verbose)
        self._budget = Budget(max_steps=max_steps, max_minutes=max_minutes)
        self._plateau = Plateau(effort)
        self._trains_on_valid = give_back
        self.curve: list[dict[str, float]] = []
        """The epoch and the metrics of each validation check."""
        self._rates_before_cooldown: list[float] = []
        """Empty until the cooldown begins."""

    @property
    def temperature(self) -> float:
        """The divisor that calibrates the final model's logits."""
        return self._stopper.temperature if self._has_stopper else 1.0

    def _create_monitor(self, rules: Sequence[Rule], metric: str, mode: str | None) -> Monitor:
        return create_auto_monitor(rules, metric, mode)

    def _start_stopper(
        self,
        model_handle: ModelHandle,
        steps_per_epoch: StepsPerEpoch,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        min_steps: float = 0,
        check_cost: float = 0,
    ) -> None:
        """Begin a fit within the framework's own `max_epochs`, `max_steps` and `min_steps`.

        `check_cost` is the number of optimizer steps that process as many rows as one validation check.
        """
        budget = Budget(
            max_epochs=_get_tightest_limit(self._budget.max_epochs, max_epochs),
            max_steps=_get_tightest_limit(self._budget.max_steps, max_steps),
            max_minutes=self._budget.max_minutes,
        )
        stopper = AutoStopper(
            model_handle.weights,
            self._monitor,
            self._run_check_validation,
            steps_per_epoch,
            budget,
            self._plateau,
            model_handle.update_batch_norm,
            min_steps,
            give_back=self._trains_on_valid,
            check_cost=check_cost,
        )
        self._begin_fit(model_handle, stopper)

    def _get_state(self) -> AdapterState:
        return super()._get_state() | {"curve": list(self.curve), "full_rates": list(self._rates_before_cooldown)}

    def _set_state(self, state: Mapping[str, Any]) -> None:
        super()._set_state(state)
        self.curve = list(state.get("curve", []))
        self._rates_before_cooldown = list(state.get("full_rates", []))

    def _run_check_validation(self) -> Validation:
        validation = self._run_validation()
        assert validation is not None
        if self._selector.is_unverified:
            self._verify_monitor(assess_validation(validation, calibrate=False).metrics)
        return validation

    def _verify_outcome(self, outcome: Outcome, validation: Validation | None) -> Outcome:
        unused_validations = [] if validation is None else [validation]

        def measure_metrics() -> dict[str, float]:
            result = unused_validations.pop() if unused_validations else self._run_validation()
            return {} if result is None else assess_validation(result, calibrate=True).metrics

        return verify_outcome(outcome, measure_metrics)

    def _get_final_value(self, metric: SelectionMetric) -> float | None:
        if not self._selector.is_monitored(metric):
            return None
        # `outcome.best_value` may be calibrated, or from before a cooldown on the validation rows.
        return average_metrics(self._model_handle.all_gather(self._evaluate_model())).get(self._monitor.metric)

    def _get_cooldown_epoch(self) -> float | None:
        return self._stopper.cooldown_epoch

    def _prepare_step(self) -> None:
        """Track the warm-up, and limit the learning rates during the cooldown. A scheduler may set lower ones.

        It is idempotent within a step.
        """
        stopper = self._stopper
        model_handle = self._model_handle
        if not self._rates_before_cooldown and not stopper.warmup.is_over:
            total_rate = sum(model_handle.get_learning_rates())
            max_pause_steps = float(MAX_WARMUP_PAUSE_EPOCHS * stopper.steps_per_epoch)
            stopper.warmup.record_rate(stopper.step, total_rate, model_handle.get_target_rate(), max_pause_steps)
        factor = float(stopper.get_rate_factors(1)[0])
        if factor < 1:
            if not self._rates_before_cooldown:
                self._rates_before_cooldown = model_handle.get_learning_rates()
            model_handle.limit_learning_rates([rate * factor for rate in self._rates_before_cooldown])

    def _record_steps(self, step_count: int, train_metrics: Mapping[str, float] | None = None) -> None:
        """Advance the stopper by `step_count` optimizer steps, and run a validation check if one is due."""
        if self._budget.max_minutes:
            self._sync_clock()
        if step_count and not self._stopper.stopped:
            self._record_check(self._stopper.process_steps(step_count, train_metrics))

    def _record_check(self, metrics: Mapping[str, float] | None) -> None:
        if metrics:
            self.curve.append({"epoch": self._stopper.epoch, **metrics})
            self._emit_check(metrics)

    def _end_fit(self) -> None:
        stopper = self._stopper
        if not stopper.stopped and stopper.step > stopper.checked_step:  # another callback has ended the fit
            self._record_check(stopper.check())
        self._model_handle.restore_learning_rates(self._rates_before_cooldown)
        super()._end_fit()

    def _abort_fit(self) -> None:
        self._model_handle.restore_learning_rates(self._rates_before_cooldown)
        super()._abort_fit()


def _get_tightest_limit(*limits: int | None) -> int | None:
    """Return the smallest of `limits`, among which None and 0 mean no limit."""
    return min(filter(None, limits), default=None)


def expand_options[Constructor: Callable[..., None]](constructor: Constructor) -> Constructor:
    """Show the keywords behind `**options: Unpack[AutoOptions]` to `help()` and `inspect.signature`.

    Their defaults and descriptions are those of `AutoAdapter.__init__`. The docstring of `constructor` must end with
    its `Args` section.
    """
    signature = inspect.signature(constructor)
    *parameters, options = signature.parameters.values()
    option_names = get_args(options.annotation)[0].__optional_keys__
    inherited = inspect.signature(AutoAdapter.__init__).parameters
    parameters += [parameter for name, parameter in inherited.items() if name in option_names]
    vars(constructor)["__signature__"] = signature.replace(parameters=parameters)
    if constructor.__doc__:  # None under `python -OO`
        names = {parameter.name for parameter in parameters}
        lines = (inspect.getdoc(AutoAdapter.__init__) or "").splitlines()
        descriptions = [line for line in lines if line.strip().partition(":")[0] in names]
        constructor.__doc__ = "\n".join([inspect.cleandoc(constructor.__doc__), *descriptions])
    return constructor
