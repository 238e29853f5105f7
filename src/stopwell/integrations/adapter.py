"""The base of all adapters, and the adapter for classic rules.

An adapter creates a stopper for each fit, saves and resumes its state, restores and verifies the best weights, and
notifies the tracked run around it.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from stopwell.core.errors import StopwellError
from stopwell.integrations.checkpoints import MonitorSelector, SelectionMetric
from stopwell.integrations.model_handle import ModelHandle
from stopwell.stopping.listeners import LISTENERS, TrainingEndEvent
from stopwell.stopping.monitor import Monitor, Outcome
from stopwell.stopping.rules import Patience, Rule
from stopwell.stopping.stopper import Snapshot, Stopper
from stopwell.stopping.validation import (
    PerRowValidation,
    Validation,
    assess_validation,
    average_metrics,
    normalize_logged_metrics,
    normalize_metric_name,
)

type AdapterState = dict[str, Any]
"""Weight snapshots under `weights`, and JSON values under all other keys."""

MAX_WARMUP_PAUSE_EPOCHS = 2
"""How long a learning rate may stay constant below its target and still count as warming up."""
REPRODUCTION_TOLERANCE = 0.01
"""Relative. It allows for half precision, and for means over batches that are drawn in another order."""
DETERMINISM_TOLERANCE = 1e-4
"""Relative. If two validation passes differ by more, validation is stochastic and no single pass reproduces it."""


class Adapter:
    DEFAULT_MONITOR = "valid_loss"

    outcome: Outcome | None = None
    """How the last fit ended."""
    _model_handle: ModelHandle
    _stopper: Stopper
    _has_stopper = False
    """Whether any fit has begun, and so has set `_stopper` and `_model_handle`."""
    _is_fitting = False
    _pending_state: Mapping[str, Any] | None = None
    """The state that the next fit resumes from."""

    def __init__(self, *rules: Rule, monitor: str | None = None, mode: str | None = None, verbose: bool = True) -> None:
        """Configure the stopper.

        Args:
            rules: The stopping rules. The first that triggers ends training.
            monitor: The name of the metric to monitor.
            mode: "min" or "max". By default it is inferred from the name of the metric.
            verbose: Whether to print why training stopped.
        """
        super().__init__()
        self.verbose = verbose
        self._monitor = self._create_monitor(rules, self._format_metric_name(monitor or self.DEFAULT_MONITOR), mode)
        self._selector = MonitorSelector(self._monitor, bool(monitor or mode), self._format_metric_name)

    def state_dict(self) -> AdapterState:
        """Return the state from which `load_state_dict` resumes, including the best weights."""
        if self._pending_state is not None:
            return dict(self._pending_state)
        return self._get_state() if self._has_stopper else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict`: in the current fit if there is one, and otherwise in the next."""
        if state_dict and "standing" not in state_dict:
            raise StopwellError("state_dict is not a stopper's state. Pass the result of the stopper's state_dict().")
        if self._is_fitting and state_dict:
            self._set_state(state_dict)
        else:
            self._pending_state = state_dict or None

    # Implemented for each policy

    def _create_monitor(self, rules: Sequence[Rule], metric: str, mode: str | None) -> Monitor:
        raise NotImplementedError

    def _verify_outcome(self, outcome: Outcome, validation: Validation | None) -> Outcome:
        """Apply `verify_outcome` to the model's current weights. `validation`, if any, is a pass over them."""
        raise NotImplementedError

    def _get_final_value(self, metric: SelectionMetric) -> float | None:
        """Return the framework's value of `metric` for the final weights, or None if it was not monitored."""
        raise NotImplementedError

    def _get_cooldown_epoch(self) -> float | None:
        return None

    # Implemented for each framework

    def _format_metric_name(self, name: str) -> str:
        """Convert the framework's `name` of a metric to its name in a validation check."""
        return normalize_metric_name(name)

    def _find_selection_metrics(self) -> Iterable[SelectionMetric]:
        """Return the metrics by which the user told the framework to select its best checkpoint."""
        return ()

    def _run_validation(self, with_keys: bool = False) -> Validation | None:
        """Validate the model's current weights in all processes, or return None where the adapter cannot.

        With `with_keys`, the rows also have fingerprints of their inputs.
        """

    def _evaluate_model(self) -> dict[str, float]:
        """Return what the framework would log for the model's current weights, under normalized names."""
        return {}

    # The life cycle of a fit

    def _begin_fit(self, model_handle: ModelHandle, stopper: Stopper) -> None:
        state = self._pending_state
        self._pending_state = None
        if state is None:
            self._selector.select_metric(self._find_selection_metrics())
        self._model_handle = model_handle
        self._stopper = stopper
        self._has_stopper = True
        self._is_fitting = True
        self.outcome = None
        self._set_state(state or {})
        if LISTENERS:
            LISTENERS[-1].on_train_begin()

    def _get_state(self) -> AdapterState:
        return self._stopper.state_dict()

    def _set_state(self, state: Mapping[str, Any]) -> None:
        """Load `state`, which is empty for a fit that is not resumed."""
        if state:
            self._selector.resume_metric(state)
            self._stopper.load_state_dict(state)

    def _verify_monitor(self, metric_names: Collection[str]) -> None:
        if notice := self._selector.verify_metric(metric_names):
            self._print_message(notice)

    def _print_message(self, message: str) -> None:
        if self.verbose and self._model_handle.is_main_process:
            print(message)

    def _sync_clock(self) -> None:
        """Use the main process's elapsed time in all processes, so that they stop at the same step."""
        if self._model_handle.process_count > 1:
            self._stopper.synchronized_seconds = self._model_handle.all_gather(self._stopper.local_seconds)[0]

    def _emit_check(self, metrics: Mapping[str, float]) -> None:
        if not LISTENERS:
            return
        point = normalize_logged_metrics(metrics)
        if rates := self._model_handle.get_learning_rates():
            point["learning_rate"] = max(rates)
        last_check = self._monitor.state.last
        assert last_check is not None
        point["epoch"] = last_check["epoch"]
        point["step"] = last_check["step"] or self._monitor.state.checks
        LISTENERS[-1].on_check(point)

    def _end_fit(self) -> None:
        self._is_fitting = False
        stopper = self._stopper
        model_handle = self._model_handle
        outcome = stopper.finish()
        assert stopper.best is not None
        # Validation is a collective operation, so every process takes part if any has a listener.
        has_listener = any(model_handle.all_gather(bool(LISTENERS)))
        try:
            stopper.weights.set(stopper.best)
            model_handle.broadcast_weights()
            validation = self._run_validation(with_keys=True) if has_listener else None
            self.outcome = self._verify_outcome(outcome, validation)
        finally:
            self._restore_final_weights()
        self._print_message(self.outcome.explanation)
        rows = _get_rows(validation)
        final_rows = _get_rows(self._run_validation(with_keys=True)) if has_listener and stopper.final else rows
        if LISTENERS:
            event = TrainingEndEvent(
                outcome=self.outcome,
                temperature=stopper.temperature,
                cooldown_epoch=self._get_cooldown_epoch(),
                weights=model_handle.weights.as_arrays(stopper.final or stopper.best),
                rows=lambda: rows,
                trained_on_valid=bool(stopper.final),
                shipped_rows=lambda: final_rows,
            )
            LISTENERS[-1].on_train_end(event)

    def _restore_final_weights(self) -> None:
        """Load the final weights. Repeat it after any later callback, which may load an average or other weights."""
        snapshot = self._stopper.final or self._stopper.best
        assert snapshot is not None
        self._model_handle.weights.set(snapshot, skip_missing=True)  # a callback may have merged or pruned layers
        self._model_handle.broadcast_weights()

    def _abort_fit(self) -> None:
        """Restore the best weights after an exception. Without any, do nothing, so that no new error masks it."""
        self._is_fitting = False
        if self._stopper.best is not None:
            self._stopper.finish()


class ClassicAdapter(Adapter):
    """An adapter that applies stopping rules to the metrics that its framework's own validation logs."""

    _validated_weights: Snapshot | None = None
    """The weights of the framework's latest validation. A callback may have swapped in an average for it."""

    def _create_monitor(self, rules: Sequence[Rule], metric: str, mode: str | None) -> Monitor:
        return Monitor(rules or [Patience()], metric, mode)

    def _format_metric_name(self, name: str) -> str:
        return name

    def _verify_outcome(self, outcome: Outcome, validation: Validation | None) -> Outcome:
        try:
            return verify_outcome(
                outcome, lambda: average_metrics(self._model_handle.all_gather(self._evaluate_model()))
            )
        except Exception as error:  # the user's validation code may need the other callbacks; training has succeeded
            warnings.warn(f"The restored weights could not be validated again: {error!r}", stacklevel=2)
            return outcome

    def _get_final_value(self, metric: SelectionMetric) -> float | None:
        return self.outcome.best_value if self.outcome and self._selector.is_monitored(metric) else None

    def _start_stopper(self, model_handle: ModelHandle) -> None:
        self._validated_weights = None
        self._begin_fit(model_handle, Stopper(model_handle.weights, self._monitor))

    def _observe_metrics(
        self, metrics: Mapping[str, float], epoch: float | None, step: int | None = None, is_too_early: bool = False
    ) -> None:
        """Apply the rules to this process's `metrics`. With `is_too_early`, the framework does not allow a stop yet."""
        stopper = self._stopper
        model_handle = self._model_handle
        snapshot = self._validated_weights
        self._validated_weights = None
        if stopper.stopped:
            return
        check_index = self._monitor.state.checks
        metrics = average_metrics(model_handle.all_gather(dict(metrics)))
        self._verify_monitor(metrics)
        self._sync_clock()
        total_rate = sum(model_handle.get_learning_rates())
        stopper.warmup.record_rate(check_index, total_rate, model_handle.get_target_rate(), MAX_WARMUP_PAUSE_EPOCHS)
        stopper.record_check(metrics, epoch, step, is_too_early or check_index <= stopper.warmup.until, snapshot)
        self._emit_check(metrics)


def verify_outcome(outcome: Outcome, measure_metrics: Callable[[], Mapping[str, float]]) -> Outcome:
    """Return `outcome`, with the value that the restored weights do give if that is not its `best_value`.

    `measure_metrics` validates the restored weights, and returns metrics under their normalized names.
    """
    name = normalize_metric_name(outcome.monitor or "")
    first = measure_metrics()
    if name not in first or math.isclose(first[name], outcome.best_value, rel_tol=REPRODUCTION_TOLERANCE, abs_tol=1e-9):
        return outcome
    second = measure_metrics()
    compared_names = {name, "valid_loss"} & first.keys()
    if not all(math.isclose(first[key], second[key], rel_tol=DETERMINISM_TOLERANCE) for key in compared_names):
        return outcome
    warnings.warn(
        f"The restored weights give {name} {first[name]:.4g}, but their check gave {outcome.best_value:.4g}. "
        "Validation depends on state that the stopper cannot restore, such as an averaged copy of the model. "
        "Pass the stopper a model that contains all of that state.",
        stacklevel=2,
    )
    return outcome.replace_fields(best_value=first[name], unreproduced_value=outcome.best_value)


def _get_rows(validation: Validation | None) -> PerRowValidation | None:
    return None if validation is None else assess_validation(validation, calibrate=False).rows


def get_caller_locals(method_name: str, owner_type: type) -> Mapping[str, Any]:
    """Return the local variables of the innermost running `owner_type.method_name`, or an empty mapping.

    They hold the arguments that a framework does not pass on to its callbacks.
    """
    return _find_frame_locals(
        lambda frame: frame.f_code.co_name == method_name and isinstance(frame.f_locals.get("self"), owner_type)
    )


def get_function_locals(function: Callable[..., object]) -> Mapping[str, Any]:
    """Return the local variables of the innermost running call of `function`, or an empty mapping."""
    code = inspect.unwrap(function).__code__
    return _find_frame_locals(lambda frame: frame.f_code is code)


def _find_frame_locals(is_match: Callable[[FrameType], bool]) -> Mapping[str, Any]:
    frame = inspect.currentframe()
    while frame is not None and not is_match(frame):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


@contextmanager
def patch_method(instance: object, name: str, replacement: Callable[..., object]) -> Iterator[None]:
    """Replace the method `name` of this one `instance` for the duration of the block."""
    attributes = vars(instance)
    previous = attributes.get(name)
    attributes[name] = replacement
    try:
        yield
    finally:
        del attributes[name]
        if previous is not None:
            attributes[name] = previous
