"""Parse params.yaml without validating it."""

from copy import deepcopy
from functools import lru_cache
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject


@lru_cache
def _load_yaml(content: bytes) -> JsonObject:
    """A diff reads the same params.yaml three times, and the parser is slow."""
    return YAML(typ="safe", pure=True).load(content)


def parse_params(content: bytes, source: str) -> JsonObject:
    """Return the unvalidated `content` of a params.yaml, which an error message calls `source`."""
    try:
        return deepcopy(_load_yaml(content))
    except YAMLError as error:
        raise StopwellError(f"{source} is not valid YAML: {error}") from None


def read_params(path: Path) -> JsonObject:
    try:
        return parse_params(path.read_bytes(), str(path))
    except FileNotFoundError:
        raise StopwellError(f"there is no {path} here. Run this in a study's directory.") from None
