"""Snapshots, the running average and batch-norm statistics of a Keras model."""

import math
from collections.abc import Callable, Iterable, Mapping

import keras
import numpy as np

from stopwell.core.files import Arrays
from stopwell.integrations.model_handle import MAX_SMALL_STATE_SIZE, MutableTensorTracker


class KerasWeights:
    """The `Weights` of a Keras model. Only trainable variables are averaged, starting when the model is built."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._tracker = MutableTensorTracker(_sum_variable)
        self._average: dict[str, keras.Variable] = {}
        self._pending_average: Arrays | None = None
        """An average that was set before the model was built."""
        self._get_mutable_variables()  # records the initial sums

    def get_variables(self) -> dict[str, keras.Variable]:
        # Keyed by index, because Keras numbers its layer names across all the models of a process.
        return {f"{index}.{variable.name}": variable for index, variable in enumerate(self.model.weights)}

    def _get_mutable_variables(self) -> dict[str, keras.Variable]:
        small_state_ids = {
            id(variable)
            for layer in self.model._flatten_layers()
            if layer.trainable
            for variable in layer._non_trainable_variables
            if math.prod(variable.shape) <= MAX_SMALL_STATE_SIZE
        }
        return self._tracker.select_mutable(
            self.get_variables(), lambda variable: variable.trainable or id(variable) in small_state_ids
        )

    def get(self) -> Arrays:
        return copy_to_numpy(self._get_mutable_variables())

    def set(self, snapshot: Arrays, skip_missing: bool = False) -> None:
        variables = self.get_variables()
        for name, value in snapshot.items():
            if name in variables or not skip_missing:
                variables[name].assign(value)

    def get_average(self) -> Arrays:
        return self.get() | (self._pending_average or {}) | copy_to_numpy(self._average)

    def set_average(self, snapshot: Arrays) -> None:
        self._pending_average = None if self.model.built else snapshot
        for name, variable in self.get_variables().items():
            if name in self._average:
                self._average[name].assign(snapshot[name])
            elif variable.trainable and "float" in variable.dtype and name in snapshot:
                self._average[name] = keras.Variable(snapshot[name], dtype="float32", trainable=False)

    def update_average(self, ema_rate: float) -> None:
        """Move the average towards the live weights. Inside a graph, `ema_rate` may be a scalar tensor."""
        if self._pending_average is not None:
            self.set_average(self._pending_average or self.get())
        variables = self.get_variables()
        for name, average in self._average.items():
            average.assign_add(ema_rate * (keras.ops.cast(variables[name].value, "float32") - average.value))

    def as_arrays(self, snapshot: Arrays) -> Arrays:
        return snapshot

    def find_batch_norms(self) -> list[keras.Layer]:
        """Return the batch-norm layers that are not frozen, and so update their statistics."""
        layers = self.model._flatten_layers()  # no public method reaches the layers inside custom layers
        return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable]

    def update_batch_norm[Batch](self, batches: Iterable[Batch], forward: Callable[[Batch], object]) -> None:
        """Set the batch-norm statistics to their means over `batches`, with dropout disabled.

        `forward` runs the model in inference mode. If it is a graph, it must not have been traced elsewhere.
        """
        layers = self.find_batch_norms()
        if not layers:
            return
        statistics = [
            (variable, layer.momentum) for layer in layers for variable in (layer.moving_mean, layer.moving_variance)
        ]
        # A traced graph has a fixed momentum, so start from zero and correct the bias afterwards.
        for variable, _ in statistics:
            variable.assign(np.zeros(variable.shape))
        for layer in layers:
            vars(layer)["call"] = _wrap_in_training_mode(layer.call)
        batch_count = 0
        try:
            for batch in batches:
                forward(batch)
                batch_count += 1
        finally:
            for layer in layers:
                del vars(layer)["call"]
        for variable, momentum in statistics:
            variable.assign(variable.numpy() / (1 - momentum**batch_count))


def _sum_variable(variable: keras.Variable) -> float:
    return float(keras.ops.sum(keras.ops.cast(variable.value, "float32")))


def _wrap_in_training_mode(call: Callable[..., object]) -> Callable[..., object]:
    return lambda inputs, training=None, **kwargs: call(inputs, training=True, **kwargs)


def copy_to_numpy(variables: Mapping[str, keras.Variable]) -> Arrays:
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}
