"""The interface between the training loop and a backend."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from stopwell.core import user_code
from stopwell.core.files import Arrays
from stopwell.core.system_resources import has_bf16_cpu
from stopwell.features.base import Features, Inputs
from stopwell.models.family import Family
from stopwell.models.settings import Training
from stopwell.stopping.stopper import Snapshot, Weights
from stopwell.tasks import Task

PREDICTION_BATCH_SIZE = 512


def compute_class_weights(task: Task, training: Training) -> np.ndarray | None:
    """Return the weights that balance the classes of `task` times `training.class_weights`, or None for neither."""
    if not training.class_weights:
        return task.class_weights
    user_weights = task.resolve_class_weights(training.class_weights)
    return user_weights if task.class_weights is None else user_weights * task.class_weights


@dataclass(frozen=True)
class ModelSpec:
    """All that a backend needs to build a model."""

    network: Family
    training: Training
    features: Features
    seed: int | None
    """None for a model that will only predict, which leaves the random state of the process unchanged."""

    def get_family[FamilyT: Family](self, expected_type: type[FamilyT]) -> FamilyT:
        """Return `network`, which must be of `expected_type`."""
        if not isinstance(self.network, expected_type):
            raise TypeError(f"this backend needs a {expected_type.__name__}, got {type(self.network).__name__}.")
        return self.network

    def build_user_loss(self) -> Callable | None:
        """Return the function, or an instance of the class, that `training.loss` names. None if it is not set."""
        loss_spec = self.training.loss
        if not loss_spec:
            return None
        loss = user_code.import_callable(loss_spec.use)
        if isinstance(loss, type):
            return loss(**loss_spec.args)
        return partial(loss, **loss_spec.args)

    def select_precision(self, gpu_has_bf16: bool | None, is_faster_in_bf16: bool) -> str:
        """Return "fp32" or "bf16" for a network. `gpu_has_bf16` is None on a CPU."""
        has_bf16 = has_bf16_cpu() if gpu_has_bf16 is None else gpu_has_bf16
        if self.seed is None and not has_bf16:  # weights are stored in fp32, and emulating bf16 is several times slower
            return "fp32"
        if self.training.precision != "auto":
            return self.training.precision
        return "bf16" if has_bf16 and is_faster_in_bf16 else "fp32"


@dataclass(frozen=True)
class Steps:
    """Consecutive training steps. `inputs` and `warps` hold their batches, which are of equal size, concatenated."""

    first_step: int
    inputs: Inputs
    labels: np.ndarray
    """Class indices or numbers, of shape (steps, batch size). A multi-output task has a third axis."""
    warps: np.ndarray | None
    """For each image, the 2×3 affine matrix from an output position to an input position, both in -1..1."""
    learning_rates: np.ndarray
    ema_rates: np.ndarray
    """For each step, the fraction by which the moving average of the weights then moves toward them."""
    weights: np.ndarray | None = None
    """The weight of each row's loss, of shape (steps, batch size)."""

    def validate(self, min_batch_size: int) -> None:
        """Raise unless each label has a row of inputs, and each batch has `min_batch_size` rows."""
        step_count, batch_size = self.labels.shape[:2]
        if self.inputs.shape[0] != step_count * batch_size:
            raise RuntimeError(f"got {self.inputs.shape[0]} rows of inputs for {step_count * batch_size} labels.")
        if batch_size < min_batch_size:
            raise RuntimeError(f"a batch of {batch_size} rows leaves some of {min_batch_size} members untrained.")


class LayerSummary(NamedTuple):
    name: str
    output_shape: tuple[int, ...]
    """For one row."""
    parameter_count: int


class Backend(Protocol):
    """One model in one framework."""

    precision: str
    device: str

    @property
    def weights(self) -> Weights: ...

    def train(self, steps: Steps) -> dict[str, np.ndarray]:
        """Take `steps`, and return the loss and the task's `TRAIN_METRICS` at each.

        The results must not depend on how the steps are grouped into calls.
        """

    def predict(self, inputs: Inputs, warp: np.ndarray | None = None) -> np.ndarray:
        """Return a row of outputs for each of `inputs`. Images are first transformed by `warp`, as in `Steps.warps`."""

    def update_batch_norm(self, batches: Iterable[Inputs]) -> None:
        """Recompute the batch-norm statistics over `batches`, for the current weights."""

    def export_weights(self) -> Arrays: ...

    def load_weights(self, arrays: Arrays) -> None: ...

    def summarize_layers(self) -> list[LayerSummary]: ...


class NeuralBackend(Backend, Protocol):
    def forward(self, batches: Iterable[Inputs]) -> np.ndarray:
        """Return the concatenated outputs for `batches`, which are in the form that `Features.get_batch` returns."""


@runtime_checkable
class Resumable(Protocol):
    """A backend that can be checkpointed. LightGBM cannot, because it does not expose its random state."""

    def to_arrays(self, snapshot: Snapshot) -> Arrays: ...

    def from_arrays(self, arrays: Arrays) -> Snapshot: ...

    def get_state(self) -> Arrays:
        """Return all that later steps depend on: the live weights, the optimiser's state and any random state."""

    def set_state(self, state: Arrays) -> None: ...


@runtime_checkable
class SupportsWarmStart(Protocol):
    def warm_start(self, train: Steps, valid_inputs: Inputs, valid_labels: np.ndarray) -> None:
        """Fit the initial weights. `train` is one step that holds all training rows."""


@runtime_checkable
class SupportsUserLoss(Protocol):
    def compute_user_losses(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the user's loss of `outputs` against `labels`: one value for each row, or their mean."""


def iter_batches(inputs: Inputs, features: Features, batch_size: int = PREDICTION_BATCH_SIZE) -> Iterator[Inputs]:
    for start in range(0, len(inputs), batch_size):
        yield features.get_batch(inputs, slice(start, start + batch_size))
