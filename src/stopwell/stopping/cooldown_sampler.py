"""Sample batches from train + validation during the learning-rate cooldown."""

import numpy as np

VALID_REPEATS = 3
"""How often each validation row occurs in a pass. They are oversampled because the model has not yet seen them."""


def build_cooldown_pool(train_row_count: int, valid_row_count: int) -> np.ndarray:
    """Return the row indices of one pass. Those of the validation rows start at `train_row_count`."""
    valid_indices = np.arange(train_row_count, train_row_count + valid_row_count)
    return np.append(np.arange(train_row_count), valid_indices.repeat(VALID_REPEATS))


class CooldownSampler:
    """The row indices of each batch. They depend on the batch's index alone, so a resumed run sees the same batches."""

    def __init__(self, train_row_count: int, valid_row_count: int, batch_size: int) -> None:
        self.train_row_count = train_row_count
        self._batch_size = batch_size
        self._order = np.random.default_rng(0).permutation(build_cooldown_pool(train_row_count, valid_row_count))

    def __getitem__(self, batch_index: int) -> np.ndarray:
        start = batch_index * self._batch_size
        return self._order.take(np.arange(start, start + self._batch_size), mode="wrap")
