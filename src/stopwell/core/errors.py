"""Errors that the user can fix."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches


class StopwellError(ValueError):
    """Its message names the cause and the fix, so commands show it without a traceback."""


class SettingError(StopwellError):
    """An invalid setting. `path` holds the keys that lead to it from the object that was being validated."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix the message of any error raised in the block with `subject`, such as a file or a row."""
    try:
        yield
    except SettingError, BrokenPipeError:
        raise
    except (StopwellError, OSError) as error:
        raise StopwellError(f"{subject}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def prefix_error_path(*keys: str | int) -> Iterator[None]:
    """Prefix the path of any `SettingError` raised in the block with `keys`."""
    try:
        yield
    except SettingError as error:
        raise SettingError(str(error), *keys, *error.path) from None


@contextmanager
def rewrite_setting_names(spellings: Mapping[str, str]) -> Iterator[None]:
    """Replace each backquoted setting in an error's message by its entry in `spellings`: an option or a key."""
    try:
        yield
    except StopwellError as error:
        message = re.sub(r"`(\w+)`", lambda match: f"`{spellings.get(match[1], match[1])}`", str(error))
        error.args = (message,)
        raise


def format_unknown_choice(subject: str, value: object, choices: Iterable[object]) -> str:
    """Return the message for a `value` that is none of `choices`."""
    names = [str(choice) for choice in choices]
    lowered = {name.lower(): name for name in names}
    close_matches = get_close_matches(str(value).lower(), lowered, n=1)
    hint = f" Did you mean {lowered[close_matches[0]]!r}?" if close_matches else ""
    return f"unknown {subject} {value!r}.{hint} Choose from: {', '.join(names)}."
