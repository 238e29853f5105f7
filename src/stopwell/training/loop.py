"""The one training loop."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from stopwell.core.files import Arrays
from stopwell.models.backends.base import Backend, Resumable
from stopwell.records.run import Point
from stopwell.stopping.stopper import StepDrivenStopper
from stopwell.training.batches import Batches, compute_learning_rates
from stopwell.training.callbacks import NAN, RunState, get_callback_state, list_hooks, restore_callback_state
from stopwell.training.checkpoints import CheckpointState
from stopwell.training.data import Examples

SECONDS_PER_CALL = 0.2
"""The target duration of a backend call: long enough to hide Python's overhead, and short enough for Ctrl-C."""
MIN_CALLS_PER_TIME_LIMIT = 60
"""A cooldown that time starts lowers the learning rate only between backend calls, so a short run needs short calls."""


class Loop:
    """A run that takes steps until `stopper` ends it, and leaves the selected weights in `backend`."""

    def __init__(
        self,
        backend: Backend,
        batches: Batches,
        stopper: StepDrivenStopper,
        callbacks: Sequence[object] = (),
        valid: Examples | None = None,
    ) -> None:
        """`valid` is required if the stopper's cooldown trains on train + validation."""
        self.backend = backend
        self.batches = batches
        self.stopper = stopper
        self.callbacks = callbacks
        self.valid = valid
        self.state = RunState()
        self.curve: list[Point] = []
        self._hooks: dict[str, list[Callable[[RunState], None]]] = defaultdict(list)
        for callback in callbacks:
            for name in list_hooks(callback):
                self._hooks[name].append(getattr(callback, name))
        self._learning_rate = 0.0
        self._steps_per_call = 1
        # The length of a cosine or linear schedule. A refit follows the schedule of the run that it repeats.
        self._schedule_steps = batches.experiment.stopping.budget.get_last_step(batches.steps_per_epoch)
        self._metrics_since_check: dict[str, list[float]] = defaultdict(list)
        self._epoch_sums: dict[str, float] = defaultdict(float)

    def run(self, checkpoint: CheckpointState | None = None) -> Iterator[Point | None]:
        """Train from the start or from `checkpoint`, whose points are yielded first.

        Yields after each backend call: the new point if a check followed, else None. `create_checkpoint` is valid then.
        """
        stopper = self.stopper
        steps_per_epoch = self.batches.steps_per_epoch
        self._call_hooks("on_train_begin")
        if checkpoint:
            self._load_checkpoint(checkpoint)
            yield from list(self.curve)
        while not stopper.stopped:
            if stopper.step % steps_per_epoch == 0:
                self.state.epoch = stopper.step // steps_per_epoch + 1
                self._epoch_sums.clear()
                self._call_hooks("on_epoch_begin")
            self._call_hooks("on_batch_begin")
            is_check_due = self.train_steps()
            self._call_hooks("on_batch_end")
            point = self._run_check() if is_check_due else None
            if stopper.step % steps_per_epoch == 0 and self._hooks["on_epoch_end"]:
                if not is_check_due and not stopper.is_training_on_valid:
                    self._set_state_metrics(stopper.compute_metrics())
                self._call_hooks("on_epoch_end")
            if self.state.stop_request:
                point = point or self._run_check()
                stopper.monitor.stop("callback", self.state.stop_request)
            yield point
        self.outcome = stopper.finish(is_refit=self.batches.experiment.refit)
        self._call_hooks("on_train_end")

    def create_checkpoint(self) -> CheckpointState:
        assert isinstance(self.backend, Resumable)
        stopper_state = self.stopper.state_dict()
        groups = {name: self.backend.to_arrays(snapshot) for name, snapshot in stopper_state.pop("weights").items()}
        groups["live"] = self.backend.get_state()
        arrays = {f"{group}/{name}": array for group in groups for name, array in groups[group].items()}
        details = {
            "stopper": stopper_state,
            "state": vars(self.state),
            "callbacks": [get_callback_state(callback) for callback in self.callbacks],
            "curve": self.curve,
            "rate": self._learning_rate,
            "since_check": dict(self._metrics_since_check),
            "epoch_sums": dict(self._epoch_sums),
        }
        return arrays, details

    def _load_checkpoint(self, checkpoint: CheckpointState) -> None:
        assert isinstance(self.backend, Resumable)
        arrays, details = checkpoint
        groups: dict[str, Arrays] = defaultdict(dict)
        for key, array in arrays.items():
            group, _, name = key.partition("/")
            groups[group][name] = array
        self.backend.set_state(groups.pop("live"))
        snapshots = {group: self.backend.from_arrays(group_arrays) for group, group_arrays in groups.items()}
        self.stopper.load_state_dict(details["stopper"] | {"weights": snapshots})
        vars(self.state).update(details["state"])
        for callback, callback_state in zip(self.callbacks, details["callbacks"], strict=True):
            restore_callback_state(callback, callback_state)
        self.curve = details["curve"]
        self._learning_rate = details["rate"]
        self._metrics_since_check |= details["since_check"]
        self._epoch_sums |= details["epoch_sums"]
        print(f"Resuming from the checkpoint of step {self.stopper.step:,}.", flush=True)

    @cached_property
    def _cooldown_batches(self) -> Batches:
        assert self.valid
        return self.batches.extend_with_valid(self.valid, self.curve[-1]["step"])

    def train_steps(self) -> bool:
        """Make one backend call, and return whether a check is due."""
        stopper = self.stopper
        batches = self._cooldown_batches if stopper.is_training_on_valid else self.batches
        experiment = batches.experiment
        step_count = self._choose_step_count(batches)
        step_indices = np.arange(stopper.step, stopper.step + step_count)
        rates = compute_learning_rates(experiment.training, step_indices, batches.steps_per_epoch, self._schedule_steps)
        rates = rates * stopper.get_rate_factors(step_count)
        start_time = time.monotonic()
        steps = batches.build_steps(stopper.step, rates, stopper.get_ema_rates(step_count))
        steps.validate(experiment.network.min_batch_size)
        train_metrics = self.backend.train(steps)
        call_seconds = min(SECONDS_PER_CALL, stopper.time_limit_seconds / MIN_CALLS_PER_TIME_LIMIT)
        self._steps_per_call = max(1, int(step_count * call_seconds / (time.monotonic() - start_time + 1e-6)))
        self._learning_rate = float(rates[-1])
        self.state.step = stopper.step + step_count
        steps_in_epoch = (self.state.step - 1) % batches.steps_per_epoch + 1
        for name, values in train_metrics.items():
            self._metrics_since_check[name] += values.tolist()
            self._epoch_sums[name] += float(values.sum(dtype=float))
            setattr(self.state, f"train_{name}", self._epoch_sums[name] / steps_in_epoch)
        return stopper.advance_steps(step_count)

    def _choose_step_count(self, batches: Batches) -> int:
        """Return the number of steps for the next backend call, which must end before the next check or hook."""
        step_count = min(self.stopper.steps_to_check, batches.max_steps_per_call, self._steps_per_call)
        if not any(self._hooks.values()):
            return step_count
        if self._hooks["on_batch_begin"] or self._hooks["on_batch_end"] or self.state.stop_request:
            return min(step_count, 1)
        return min(step_count, batches.steps_per_epoch - self.stopper.step % batches.steps_per_epoch)

    def _run_check(self) -> Point | None:
        stopper = self.stopper
        train_metrics = {f"train_{name}": float(np.mean(values)) for name, values in self._metrics_since_check.items()}
        metrics = stopper.check(train_metrics)
        self._metrics_since_check.clear()
        if not metrics:
            return None
        point = {"epoch": stopper.epoch, "step": stopper.step, "learning_rate": self._learning_rate, **metrics}
        self.curve.append(point)
        self._set_state_metrics(metrics)
        best = stopper.monitor.state.best
        if best:
            self.state.best_value = best["value"]
            self.state.best_epoch = best["epoch"]
        self._call_hooks("on_check")
        return point

    def _set_state_metrics(self, metrics: dict[str, float]) -> None:
        self.state.valid_loss = metrics["valid_loss"]
        self.state.valid_accuracy = metrics.get("valid_accuracy", NAN)
        self.state.metrics = metrics

    def _call_hooks(self, name: str) -> None:
        for hook in self._hooks[name]:
            hook(self.state)
