"""What an adapter needs of a model in any framework, and which of its tensors a snapshot must copy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from stopwell.core.files import Arrays
from stopwell.stopping.stopper import Snapshot, Weights

MAX_SMALL_STATE_SIZE = 1 << 14
"""Non-trainable state with at most this many values, such as batch norm's, is always copied."""


class ModelWeights(Weights, Protocol):
    def set(self, snapshot: Snapshot, skip_missing: bool = False) -> None:
        """Load `snapshot`. With `skip_missing`, ignore the tensors that the model no longer has."""

    def as_arrays(self, snapshot: Snapshot) -> Arrays: ...


class ModelHandle(Protocol):
    """A model and its optimizers. Lists of learning rates have one entry for each parameter group."""

    process_count: int
    is_main_process: bool

    @property
    def weights(self) -> ModelWeights: ...

    def get_learning_rates(self) -> list[float]: ...

    def get_target_rate(self) -> float:
        """Return the sum of the learning rates that a warm-up would reach."""

    def limit_learning_rates(self, max_rates: Sequence[float]) -> None:
        """Lower each learning rate that exceeds its entry in `max_rates`."""

    def restore_learning_rates(self, rates: Sequence[float]) -> None:
        """Remove any limit, and set the learning rates to `rates` unless that is empty."""

    def update_batch_norm(self) -> None:
        """Recompute the batch-norm statistics for the current weights."""

    def all_gather[Item](self, item: Item) -> list[Item]:
        """Return the `item` of each process, in rank order."""

    def broadcast_weights(self) -> None:
        """Copy the main process's weights to all other processes."""


class MutableTensorTracker[Tensor]:
    """The tensors of a model that training changes. Snapshots omit the rest, so a frozen backbone costs no memory.

    A tensor that no optimizer trains, such as an EMA teacher's or a codebook, counts once its sum has changed.
    """

    def __init__(self, compute_sum: Callable[[Tensor], float]) -> None:
        self._compute_sum = compute_sum
        self._initial_sums: dict[str, str] = {}
        self._mutable_names: set[str] = set()

    def select_mutable(self, tensors: Mapping[str, Tensor], is_mutable: Callable[[Tensor], bool]) -> dict[str, Tensor]:
        """Return those of `tensors` that have changed or have satisfied `is_mutable`, now or in an earlier call."""
        for name, tensor in tensors.items():
            if name not in self._mutable_names and (is_mutable(tensor) or self._has_changed(name, tensor)):
                self._mutable_names.add(name)
        return {name: tensor for name, tensor in tensors.items() if name in self._mutable_names}

    def _has_changed(self, name: str, tensor: Tensor) -> bool:
        current_sum = repr(self._compute_sum(tensor))  # compared as strings, so that NaN equals itself
        return self._initial_sums.setdefault(name, current_sum) != current_sum
