"""Read from dvc.lock the hashes of what each stage read and wrote."""

import hashlib
from functools import cache
from pathlib import Path

import yaml

from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject
from stopwell.core.layout import LOCK


def compute_md5(content: bytes) -> str:
    """Return the hash that DVC records for a file with this `content`."""
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def read_locked_stages(study_directory: Path) -> dict[str, JsonObject]:
    path = study_directory / LOCK
    return parse_locked_stages(path.read_bytes() if path.exists() else b"", study_directory)


@cache
def parse_locked_stages(content: bytes, study_directory: Path) -> dict[str, JsonObject]:
    """Return the stages in `content` by name. PyYAML's C parser is thirty times as fast as DVC's on a long file."""
    try:
        lock = yaml.load(content, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError:
        raise StopwellError(
            f"{study_directory / LOCK} is damaged or half merged. Run `git checkout HEAD -- {LOCK}`, then `dvc repro`."
        ) from None
    return (lock or {}).get("stages") or {}
