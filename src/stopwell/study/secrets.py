"""Refuse a credential in params.yaml, which is committed and copied into every model."""

from collections.abc import Iterator
from pathlib import Path

from stopwell.core.errors import StopwellError
from stopwell.core.secrets import find_named_secrets, find_process_secrets, redact_text
from stopwell.core.yaml_locations import prefix_location
from stopwell.study.raw_params import read_params

MIN_ENVIRONMENT_SECRET_LENGTH = 12
"""A shorter one, such as the password `postgres`, may equal an ordinary setting."""

type Keys = tuple[str | int, ...]


def check_no_secrets(path: Path) -> None:
    """Raise an error that gives the line, but not the value, of each credential in the file at `path`."""
    environment_secrets = [secret for secret in find_process_secrets() if len(secret) >= MIN_ENVIRONMENT_SECRET_LENGTH]
    message = (
        f"this looks like a credential, and {path.name} is committed and copied into each model. "
        "Read it from an environment variable in your code or, if only its name misleads, rename the argument."
    )
    if locations := list(_find_secrets(read_params(path), (), environment_secrets)):
        raise StopwellError("\n".join(prefix_location(path, keys, message) for keys in locations))


def _find_secrets(value: object, keys: Keys, environment_secrets: list[str]) -> Iterator[Keys]:
    """Only the arguments of the user's code are checked: elsewhere, keys and values are names from their data."""
    if not isinstance(value, dict | list):
        return
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in entries:
        path = [part for dotted_key in (*keys, key) for part in str(dotted_key).split(".")]
        if "args" not in path[2:-1]:
            yield from _find_secrets(item, (*keys, key), environment_secrets)
        elif any(find_named_secrets(item, path[-1])) or _has_secret_value(item, environment_secrets):
            yield (*keys, key)


def _has_secret_value(value: object, environment_secrets: list[str]) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_has_secret_value(item, environment_secrets) for item in items)
    return isinstance(value, str) and redact_text(value, environment_secrets) != value
