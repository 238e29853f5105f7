"""Validate names, and match names that differ only in case or punctuation."""

import re
from collections.abc import Iterable
from functools import lru_cache

# A name becomes a file, a DVC stage and a word in a shell command.
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
NAME_RULE = "a name starts with a letter, and holds up to 64 letters, digits, '-' and '_'."


@lru_cache(maxsize=1 << 14, typed=True)
def normalize_name(name: object) -> str:
    """Return a key that is the same for `Petal length`, `petal_length` and `PetalLength`."""
    return re.sub(r"[\W_]+", "", str(name)).casefold() or str(name)


def match_names(requested: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map each `requested` name to the equal `available` one, or to the only one with the same normalized name."""
    requested = list(requested)
    available = list(available)
    exact_names = set(requested) & set(available)
    names_by_key: dict[str, list[str]] = {}
    for name in available:
        if name not in exact_names:
            names_by_key.setdefault(normalize_name(name), []).append(name)
    matches = {}
    for name in requested:
        candidates = [name] if name in exact_names else names_by_key.get(normalize_name(name), [])
        if len(candidates) == 1:
            matches[name] = candidates[0]
    return matches


def split_words(name: object) -> list[str]:
    """Return the lower-case words of `name`: `is` and `fraud` for `isFraud`, `IS_FRAUD` and `Is fraud?`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", str(name)).casefold())
