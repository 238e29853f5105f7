"""Events through which a tracked run observes the stoppers that run inside its `with` block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from stopwell.core.files import Arrays
from stopwell.stopping.monitor import Outcome
from stopwell.stopping.validation import PerRowValidation


@dataclass(frozen=True)
class TrainingEndEvent:
    outcome: Outcome
    temperature: float
    cooldown_epoch: float | None
    weights: Arrays
    """The trainable weights that are left in the model."""
    rows: Callable[[], PerRowValidation | None]
    """Returns the validation rows, with their keys, as scored by the weights of the reported check."""
    trained_on_valid: bool
    """Whether those weights then trained on the validation rows. `rows` are from before that."""
    shipped_rows: Callable[[], PerRowValidation | None]
    """Returns the validation rows as scored by the weights left in the model: `rows`, unless `trained_on_valid`.

    Those weights have then trained on these rows, so the scores can only detect a cooldown that diverged.
    """


class Listener(Protocol):
    def on_train_begin(self) -> None: ...

    def on_check(self, point: dict[str, float], /) -> None: ...

    def on_train_end(self, event: TrainingEndEvent, /) -> None: ...


LISTENERS: list[Listener] = []
"""A stack with a listener for each open block. Only the last, that of the innermost block, receives events."""
