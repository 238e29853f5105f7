"""The rows and the learning rate of each step. Both depend only on the seed and the step."""

import math
from copy import copy
from typing import Self

import numpy as np

from stopwell.features.base import Features, Inputs
from stopwell.metrics.weights import RowWeights, select_weights
from stopwell.models.backends.base import Steps, compute_class_weights
from stopwell.models.settings import Training
from stopwell.stopping.auto import BATCH_NORM_BATCHES
from stopwell.stopping.cooldown_sampler import build_cooldown_pool
from stopwell.training.augmentation import Augment
from stopwell.training.data import Examples
from stopwell.training.settings import Experiment

MAX_VALUES_PER_CALL = 1 << 23
"""Bounds the memory of the inputs of one backend call."""
MAX_FULL_BATCH_STEPS_PER_CALL = 1000


class Batches:
    """Shuffled mini-batches. An epoch's last batch is padded from its first, so that all batches have one size."""

    def __init__(self, experiment: Experiment, features: Features, train: Examples) -> None:
        self.experiment = experiment
        self.features = features
        self._train = train
        self.inputs = train.inputs
        self.labels, self.weights = self._encode_targets(self.inputs, train)
        self._pool = np.arange(len(train.labels))
        """The row indices of one pass."""
        self._start_step = 0
        """The step at which the first pass begins."""
        self._pass_cache: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}
        """The result of `_draw_pass` for the latest pass."""
        self._configure_batches()

    def _configure_batches(self) -> None:
        row_count = len(self._train.labels)
        self.batch_size = min(self.experiment.training.batch_size, row_count)
        self.steps_per_epoch = math.ceil(row_count / self.batch_size)
        first_batch = self.features.get_batch(self.inputs, slice(self.batch_size))
        values_per_row = first_batch.size / self.batch_size  # the size of a sparse matrix counts its stored values
        self.max_steps_per_call = max(1, int(MAX_VALUES_PER_CALL / (self.batch_size * max(values_per_row, 1))))

    def _encode_targets(self, inputs: Inputs, *splits: Examples) -> tuple[np.ndarray, RowWeights]:
        """Return the labels of `splits` as a backend trains on them, and each row's weight times its class weight."""
        task = self.features.task
        labels = np.concatenate([split.labels for split in splits])
        class_weights = compute_class_weights(task, self.experiment.training)
        weights = None if class_weights is None else class_weights[labels]
        if self._train.weights is not None:
            row_weights = np.concatenate([split.weights for split in splits]) / (self._train.weights.mean() or 1)
            weights = (row_weights if weights is None else row_weights * weights).astype(np.float32)
        return self.features.encode_targets(inputs, labels, weights)

    def extend_with_valid(self, valid: Examples, start_step: int) -> Self:
        """Return the batches of a cooldown on train + `valid` that begins at `start_step`."""
        extended = copy(self)
        extended.inputs = self.features.concatenate_inputs([self._train.inputs, valid.inputs])
        extended.labels, extended.weights = self._encode_targets(extended.inputs, self._train, valid)
        extended._pool = build_cooldown_pool(len(self.labels), len(valid.labels))
        extended._start_step = start_step
        extended._pass_cache = {}
        return extended

    def _draw_pass(self, pass_index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the shuffled row indices of a pass, and their augmentation matrices if there is augmentation."""
        entropy = [self.experiment.seed, pass_index]
        if self._start_step:
            entropy.append(self._start_step)
        random = np.random.default_rng(entropy)
        row_indices = np.resize(random.permutation(self._pool), self._rows_per_pass)
        augment = self.experiment.augment
        if augment == Augment():
            return row_indices, None
        height, width, _ = self.features.shape
        return row_indices, augment.draw_warps(random, len(row_indices), width / height)

    @property
    def _rows_per_pass(self) -> int:
        return math.ceil(len(self._pool) / self.batch_size) * self.batch_size

    def build_steps(self, first_step: int, rates: np.ndarray, ema_rates: np.ndarray) -> Steps:
        """Return a step for each of `rates`, starting at `first_step`."""
        index_chunks = []
        warp_chunks = []
        row_count = len(rates) * self.batch_size
        position = (first_step - self._start_step) * self.batch_size
        end = position + row_count
        while position < end:
            pass_index, offset = divmod(position, self._rows_per_pass)
            if pass_index not in self._pass_cache:
                self._pass_cache = {pass_index: self._draw_pass(pass_index)}
            pass_rows, pass_warps = self._pass_cache[pass_index]
            chunk = slice(offset, offset + end - position)
            index_chunks.append(pass_rows[chunk])
            if pass_warps is not None:
                warp_chunks.append(pass_warps[chunk])
            position += len(index_chunks[-1])
        # The network's members take a batch's rows in turn, so a batch with fewer rows than members is repeated.
        repeat_count = math.ceil(self.experiment.network.min_batch_size / self.batch_size)
        positions = np.tile(np.arange(row_count).reshape(-1, self.batch_size), repeat_count)
        row_indices = np.concatenate(index_chunks)[positions]
        inputs = self.features.get_batch(self.inputs, row_indices.ravel())
        warps = np.concatenate(warp_chunks)[positions.ravel()] if warp_chunks else None
        weights = select_weights(self.weights, row_indices)
        return Steps(first_step, inputs, self.labels[row_indices], warps, rates, ema_rates, weights)

    def build_full_batch_steps(self, first_step: int, rates: np.ndarray, ema_rates: np.ndarray) -> Steps:
        """Return steps that each read all of `inputs`, unshuffled."""
        weights = select_weights(self.weights, None)
        return Steps(first_step, self.inputs, self.labels[None], None, rates, ema_rates, weights)

    def sample_batches(self) -> list[Inputs]:
        """Return a few batches without augmentation, from which to recompute batch-norm statistics."""
        row_indices, _ = self._draw_pass(0)
        batches = row_indices.reshape(-1, self.batch_size)[:BATCH_NORM_BATCHES]
        return [self.features.get_batch(self.inputs, batch) for batch in batches]


class FullBatches(Batches):
    """Batches of all rows, so that every step is an epoch."""

    def _configure_batches(self) -> None:
        self.inputs = self.features.get_batch(self.inputs, slice(None))
        self.batch_size = len(self._train.labels)
        self.steps_per_epoch = 1
        self.max_steps_per_call = MAX_FULL_BATCH_STEPS_PER_CALL

    def extend_with_valid(self, valid: Examples, start_step: int) -> Self:
        extended = super().extend_with_valid(valid, start_step)
        extended.inputs = self.features.get_batch(extended.inputs, extended._pool)
        extended.labels = extended.labels[extended._pool]
        extended.weights = select_weights(extended.weights, extended._pool)
        return extended

    def build_steps(self, first_step: int, rates: np.ndarray, ema_rates: np.ndarray) -> Steps:
        return self.build_full_batch_steps(first_step, rates, ema_rates)

    def sample_batches(self) -> list[Inputs]:
        return []


def create_batches(experiment: Experiment, features: Features, train: Examples) -> Batches:
    batches_class = FullBatches if experiment.network.FULL_BATCH else Batches
    return batches_class(experiment, features, train)


def compute_learning_rates(training: Training, steps: np.ndarray, steps_per_epoch: int, last_step: float) -> np.ndarray:
    """Return the scheduled learning rate at each of `steps`, which count from 0."""
    warmup_steps = training.warmup_steps
    rates = training.learning_rate * np.minimum(1, (steps + 1) / (warmup_steps + 1))
    progress = np.maximum(0, steps - warmup_steps) / max(1, last_step - warmup_steps)
    match training.schedule:
        case "cosine":
            return rates * (1 + np.cos(np.pi * progress.clip(0, 1))) / 2
        case "linear":
            return rates * (1 - progress.clip(0, 1))
        case "exponential":
            return rates * training.decay ** (steps // steps_per_epoch)
    return rates
