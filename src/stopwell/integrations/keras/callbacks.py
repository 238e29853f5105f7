"""Early stopping as Keras callbacks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Unpack

import keras
import numpy as np
from keras.callbacks import ModelCheckpoint

from stopwell.core.errors import StopwellError
from stopwell.core.files import Arrays, read_arrays, write_arrays
from stopwell.integrations.adapter import Adapter, ClassicAdapter, get_caller_locals
from stopwell.integrations.auto_adapter import AutoAdapter, AutoOptions, expand_options
from stopwell.integrations.checkpoints import SelectionMetric
from stopwell.integrations.keras.batches import DEFAULT_BATCH_SIZE, CooldownBatches, KerasData, count_rows
from stopwell.integrations.keras.checkpoints import (
    add_checkpoint,
    get_selection_metric,
    is_best_so_far,
    replace_checkpoint,
)
from stopwell.integrations.keras.model_handle import KerasModelHandle
from stopwell.integrations.keras.validation import KerasValidator
from stopwell.stopping.rules import Rule
from stopwell.stopping.validation import PerRowValidation, Validation, assess_validation

type Logs = Mapping[str, float] | None

MAX_EPOCHS_BEFORE_VALIDATION = 25


class _KerasAdapter(Adapter, keras.callbacks.Callback):
    def _inspect_fit(self, validation_data: KerasData = None) -> Mapping[str, KerasData]:
        """Read and return the arguments of the running `fit`. `validation_data` overrides its validation data."""
        fit_arguments = get_caller_locals("fit", keras.Model)
        if validation_data is None:
            validation_data = fit_arguments.get("validation_data")
            # A stream that needs `validation_steps` never ends, and an iterator cannot be read again.
            if fit_arguments.get("validation_steps") or isinstance(validation_data, Iterator):
                validation_data = None
        self._validator = None
        if validation_data is not None:
            self._validator = KerasValidator(self.model, validation_data, fit_arguments.get("class_weight"))
        self._evaluation_batch_size = fit_arguments.get("validation_batch_size") or fit_arguments.get("batch_size")
        self._callbacks = getattr(fit_arguments.get("callbacks"), "callbacks", [])
        self._checkpoints = [callback for callback in self._callbacks if isinstance(callback, ModelCheckpoint)]
        return fit_arguments

    def _find_selection_metrics(self) -> Iterable[SelectionMetric]:
        return filter(None, map(get_selection_metric, self._checkpoints))

    def _run_validation(self, with_keys: bool = False) -> Validation | None:
        return self._validator.run_validation(with_keys) if self._validator else None

    def _evaluate_model(self) -> dict[str, float]:
        return self._validator.evaluate_model(self._evaluation_batch_size) if self._validator else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from `state_dict` in the next `fit`."""
        self._is_fitting = False  # Keras does not notify callbacks when a fit fails
        super().load_state_dict(state_dict)

    def save(self, path: str | Path) -> None:
        """Write the state to the safetensors file `path`."""
        state = self.state_dict()
        arrays = {
            f"{snapshot_name}/{name}": array
            for snapshot_name, snapshot in state.pop("weights", {}).items()
            for name, array in snapshot.items()
        }
        write_arrays(Path(path), arrays, state=state)

    def load(self, path: str | Path) -> None:
        """Resume from the state in `path` in the next `fit`, which needs the matching `initial_epoch`."""
        arrays, metadata = read_arrays(Path(path))
        snapshots: dict[str, Arrays] = {}
        for key, array in arrays.items():
            snapshot_name, _, name = key.partition("/")
            snapshots.setdefault(snapshot_name, {})[name] = array
        state = metadata.get("state")
        if state == {}:  # saved before any fit
            self.load_state_dict({})
        else:
            self.load_state_dict({**(state or {}), "weights": snapshots})

    def on_train_end(self, logs: Logs = None) -> None:
        self._end_fit()
        for checkpoint in self._checkpoints:
            if "{" not in str(checkpoint.filepath):  # a file that is named after its epoch stays unchanged
                self._update_checkpoint(checkpoint)

        def restore_after_callbacks(logs: Logs) -> None:
            self._callbacks.remove(last_callback)
            self._restore_final_weights()

        last_callback = keras.callbacks.LambdaCallback(on_train_end=restore_after_callbacks)
        self._callbacks.append(last_callback)  # Keras is iterating over this list

    def _update_checkpoint(self, checkpoint: ModelCheckpoint) -> None:
        """Save the final weights to the file of `checkpoint` if its own criterion would, and otherwise beside it."""
        if not checkpoint.save_best_only:
            replace_checkpoint(checkpoint)
            return
        metric = get_selection_metric(checkpoint)
        value = self._get_final_value(metric) if metric else None
        if metric is None or value is None or self._is_saved_by(checkpoint, value):
            return
        if is_best_so_far(checkpoint, value, metric.mode):
            replace_checkpoint(checkpoint)
            checkpoint.best = value
        else:
            path = add_checkpoint(checkpoint)
            self._print_message(
                f"{checkpoint.filepath} has a better {metric.name} and is unchanged. The kept weights are in {path}."
            )

    def _is_saved_by(self, checkpoint: ModelCheckpoint, value: float) -> bool:
        """Return whether the file of `checkpoint` already holds the final weights, whose metric is `value`."""
        return False


class KerasStopping(ClassicAdapter, _KerasAdapter):
    """A callback that applies stopping rules, by default `Patience(10)`, and restores the best weights.

        model.fit(x, y, validation_data=valid, epochs=100, callbacks=[KerasStopping(Patience(5))])

    `monitor` is any logged metric. It defaults to that of a `ModelCheckpoint` with `save_best_only`, or else to
    `val_loss`.
    """

    DEFAULT_MONITOR = "val_loss"

    def on_train_begin(self, logs: Logs = None) -> None:
        self._inspect_fit()
        self._start_stopper(KerasModelHandle(self.model))
        self.model.stop_training = self._stopper.stopped
        self._unvalidated_epoch_count = 0
        self._validates_other_weights = False

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._is_fitting and batch == 0 and self._monitor.metric.startswith("val_"):
            self._validated_weights = self._model_handle.weights.get()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = logs or {}
        if self._monitor.metric.startswith("val_") and not any(name.startswith("val_") for name in logs):
            self._skip_epoch(epoch)
            return
        if self._checkpoints and not self._validates_other_weights:
            self._validates_other_weights = self._has_validated_other_weights()
        metrics = _select_scalars(logs)
        if "loss" in metrics:
            metrics = {"train_loss": metrics["loss"], **metrics}
        self._observe_metrics(metrics, epoch + 1)
        if self._stopper.stopped:
            self.model.stop_training = True

    def _skip_epoch(self, epoch: int) -> None:
        """Count an epoch without validation. Keras does not tell callbacks whether `validation_freq` skipped it."""
        self._unvalidated_epoch_count += 1
        is_last_epoch = epoch + 1 == self.params["epochs"]
        is_overdue = is_last_epoch or self._unvalidated_epoch_count >= MAX_EPOCHS_BEFORE_VALIDATION
        if is_overdue and not self._monitor.state.checks:
            raise StopwellError(
                f"fit() has logged no {self._monitor.metric} in {self._unvalidated_epoch_count} epochs. "
                f"Pass it validation_data, and a validation_freq of at most {MAX_EPOCHS_BEFORE_VALIDATION}."
            )

    def _has_validated_other_weights(self) -> bool:
        """Return whether a callback such as `SwapEMAWeights` replaced the weights during the latest validation."""
        if not self._validated_weights:
            return False
        live_weights = self._model_handle.weights.get()
        return not all(np.array_equal(array, live_weights[name]) for name, array in self._validated_weights.items())

    def _is_saved_by(self, checkpoint: ModelCheckpoint, value: float) -> bool:
        return checkpoint.best == value and not self._validates_other_weights


class KerasAutoStopping(AutoAdapter, _KerasAdapter):
    """A callback for the default policy, which validates by itself and cools the learning rate.

        model.fit(x, y, epochs=1000, callbacks=[KerasAutoStopping((x_valid, y_valid))])

    `epochs` is only its budget. `monitor` defaults to that of a `ModelCheckpoint` with `save_best_only`, or else to
    the validation loss.
    """

    @expand_options
    def __init__(
        self,
        validation_data: KerasData = None,
        *rules: Rule,
        train_inputs: KerasData = None,
        give_back: bool = False,
        **options: Unpack[AutoOptions],
    ) -> None:
        """Configure the default policy.

        Args:
            validation_data: A pair of arrays, or batches such as a `tf.data.Dataset`. It defaults to that of `fit`.
            train_inputs: Training rows from which to recompute statistics. A model with batch norm requires them.
        """
        super().__init__(*rules, give_back=give_back, **options)
        self.validation_data = validation_data
        self.train_inputs = train_inputs

    def on_train_begin(self, logs: Logs = None) -> None:
        fit_arguments = self._inspect_fit(self.validation_data)
        model_handle = KerasModelHandle(self.model, self.train_inputs)
        if not self._validator:
            raise StopwellError("the default policy needs validation data. Pass validation_data to KerasAutoStopping.")
        if not self.params["steps"]:
            raise StopwellError("the training data has no known length. Pass steps_per_epoch to fit().")
        if model_handle.weights.find_batch_norms() and self.train_inputs is None:
            raise StopwellError("the model has batch norm. Pass training rows to KerasAutoStopping as train_inputs.")
        valid_data = self._validator.data
        self._batches_per_step = model_handle.optimizer.gradient_accumulation_steps or 1
        self._cooldown_batches = None
        if self._trains_on_valid:
            self._cooldown_batches = CooldownBatches(self.model, fit_arguments, valid_data)
        batch_size = fit_arguments.get("batch_size") or DEFAULT_BATCH_SIZE
        self._start_stopper(
            model_handle,
            steps_per_epoch=Fraction(self.params["steps"], self._batches_per_step),
            max_epochs=self.params["epochs"],
            check_cost=count_rows(valid_data) / batch_size / self._batches_per_step,
        )
        self._epoch_batch_count = 0
        self._accumulated_batch_count = 0
        self.model.stop_training = self._stopper.stopped

    def _run_validation(self, with_keys: bool = False) -> Validation | None:
        """Add the model's compiled metrics, which take a second pass, if one of them is monitored."""
        validation = super()._run_validation(with_keys)
        assert validation is not None
        name = self._monitor.metric
        has_logits = isinstance(validation, PerRowValidation) and validation.logits is not None
        if not name.startswith("valid_") or name == "valid_loss" or (name == "valid_accuracy" and has_logits):
            return validation
        if isinstance(validation, PerRowValidation):
            return replace(validation, metrics=self._evaluate_model() | validation.metrics)
        return self._evaluate_model() | assess_validation(validation, calibrate=False).metrics

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch_batch_count = 0

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._prepare_step()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        # With `steps_per_execution`, `batch` advances by several and can overshoot the epoch.
        epoch_batch_count = min(batch + 1, self.params["steps"])
        self._accumulated_batch_count += epoch_batch_count - self._epoch_batch_count
        self._epoch_batch_count = epoch_batch_count
        step_count, self._accumulated_batch_count = divmod(self._accumulated_batch_count, self._batches_per_step)
        self._record_steps(step_count, {f"train_{name}": value for name, value in _select_scalars(logs).items()})
        if self._cooldown_batches and self._stopper.is_training_on_valid:
            self._run_cooldown(self._cooldown_batches)
        if self._stopper.stopped:
            self.model.stop_training = True

    def _run_cooldown(self, batches: CooldownBatches) -> None:
        while not self._stopper.stopped:
            self._prepare_step()
            first_index = self._stopper.step * self._batches_per_step
            for batch_index in range(first_index, first_index + self._batches_per_step):
                batches.train_on_batch(batch_index)
            self._record_steps(1)


def _select_scalars(logs: Logs) -> dict[str, float]:
    return {name: float(value) for name, value in (logs or {}).items() if np.ndim(value) == 0}
