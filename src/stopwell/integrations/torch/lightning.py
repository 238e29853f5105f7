"""Early stopping as Lightning callbacks. Requires the `lightning` extra."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from stopwell.core.errors import StopwellError
from stopwell.integrations.adapter import Adapter, ClassicAdapter, patch_method
from stopwell.integrations.auto_adapter import AutoAdapter
from stopwell.integrations.checkpoints import SelectionMetric
from stopwell.integrations.torch.batches import CooldownBatches, count_dataset_rows
from stopwell.integrations.torch.inputs import InputRecorder
from stopwell.integrations.torch.lightning_checkpoints import find_validation_metrics, save_final_weights
from stopwell.integrations.torch.logged_loss import LoggedLossMatcher
from stopwell.integrations.torch.model_handle import TorchModelHandle, find_children_with_batch_norm
from stopwell.stopping.validation import Validation, normalize_logged_metrics

# The two packages define distinct classes, and a script uses the one that it has imported.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import LambdaCallback
else:
    from pytorch_lightning import Callback, LightningModule, Trainer
    from pytorch_lightning.callbacks import LambdaCallback

METRIC_ATTRIBUTES = ("_callback_metrics", "_progress_bar_metrics", "_logged_metrics")
"""Where Lightning's logger connector stores logged values."""
FIRST_LOADER_SUFFIX = "/dataloader_idx_0"


class _LightningAdapter(Adapter, Callback):
    _model_handle: TorchModelHandle

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}({self._selector.default.name})"

    def _create_model_handle(self, trainer: Trainer, module: LightningModule) -> TorchModelHandle:
        model_handle = TorchModelHandle(module, trainer.optimizers)
        self._trainer = trainer
        self._loss_matcher = LoggedLossMatcher(model_handle)
        return model_handle

    def _find_selection_metrics(self) -> Iterable[SelectionMetric]:
        if not self._trainer.enable_validation:
            return []
        return map(_remove_loader_suffix, find_validation_metrics(self._trainer))

    def _run_validation(self, with_keys: bool = False) -> Validation | None:
        trainer = self._trainer
        if not trainer.enable_validation:
            return None
        module = trainer.lightning_module
        recorder = InputRecorder(module, skip_outer_call=trainer.model is not module) if with_keys else None
        return self._loss_matcher.run_validation(self._evaluate_model, _get_validation_loaders(trainer), recorder)

    def _evaluate_model(self) -> dict[str, float]:
        trainer = self._trainer
        if not trainer.enable_validation:
            return {}

        def start_batch(
            trainer: Trainer, module: LightningModule, batch: object, batch_index: int, loader_index: int = 0
        ) -> None:
            self._loss_matcher.start_batch(loader_index)

        epoch = trainer.current_epoch
        if not self._is_fitting:  # the module sees the epoch of the best check, in case its loss follows a schedule
            epoch = math.ceil(self._stopper.monitor.get_outcome().best_epoch) - 1
        with _isolate_validation(trainer, LambdaCallback(on_validation_batch_start=start_batch), max(epoch, 0)):
            trainer.fit_loop.epoch_loop.val_loop.run()
            return normalize_logged_metrics(_get_logged_metrics(trainer))

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        self._model_handle.weights.track_unfrozen_parameters()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._end_fit()
        for callback in trainer.callbacks:
            # WeightAveraging loads its average into the module at the end of the fit and for each later validation.
            averaged_model = getattr(callback, "_average_model", None)
            if isinstance(averaged_model, AveragedModel):
                averaged_model.module.load_state_dict(module.state_dict())

        def save_after_callbacks(trainer: Trainer, module: LightningModule, checkpoint: dict) -> None:
            saved = checkpoint["state_dict"]
            saved.update({name: tensor for name, tensor in module.state_dict().items() if name in saved})

        def restore_after_callbacks(trainer: Trainer, module: LightningModule) -> None:
            trainer.callbacks.remove(last_callback)
            self._restore_final_weights()

        last_callback = LambdaCallback(on_save_checkpoint=save_after_callbacks, on_train_end=restore_after_callbacks)
        trainer.callbacks.append(last_callback)  # Lightning is iterating over this list
        save_final_weights(trainer, lambda metric: self._get_final_value(_remove_loader_suffix(metric)))

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, module, "fit")

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._is_fitting = False
        self._pending_state = None  # the next fit must not resume from a checkpoint that `test` or `validate` loaded
        if self._has_stopper:
            self._model_handle.hooks.close()


class LightningStopping(ClassicAdapter, _LightningAdapter):
    """A callback that applies stopping rules, by default `Patience(10)`, and restores the best weights.

        Trainer(max_epochs=100, callbacks=[LightningStopping(Patience(5))])

    It checks at every validation, and its state is saved in Lightning's checkpoints. `monitor` defaults to that of a
    `ModelCheckpoint`, or else to `val_loss`.
    """

    DEFAULT_MONITOR = "val_loss"

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._start_stopper(self._create_model_handle(trainer, module))
        self._epoch_batch_count = 0
        trainer.should_stop = self._stopper.stopped

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: object, batch_index: int
    ) -> None:
        self._epoch_batch_count = batch_index + 1

    def on_validation_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: object, batch_index: int, dataloader_idx: int = 0
    ) -> None:
        if self._is_fitting and self._epoch_batch_count and batch_index == dataloader_idx == 0:
            self._validated_weights = self._model_handle.weights.get()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._is_fitting and self._epoch_batch_count:  # the sanity check comes before any batch
            self._run_check(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._run_check(trainer)

    def _run_check(self, trainer: Trainer) -> None:
        epoch_fraction = self._epoch_batch_count / trainer.num_training_batches
        epoch = trainer.current_epoch + (round(epoch_fraction, 4) if 0 < epoch_fraction < 1 else 1)
        is_too_early = epoch < (trainer.min_epochs or 0) or trainer.global_step < (trainer.min_steps or 0)
        self._observe_metrics(_get_logged_metrics(trainer), epoch, trainer.global_step, is_too_early)
        if self._stopper.stopped:
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._is_fitting:  # resumed from the last epoch, so training never began
            self._end_fit()


class LightningAutoStopping(AutoAdapter, _LightningAdapter):
    """A callback for the default policy, which runs the module's validation when due and cools the learning rate.

        Trainer(callbacks=[LightningAutoStopping()])

    The Trainer's `max_epochs` and `max_steps` are its budget, and its state is saved in Lightning's checkpoints.
    `monitor` defaults to that of a `ModelCheckpoint`, or else to the validation loss.
    """

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.enable_validation or not sum(trainer.num_val_batches or [1]):
            raise StopwellError("the default policy needs a validation_step, and validation data in fit().")
        if math.isinf(trainer.num_training_batches):
            raise StopwellError("the training data has no length. Pass limit_train_batches to the Trainer.")
        model_handle = self._create_model_handle(trainer, module)
        steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        self._start_stopper(
            model_handle,
            steps_per_epoch,
            max_epochs=max(trainer.max_epochs or 0, 0),  # -1 means no limit
            max_steps=max(trainer.max_steps or 0, 0),
            min_steps=max((trainer.min_epochs or 0) * steps_per_epoch, trainer.min_steps or 0),
            check_cost=_estimate_check_cost(trainer),
        )
        if self._trains_on_valid:
            valid_dataset = getattr(trainer.val_dataloaders, "dataset", None)
            self._replace_batches(trainer, CooldownBatches(trainer.train_dataloader, valid_dataset))
        # A step may call its layers and not the module, and under DDP a call of the module is the whole step.
        recorded_modules = list(find_children_with_batch_norm(module))
        if trainer.model is module:
            recorded_modules.append(module)
        model_handle.record_training_calls(recorded_modules)
        self._train_losses: list[Tensor] = []
        trainer.should_stop = self._stopper.stopped

    def _replace_batches(self, trainer: Trainer, batches: CooldownBatches) -> None:
        """Patch the first method that Lightning applies to a batch, because a callback cannot replace one."""
        convert_input = trainer.precision_plugin.convert_input

        def convert_cooldown_input(batch: object) -> object:
            if trainer.training and self._stopper.is_training_on_valid:
                batch = batches.get_batch(trainer.fit_loop.epoch_loop.total_batch_idx + 1)
            return convert_input(batch)

        patch = patch_method(trainer.precision_plugin, "convert_input", convert_cooldown_input)
        self._model_handle.hooks.enter_context(patch)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: object, batch_index: int) -> None:
        self._prepare_step()

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        super().on_before_optimizer_step(trainer, module, optimizer)
        self._prepare_step()

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: object, batch_index: int
    ) -> None:
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            self._train_losses.append(outputs["loss"].detach() * trainer.accumulate_grad_batches)
        if trainer.fit_loop._should_accumulate():
            return
        train_metrics = None
        if self._stopper.steps_to_check <= 1 and self._train_losses:
            train_metrics = {"train_loss": float(sum(self._train_losses)) / len(self._train_losses)}
            self._train_losses = []
        self._record_steps(1, train_metrics)
        if self._stopper.stopped:
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._pending_state is not None:  # resumed from the last epoch, so training never began
            self.on_train_start(trainer, module)
            self._end_fit()


def _remove_loader_suffix(metric: SelectionMetric) -> SelectionMetric:
    return metric._replace(name=metric.name.removesuffix(FIRST_LOADER_SUFFIX))


def _get_logged_metrics(trainer: Trainer) -> dict[str, float]:
    """Return the scalar metrics. Those of the first of several validation loaders also appear without a suffix."""
    logged = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    return {name.removesuffix(FIRST_LOADER_SUFFIX): value for name, value in logged.items()} | logged


def _get_validation_loaders(trainer: Trainer) -> list[object]:
    loaders = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return loaders.flattened if loaders else []


def _estimate_check_cost(trainer: Trainer) -> float:
    """Return how many optimizer steps process as many rows as a validation pass, or 0 if that is unknown."""
    batch_size = getattr(trainer.train_dataloader, "batch_size", None)
    if not batch_size:
        return 0
    row_count = sum(count_dataset_rows(loader) or 0 for loader in _get_validation_loaders(trainer))
    return row_count / batch_size / trainer.world_size / trainer.accumulate_grad_batches


@contextmanager
def _isolate_validation(trainer: Trainer, callback: Callback, epoch: int) -> Iterator[None]:
    """Set up a validation in `epoch` that only `callback` sees: no checkpoint, scheduler, logger or progress bar."""
    connector = trainer._logger_connector
    batch_progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    epoch_progress = trainer.fit_loop.epoch_progress.current
    saved_attributes = [
        (owner, name, getattr(owner, name))
        for owner, names in (
            (trainer, ("callbacks", "loggers")),
            (trainer.state, ("stage",)),
            (trainer.lightning_module, ("_current_fx_name",)),
            (epoch_progress, ("processed",)),
            (connector, (*METRIC_ATTRIBUTES, "_first_loop_iter", "_current_fx")),
        )
        for name in names
    ]
    saved_batch_progress = batch_progress.state_dict()
    trainer.callbacks = [callback]
    trainer.validating = True
    epoch_progress.processed = epoch
    connector._first_loop_iter = None
    for name in METRIC_ATTRIBUTES:
        setattr(connector, name, {})
    try:
        with patch_method(connector, "log_metrics", lambda *_, **__: None):
            yield
    finally:
        for owner, name, value in saved_attributes:
            setattr(owner, name, value)
        batch_progress.load_state_dict(saved_batch_progress)
