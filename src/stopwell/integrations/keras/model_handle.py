"""The `ModelHandle` of a compiled Keras model."""

import math
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from stopwell.integrations.keras.batches import KerasData, select_rows
from stopwell.integrations.keras.weights import KerasWeights
from stopwell.stopping.auto import BATCH_NORM_BATCHES

BATCH_NORM_BATCH_SIZE = 128


class KerasModelHandle:
    process_count = 1
    is_main_process = True

    def __init__(self, model: keras.Model, train_inputs: KerasData = None) -> None:
        """`train_inputs` are the rows from which batch-norm statistics are recomputed."""
        self.model = model
        self.weights = KerasWeights(model)
        self.optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        self._train_inputs = train_inputs
        self._max_rate: keras.Variable | None = None
        self._remove_schedule_limit()  # a fit that failed may have left one
        self._initial_rate = sum(self.get_learning_rates())

    def get_learning_rates(self) -> list[float]:
        return [float(keras.ops.convert_to_numpy(self.optimizer.learning_rate))]

    def get_target_rate(self) -> float:
        return self._initial_rate

    def limit_learning_rates(self, max_rates: Sequence[float]) -> None:
        optimizer = self.optimizer
        if isinstance(optimizer._learning_rate, keras.Variable):
            optimizer.learning_rate = min(*self.get_learning_rates(), *max_rates)
            return
        if self._max_rate is None:  # a schedule is part of the graph, so the limit has to be too
            self._max_rate = keras.Variable(max_rates[0], trainable=False)
            get_scheduled = optimizer._get_current_learning_rate
            vars(optimizer)["_get_current_learning_rate"] = lambda: keras.ops.minimum(get_scheduled(), self._max_rate)
            self.model.make_train_function(force=True)
        self._max_rate.assign(max_rates[0])

    def restore_learning_rates(self, rates: Sequence[float]) -> None:
        if rates and isinstance(self.optimizer._learning_rate, keras.Variable):
            self.optimizer.learning_rate = rates[0]
        self._remove_schedule_limit()

    def _remove_schedule_limit(self) -> None:
        if vars(self.optimizer).pop("_get_current_learning_rate", None):
            self.model.make_train_function(force=True)

    def update_batch_norm(self) -> None:
        self.weights.update_batch_norm(self._sample_batches(), lambda batch: self.model(batch, training=False))

    def _sample_batches(self) -> Iterator[KerasData]:
        row_count = keras.tree.flatten(self._train_inputs)[0].shape[0]
        # At random, because data is often sorted by class.
        indices = np.random.default_rng(0).permutation(row_count)[: BATCH_NORM_BATCHES * BATCH_NORM_BATCH_SIZE]
        for batch_indices in np.array_split(indices, math.ceil(len(indices) / BATCH_NORM_BATCH_SIZE)):
            yield select_rows(self._train_inputs, batch_indices)

    def all_gather[Item](self, item: Item) -> list[Item]:
        return [item]

    def broadcast_weights(self) -> None: ...
