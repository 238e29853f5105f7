"""Slice the data that Keras accepts, and train on batches of training and validation rows during the cooldown."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from scipy import sparse

from stopwell.core.errors import StopwellError
from stopwell.stopping.cooldown_sampler import CooldownSampler

type KerasData = Any
"""What `fit` accepts: a nested structure of arrays or tensors, or an iterable of batches. Keras has no type for it."""

DEFAULT_BATCH_SIZE = 32
"""The default of `fit`."""


def select_rows(arrays: KerasData, indices: slice | np.ndarray) -> KerasData:
    """Return the rows at `indices` of each array in the nested structure `arrays`, as dense NumPy arrays."""

    def slice_array(array: KerasData) -> np.ndarray | None:
        if sparse.issparse(array):
            return array.tocsr()[indices].toarray()
        return None if array is None else np.asarray(array)[indices]

    return keras.tree.map_structure(slice_array, arrays)


def count_rows(data: KerasData) -> int:
    """Return the row count of a tuple or list of arrays, and 0 for data that yields batches."""
    is_array_list = isinstance(data, list) and data and hasattr(data[0], "shape")
    if not isinstance(data, tuple) and not is_array_list:
        return 0
    shape = np.shape(keras.tree.flatten(data)[0])
    return shape[0] if shape else 0


class CooldownBatches:
    """Batches of training and validation rows. A callback cannot change the batches of `fit`, so it trains on these."""

    def __init__(self, model: keras.Model, fit_arguments: Mapping[str, KerasData], valid_data: KerasData) -> None:
        train_arrays = (fit_arguments.get(name) for name in ("x", "y", "sample_weight"))
        train_data = tuple(arrays for arrays in train_arrays if arrays is not None)
        if count_rows(valid_data):  # `validation_split` gives None for absent sample weights
            valid_data = tuple(arrays for arrays in valid_data if arrays is not None)
        train_count = count_rows(train_data)
        valid_count = count_rows(valid_data)
        if not train_count or not valid_count or len(train_data) != len(valid_data):
            raise StopwellError(
                "give_back needs training and validation data as arrays, with sample weights in both or neither."
            )
        self._model = model
        self._train_data = train_data
        self._valid_data = valid_data
        self._train_count = train_count
        self._class_weight = fit_arguments.get("class_weight")
        batch_size = fit_arguments.get("batch_size") or DEFAULT_BATCH_SIZE
        self._sampler = CooldownSampler(train_count, valid_count, batch_size)

    def train_on_batch(self, batch_index: int) -> None:
        indices = self._sampler[batch_index]
        is_train = indices < self._train_count
        train_rows = select_rows(self._train_data, indices[is_train])
        valid_rows = select_rows(self._valid_data, indices[~is_train] - self._train_count)
        batch = keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), train_rows, valid_rows)
        self._model.train_on_batch(*batch, class_weight=self._class_weight)
