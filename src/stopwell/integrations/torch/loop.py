"""Early stopping in a hand-written PyTorch loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext
from dataclasses import replace
from fractions import Fraction
from typing import Any, Self, SupportsFloat, Unpack

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from stopwell.core.errors import StopwellError
from stopwell.integrations.adapter import AdapterState, ClassicAdapter
from stopwell.integrations.auto_adapter import AutoAdapter, AutoOptions, expand_options
from stopwell.integrations.torch.batches import CooldownBatches
from stopwell.integrations.torch.inputs import InputRecorder
from stopwell.integrations.torch.model_handle import TorchModelHandle
from stopwell.integrations.torch.training_loss import TrainingLoss
from stopwell.integrations.torch.weights import to_numpy, use_eval_mode
from stopwell.stopping.rules import Rule
from stopwell.stopping.validation import Validation, assess_validation, merge_validations, repeat_keys

MAX_BATCHES_PER_STEP = 4096


class TorchStopping(ClassicAdapter):
    """A context manager that applies stopping rules, and restores the best weights on exit.

    Example:
        with TorchStopping(model, Patience(5)) as stopper:
            for epoch in range(100):
                ...
                if stopper.check(valid_loss=loss):
                    break
    """

    _model_handle: TorchModelHandle

    def __init__(
        self, model: nn.Module, *rules: Rule, monitor: str = "valid_loss", mode: str | None = None, verbose: bool = True
    ) -> None:
        """Configure the stopper.

        Args:
            model: The module whose best weights are restored.
            rules: The stopping rules, by default `Patience(10)`. The first that triggers ends training.
            monitor: The keyword of `check` that holds the metric to monitor.
            mode: "min" or "max". By default it is inferred from the name of the metric.
            verbose: Whether to print why training stopped.
        """
        super().__init__(*rules, monitor=monitor, mode=mode, verbose=verbose)
        self.model = model

    def __enter__(self) -> Self:
        model_handle = TorchModelHandle(self.model)
        parameter_ids = set(map(id, self.model.parameters()))
        seen_optimizers: set[Optimizer] = set()

        @torch.compiler.disable
        def on_optimizer_step(optimizer: Optimizer, *_: object) -> None:
            model_handle.weights.track_unfrozen_parameters()
            if optimizer not in seen_optimizers:
                seen_optimizers.add(optimizer)
                if not parameter_ids.isdisjoint(map(id, _get_optimized_parameters(optimizer))):
                    model_handle.optimizers.append(optimizer)

        self._start_stopper(model_handle)
        model_handle.hooks.enter_context(register_optimizer_step_pre_hook(on_optimizer_step))
        return self

    def check(self, epoch: float | None = None, **metrics: SupportsFloat) -> bool:
        """Apply the rules to the model's current weights, and return whether to stop.

        Args:
            epoch: The number of epochs trained so far. By default each call counts as one epoch.
            metrics: Numbers or scalar tensors, including the one that `monitor` names.
        """
        if not self._is_fitting:
            raise StopwellError("call check() inside `with TorchStopping(...) as stopper:`, which restores weights.")
        values = {name: float(value.item() if hasattr(value, "item") else value) for name, value in metrics.items()}
        self._observe_metrics(values, None if epoch is None else float(epoch))
        return self._stopper.stopped

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._model_handle.hooks.close()
        if exception_type is None:
            self._end_fit()
        else:
            self._abort_fit()


class TorchAutoStopping(AutoAdapter):
    """The default policy for a hand-written loop. It decides how long to train, and cools the learning rate.

    Example:
        stopper = TorchAutoStopping(model, optimizer, lambda: (model(x_valid), y_valid))
        for x, y in stopper.batches(loader):
            ...  # an optimizer step, or one batch of gradient accumulation
    """

    _model_handle: TorchModelHandle
    _batch_count: int

    @expand_options
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        validate: Callable[[], object],
        *rules: Rule,
        max_epochs: int | None = None,
        **options: Unpack[AutoOptions],
    ) -> None:
        """Configure the default policy. It monitors `valid_loss` unless `monitor` names another metric.

        Args:
            model: The module whose weights are averaged and restored.
            optimizer: The optimizer that the loop steps.
            validate: A function that is run in eval mode without gradients. It returns the model's outputs and the
                labels, which are scored by the loss that the loop trains on. It may instead return that loss, as a
                scalar or for each row, or a dict of metrics.
            max_epochs: The budget in epochs, including the cooldown.
        """
        if "give_back" in options:
            raise TypeError("TorchAutoStopping takes give_back in batches(), as the validation dataset.")
        # There is no checkpoint callback to infer a metric from, so a resumed state must match this one.
        options.setdefault("monitor", self.DEFAULT_MONITOR)
        super().__init__(*rules, **options)
        self._budget = replace(self._budget, max_epochs=max_epochs)
        self.model = model
        self.optimizer = optimizer
        self.validate = validate

    def batches[Batch](
        self,
        loader: Iterable[Batch],
        steps_per_epoch: int | None = None,
        give_back: Dataset | DataLoader | None = None,
    ) -> Iterator[Batch]:
        """Yield batches until training stops, then restore the best weights.

        Args:
            loader: The training batches. It is iterated once per epoch.
            steps_per_epoch: The number of batches in an epoch, for a `loader` without a length.
            give_back: The validation dataset, if the cooldown is to train on it too.
        """
        self._batches_per_epoch = steps_per_epoch or (len(loader) if isinstance(loader, Sized) else 0)
        if not self._batches_per_epoch:
            raise StopwellError("the loader is empty or has no length. Pass steps_per_epoch to batches().")
        model_handle = TorchModelHandle(self.model, [self.optimizer], _get_optimized_parameters(self.optimizer))
        self._loss = TrainingLoss()
        self._pending_step_count = 0
        self._batch_size = getattr(loader, "batch_size", None)
        self._trains_on_valid = give_back is not None
        self._cooldown_batches = None if give_back is None else CooldownBatches(loader, give_back)
        self._start_stopper(model_handle, self._batches_per_epoch)
        with model_handle.hooks as hooks:
            model_handle.record_training_calls([self.model])
            hooks.enter_context(model_handle.optimizers[0].register_step_pre_hook(self._on_optimizer_step))
            try:
                yield from self._iterate_batches(loader)
            except BaseException:  # including the GeneratorExit of a `break` in the caller's loop
                self._abort_fit()
                raise
        self._end_fit()

    @torch.compiler.disable
    def _on_optimizer_step(self, *_: object) -> None:
        self._model_handle.weights.track_unfrozen_parameters()
        self._prepare_step()
        self._pending_step_count += 1

    def _iterate_batches[Batch](self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Yield batches over many epochs. An optimizer step is recorded when the caller requests the next batch."""
        stopper = self._stopper
        sampler = getattr(loader, "sampler", None)
        batches_since_step = 0
        while not stopper.stopped:
            if isinstance(sampler, DistributedSampler):  # otherwise each epoch has the same order
                sampler.set_epoch(self._batch_count // self._batches_per_epoch)
            is_empty = True
            for batch in loader:
                is_empty = False
                self._prepare_step()
                with nullcontext() if self._loss.is_observed else self._loss.observe_batch():
                    if self._cooldown_batches and stopper.is_training_on_valid:
                        yield self._cooldown_batches.get_batch(self._batch_count)
                    else:
                        yield batch
                self._batch_count += 1
                batches_since_step += 1
                if self._pending_step_count:
                    batches_since_step = 0
                    self._record_pending_steps()
                elif batches_since_step > MAX_BATCHES_PER_STEP:
                    raise StopwellError(
                        f"`optimizer` has not stepped in {batches_since_step:,} batches. "
                        "Pass TorchAutoStopping the optimizer that the loop steps."
                    )
                if stopper.stopped:
                    return
            if is_empty:
                raise StopwellError("the loader yielded no batch. Pass one that can be iterated more than once.")

    def _record_pending_steps(self) -> None:
        self._loss.finish_observing()
        step_count = self._pending_step_count
        self._pending_step_count = 0
        self._update_steps_per_epoch(self._stopper.step + step_count)
        self._record_steps(step_count)

    def _update_steps_per_epoch(self, total_step_count: int) -> None:
        """Infer the gradient accumulation from the number of steps that the batches so far have led to."""
        self._stopper.set_steps_per_epoch(Fraction(self._batches_per_epoch * total_step_count, self._batch_count))

    def _get_state(self) -> AdapterState:
        return super()._get_state() | {"batches": self._batch_count}

    def _set_state(self, state: Mapping[str, Any]) -> None:
        super()._set_state(state)
        self._batch_count = state.get("batches", self._stopper.step)
        if self._stopper.step:
            self._update_steps_per_epoch(self._stopper.step)

    def _run_validation(self, with_keys: bool = False) -> Validation | None:
        if not self._loss.is_observed and self._stopper.stopped:  # resumed from the end of a run
            return None
        recorder = InputRecorder(self.model) if with_keys else None
        with use_eval_mode(self.model):
            with recorder.record_inputs() if recorder else nullcontext():
                result = self._loss.run_validation(self.validate)
            validation = self._read_validation(result, recorder)
        return merge_validations(self._model_handle.all_gather(validation))

    def _read_validation(self, result: Any, recorder: InputRecorder | None) -> Validation:
        """Convert `result`, the return value of `validate`. With a `recorder`, its rows get keys."""
        if isinstance(result, Mapping):
            return {name: float(value) for name, value in result.items()}
        if isinstance(result, tuple):
            outputs, labels = result
            if self._batch_size:
                rows_per_step = self._batch_size * self._batches_per_epoch / self._stopper.steps_per_epoch
                self._stopper.check_cost = float(len(outputs) / rows_per_step)
            keys = recorder.find_keys(outputs, len(outputs)) if recorder else None
            return self._loss.score_outputs(outputs, labels, keys)
        losses = to_numpy(result) if isinstance(result, torch.Tensor) else result
        rows = assess_validation(losses, calibrate=False).rows if recorder else None
        if recorder is None or rows is None:
            return losses
        row_count = len(rows.losses)
        return replace(rows, keys=repeat_keys(recorder.find_keys(result, row_count), row_count))


def _get_optimized_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
