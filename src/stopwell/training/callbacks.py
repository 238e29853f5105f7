"""User callbacks, which params.yaml names and the study's `custom/` directory holds."""

import json
from dataclasses import dataclass, field
from typing import Any

from stopwell.core.errors import SettingError, format_unknown_choice
from stopwell.core.user_code import ImportSpec

NAN = float("nan")


@dataclass
class RunState:
    """The state that each callback hook receives. A value that does not exist yet is NaN."""

    epoch: int = 0
    """The current epoch, from 1."""
    step: int = 0
    """The number of completed steps."""
    train_loss: float = NAN
    """Like `train_accuracy`, the mean over the current epoch."""
    train_accuracy: float = NAN
    valid_loss: float = NAN
    """Like `valid_accuracy`, from the latest check. In `on_epoch_end` it is that of the current weights."""
    valid_accuracy: float = NAN
    metrics: dict[str, float] = field(default_factory=dict)
    """All metrics of that check, by name."""
    best_value: float = NAN
    """The best value of the monitored metric."""
    best_epoch: float = NAN
    stop_request: str | None = field(default=None, repr=False)

    def stop(self, why: str = "a callback asked for it") -> None:
        """End the run after this step. `why` completes the sentence "Stopped because ..."."""
        self.stop_request = self.stop_request or why


class Callback:
    """The hooks that a callback may override. A batch hook limits the backend to one step per call, which is slower."""

    def on_train_begin(self, state: RunState) -> None: ...

    def on_epoch_begin(self, state: RunState) -> None: ...

    def on_batch_begin(self, state: RunState) -> None: ...

    def on_batch_end(self, state: RunState) -> None: ...

    def on_check(self, state: RunState) -> None: ...

    def on_epoch_end(self, state: RunState) -> None: ...

    def on_train_end(self, state: RunState) -> None: ...


HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def list_hooks(callback: object) -> list[str]:
    """Return the names of the hooks that `callback` defines, without those that it inherits from `Callback`."""
    callback_class = type(callback)
    return [
        name
        for name in dir(callback_class)
        if name.startswith("on_") and getattr(callback_class, name) is not getattr(Callback, name, None)
    ]


def _is_json_value(value: object) -> bool:
    """Return whether a round trip through JSON preserves `value` and its types."""
    try:
        return repr(json.loads(json.dumps(value))) == repr(value)
    except TypeError, ValueError:
        return False


def get_callback_state(callback: object) -> object:
    """Return the `state_dict()` of `callback` if it has one, and else those of its attributes that JSON preserves."""
    if hasattr(callback, "state_dict"):
        return callback.state_dict()
    return {name: value for name, value in getattr(callback, "__dict__", {}).items() if _is_json_value(value)}


def restore_callback_state(callback: object, state: object) -> None:
    if hasattr(callback, "state_dict"):
        callback.load_state_dict(state)  # type: ignore[attr-defined]
    elif state:
        assert isinstance(state, dict)
        vars(callback).update(state)


class CallbackSettings(ImportSpec):
    def load_callable(self, **optional_arguments: Any) -> Any:
        callback_class = super().load_callable(**optional_arguments)
        for name in dir(callback_class):
            if name.startswith("on_") and name not in HOOKS:
                raise SettingError(f"{callback_class.__name__} has an {format_unknown_choice('hook', name, HOOKS)}")
        return callback_class
