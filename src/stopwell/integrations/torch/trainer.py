"""Early stopping as callbacks of Hugging Face's Trainer. Requires the `transformers` extra."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from stopwell.core.errors import StopwellError
from stopwell.core.files import write_atomically
from stopwell.integrations.adapter import Adapter, ClassicAdapter, get_caller_locals, patch_method
from stopwell.integrations.auto_adapter import AutoAdapter
from stopwell.integrations.checkpoints import SelectionMetric, find_unused_path
from stopwell.integrations.torch.batches import CooldownBatches
from stopwell.integrations.torch.inputs import InputRecorder
from stopwell.integrations.torch.logged_loss import LoggedLossMatcher
from stopwell.integrations.torch.model_handle import TorchModelHandle
from stopwell.integrations.torch.weights import use_eval_mode
from stopwell.stopping.validation import Validation, normalize_logged_metrics, normalize_metric_name

STATE_FILENAME = "stopwell.pt"
FINAL_CHECKPOINT_DIRECTORY = "_kept"
"""`push_to_hub` skips names that begin with an underscore, as it skips the Trainer's own checkpoints."""
TIMING_SUFFIXES = ("_runtime", "_per_second", "_time")


class _TrainerAdapter(Adapter, TrainerCallback):
    _model_handle: TorchModelHandle

    def _create_model_handle(self, model: nn.Module, optimizer: Optimizer) -> TorchModelHandle:
        """Attach to the running Trainer, and load the stopper's state from the checkpoint that it resumes."""
        loop_arguments = get_caller_locals("_inner_training_loop", Trainer)
        self._trainer = loop_arguments["self"]
        self._trial = loop_arguments["trial"]
        self._train_metrics: dict[str, float] = {}
        if self._trainer.eval_dataset is None:
            raise StopwellError("early stopping needs validation data. Pass eval_dataset to the Trainer.")
        if self._has_stopper:
            self._model_handle.hooks.close()  # the Trainer does not notify callbacks when a fit fails
        resume_directory = loop_arguments["resume_from_checkpoint"]
        if resume_directory and Path(resume_directory, STATE_FILENAME).exists():
            state_path = Path(resume_directory, STATE_FILENAME)
            self._pending_state = torch.load(state_path, map_location="cpu", weights_only=True)
        model_handle = TorchModelHandle(model, [optimizer])
        self._loss_matcher = LoggedLossMatcher(model_handle)
        return model_handle

    def _get_checkpoint_directory(self) -> Path:
        return Path(self._trainer._get_output_dir(self._trial), f"checkpoint-{self._trainer.state.global_step}")

    def _find_selection_metrics(self) -> list[SelectionMetric]:
        args = self._trainer.args
        if not args.metric_for_best_model:
            return []
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        return [SelectionMetric(name, "max" if args.greater_is_better else "min")]

    def _get_dataset_name(self) -> str | None:
        """Of several validation sets, return the one that the monitored metric names, or else the first."""
        datasets = self._trainer.eval_dataset
        if not isinstance(datasets, dict):
            return None
        matches = [name for name in datasets if self._monitor.metric.startswith(f"valid_{name}_")]
        return max(matches, key=len, default=next(iter(datasets)))

    def _get_validation_loader(self) -> DataLoader:
        return self._trainer.get_eval_dataloader(self._get_dataset_name())

    def _run_validation(self, with_keys: bool = False) -> Validation:
        recorder = InputRecorder(self._trainer.model) if with_keys else None
        return self._loss_matcher.run_validation(self._evaluate_model, [self._get_validation_loader()], recorder)

    def _evaluate_model(self) -> dict[str, float]:
        trainer = self._trainer
        dataset_name = self._get_dataset_name()
        with _isolate_evaluation(trainer, _BatchObserver(self._loss_matcher, trainer)):
            if trainer.compute_metrics and self._monitor.metric != "valid_loss":
                logged = trainer.evaluate(dataset_name)  # a subclass may compute its metrics here
            else:
                logged = _evaluate_loss(trainer, self._get_validation_loader())
        metrics = _normalize_metrics(logged)
        if dataset_name is None:
            return metrics
        return metrics | {name.replace("valid_", f"valid_{dataset_name}_", 1): value for name, value in metrics.items()}

    def on_pre_optimizer_step(self, *_: object, **kwargs: object) -> None:
        self._model_handle.weights.track_unfrozen_parameters()

    def on_log(self, *_: object, logs: Mapping[str, float] | None = None, **kwargs: object) -> None:
        if logs and "loss" in logs:
            self._train_metrics = {"train_loss": logs["loss"]}

    def on_save(self, args: TrainingArguments, *_: object, **kwargs: object) -> None:
        directory = self._get_checkpoint_directory()
        if args.should_save and not args.save_only_model and directory.is_dir():
            with write_atomically(directory / STATE_FILENAME) as temporary_path:
                torch.save(self.state_dict(), temporary_path)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: object) -> None:
        """Restore the stopper's weights. This runs after `load_best_model_at_end`, and so overrides it."""
        self._model_handle.hooks.close()
        self._end_fit()
        if args.save_strategy != "no":
            self._save_final_weights(args, state)
        self._trainer.add_callback(_LastCallback(self._trainer, self._restore_final_weights))

    def _save_final_weights(self, args: TrainingArguments, state: TrainerState) -> None:
        """Save a checkpoint in a new directory, where it neither replaces nor rotates out any of the Trainer's."""
        trainer = self._trainer
        stem = str(Path(trainer._get_output_dir(self._trial), FINAL_CHECKPOINT_DIRECTORY))
        directory = self._model_handle.all_gather(find_unused_path(stem, "", os.path.lexists))[0]
        with patch_method(trainer, "_get_output_dir", lambda trial: directory):
            metrics = self._find_selection_metrics()
            value = self._get_final_value(metrics[0]) if metrics else None
            if not metrics or value is not None:
                state.best_metric = value
                state.best_global_step = state.global_step
                state.best_model_checkpoint = str(self._get_checkpoint_directory())
            best_checkpoint = state.best_model_checkpoint
            trainer._save_checkpoint(trainer.model, self._trial)
            state.best_model_checkpoint = best_checkpoint  # saving looks for it in the new directory
            self.on_save(args)


class TrainerStopping(ClassicAdapter, _TrainerAdapter):
    """A callback that applies stopping rules, by default `Patience(10)`, and restores the best weights.

        Trainer(..., callbacks=[TrainerStopping(Patience(3))])

    It checks at each of the Trainer's evaluations, or after every epoch if `eval_strategy` is "no". `monitor`
    defaults to `metric_for_best_model`, or else to `eval_loss`.
    """

    def _format_metric_name(self, name: str) -> str:
        return normalize_metric_name(name if name.startswith(("eval_", "valid_")) else f"eval_{name}")

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: nn.Module,
        optimizer: Optimizer,
        **kwargs: object,
    ) -> None:
        self._start_stopper(self._create_model_handle(model, optimizer))
        self._checked_step = state.global_step
        control.should_training_stop = self._stopper.stopped

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if state.global_step > self._checked_step and (args.eval_strategy == "no" or control.should_training_stop):
            control.should_evaluate = True

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, float],
        **kwargs: object,
    ) -> None:
        if not self._is_fitting or state.global_step <= self._checked_step:
            return
        valid_metrics = _normalize_metrics(metrics)
        datasets = self._trainer.eval_dataset
        if isinstance(datasets, dict):  # each is evaluated in turn, and its name is part of its metrics' names
            first_name = next(iter(datasets))
            valid_metrics |= {name.replace(f"_{first_name}_", "_", 1): value for name, value in valid_metrics.items()}
            if self._monitor.metric not in valid_metrics:
                return
        self._checked_step = state.global_step
        epoch = round(state.epoch, 4)
        if epoch % 1 == 0:
            epoch = int(epoch)
        self._observe_metrics(self._train_metrics | valid_metrics, epoch, state.global_step)
        control.should_training_stop |= self._stopper.stopped


class TrainerAutoStopping(AutoAdapter, _TrainerAdapter):
    """A callback for the default policy, which validates on `eval_dataset` when due and cools the learning rate.

        Trainer(..., eval_dataset=valid, callbacks=[TrainerAutoStopping()])

    `num_train_epochs` or `max_steps` is its budget, and its state is saved in the Trainer's checkpoints. `monitor`
    defaults to `metric_for_best_model`, or else to the validation loss.
    """

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: nn.Module,
        optimizer: Optimizer,
        train_dataloader: DataLoader,
        **kwargs: object,
    ) -> None:
        model_handle = self._create_model_handle(model, optimizer)
        try:
            steps_per_epoch = math.ceil(len(train_dataloader) / args.gradient_accumulation_steps)
        except TypeError:  # an iterable dataset without a length
            steps_per_epoch = state.max_steps
        has_epoch_budget = args.max_steps <= 0 and args.num_train_epochs % 1 == 0
        valid_dataset = self._get_validation_loader().dataset
        rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        self._start_stopper(
            model_handle,
            steps_per_epoch,
            max_epochs=int(args.num_train_epochs) if has_epoch_budget else None,
            max_steps=None if has_epoch_budget else state.max_steps,
            check_cost=len(valid_dataset) / rows_per_step if isinstance(valid_dataset, Sized) else 0,
        )
        if self._trains_on_valid:
            if _has_custom_sampler(self._trainer):
                raise StopwellError(
                    "give_back samples rows uniformly, so the Trainer must not override "
                    "_get_train_sampler or get_train_dataloader."
                )
            self._replace_batches(CooldownBatches(train_dataloader, valid_dataset, args.train_batch_size))
        model_handle.record_training_calls([model])
        control.should_training_stop = self._stopper.stopped

    def _replace_batches(self, cooldown_batches: CooldownBatches) -> None:
        """Patch the method that fetches the batches of a step, because a callback cannot replace them."""
        trainer = self._trainer
        get_batch_samples = trainer.get_batch_samples

        def get_cooldown_samples(batches: Iterator[object], *args: object) -> object:
            if self._stopper.is_training_on_valid:
                first_index = self._stopper.step * trainer.args.gradient_accumulation_steps
                batches = (cooldown_batches.get_batch(index) for index, _ in enumerate(batches, first_index))
            return get_batch_samples(batches, *args)

        self._model_handle.hooks.enter_context(patch_method(trainer, "get_batch_samples", get_cooldown_samples))

    def on_pre_optimizer_step(self, *_: object, lr_scheduler: LRScheduler = None, **kwargs: object) -> None:
        super().on_pre_optimizer_step()
        self._prepare_step()
        if self._rates_before_cooldown:  # the Trainer logs its scheduler's learning rate, not its optimizer's
            scheduler = getattr(lr_scheduler, "scheduler", lr_scheduler)
            scheduler._last_lr = self._model_handle.get_learning_rates()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._record_steps(1, self._train_metrics)
        control.should_training_stop |= self._stopper.stopped


class _BatchObserver(TrainerCallback):
    """Tells `loss_matcher` where each validation batch ends, and how much of the last one is padding."""

    def __init__(self, loss_matcher: LoggedLossMatcher, trainer: Trainer) -> None:
        self._loss_matcher = loss_matcher
        self._loader_state = trainer.accelerator.gradient_state

    def on_prediction_step(self, args: TrainingArguments, *_: object, **kwargs: object) -> None:
        # Accelerate fills the last batch of every process with repeated rows; `remainder` counts the real ones.
        if args.world_size > 1 and self._loader_state.end_of_dataloader and self._loader_state.remainder > 0:
            real_fraction = self._loader_state.remainder / args.eval_batch_size - args.process_index
            self._loss_matcher.discard_padding(min(max(real_fraction, 0), 1))
        self._loss_matcher.start_batch()


class _LastCallback(TrainerCallback):
    """Added while the Trainer iterates over its callbacks, so that `function` runs after all of them."""

    def __init__(self, trainer: Trainer, function: Callable[[], None]) -> None:
        self._trainer = trainer
        self._function = function

    def on_train_end(self, *_: object, **kwargs: object) -> None:
        self._trainer.remove_callback(self)
        self._function()


@contextmanager
def _isolate_evaluation(trainer: Trainer, callback: TrainerCallback) -> Iterator[None]:
    """Set up an evaluation that only `callback` sees, and that changes neither the log nor the Trainer's control."""
    handler = trainer.callback_handler
    saved_callbacks = handler.callbacks
    saved_control = dict(vars(trainer.control))
    handler.callbacks = [callback]
    try:
        with (
            use_eval_mode(trainer.model),
            patch_method(trainer, "log", lambda *_, **__: None),
            # A schedule-free optimizer's eval() would move the weights that are being validated.
            patch_method(trainer.optimizer, "eval", lambda: None),
        ):
            yield
    finally:
        handler.callbacks = saved_callbacks
        vars(trainer.control).update(saved_control)


def _evaluate_loss(trainer: Trainer, loader: DataLoader) -> dict[str, float]:
    compute_metrics = trainer.compute_metrics
    trainer.compute_metrics = None
    try:
        return trainer.evaluation_loop(loader, "Stopping", prediction_loss_only=True).metrics
    finally:
        trainer.compute_metrics = compute_metrics


def _normalize_metrics(logged: Mapping[str, float]) -> dict[str, float]:
    """Return the `logged` metrics under normalized names, without timings."""
    return normalize_logged_metrics(
        {name: value for name, value in logged.items() if not name.endswith(TIMING_SUFFIXES)}
    )


def _has_custom_sampler(trainer: Trainer) -> bool:
    return any(
        getattr(type(trainer), name) is not getattr(Trainer, name)
        for name in ("_get_train_sampler", "get_train_dataloader")
    )
