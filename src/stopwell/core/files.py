"""Atomic writes, versioned JSON and array files, and file hashes."""

import base64
import glob
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from stopwell.core.errors import StopwellError

ARRAYS_FORMAT = 1
"""Of a file of named arrays, unless its details have a version of their own."""

Arrays = dict[str, np.ndarray]
JsonObject = dict[str, Any]
"""Parsed JSON or YAML, before it is validated into a typed model."""


def _remove_stale_temporaries(path: Path) -> None:
    """Remove the temporary files of `path` whose writers were killed."""
    for temporary in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        import psutil

        pid = temporary.suffixes[-2][1:]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            temporary.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_temporaries(path)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def format_json(content: Mapping[str, object]) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: Mapping[str, object]) -> None:
    write_text(path, format_json(content))


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise StopwellError(f"{path} is missing. `dvc repro` or `dvc pull` makes it.") from None
    except (ValueError, zlib.error, safetensors.SafetensorError) as error:
        raise StopwellError(f"cannot read {path}: {error}") from None


def read_json(path: Path) -> JsonObject:
    with translate_read_errors(path):
        return json.loads(path.read_text(encoding="utf-8"))


def serialize_arrays(arrays: Mapping[str, np.ndarray], **details: object) -> bytes:
    # One metadata entry, because safetensors writes several in a random order.
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(packed, {"stopwell": json.dumps({"format": ARRAYS_FORMAT, **details})})


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], **details: object) -> None:
    write_bytes(path, serialize_arrays(arrays, **details))


def read_arrays(path: Path, latest: int = ARRAYS_FORMAT) -> tuple[Arrays, JsonObject]:
    with translate_read_errors(path), safetensors.safe_open(path, "np") as file:
        details = json.loads((file.metadata() or {}).get("stopwell", "{}"))
        check_version(details.get("format", 1), latest)
        return {name: file.get_tensor(name) for name in file.keys()}, details  # noqa: SIM118


def encode_array(array: np.ndarray) -> str:
    """Return `array` as text for a JSON file. Bytes of equal significance are grouped, so that they compress well."""
    planes = np.ascontiguousarray(array).view(np.uint8).reshape(len(array), -1).T.tobytes()
    return f"{array.dtype.str} {json.dumps(array.shape[1:])} {base64.b64encode(zlib.compress(planes, 9)).decode()}"


def decode_array(text: str) -> np.ndarray:
    dtype, shape, content = text.split(" ")
    row_type = np.dtype((dtype, tuple(json.loads(shape))))
    planes = np.frombuffer(zlib.decompress(base64.b64decode(content)), np.uint8).reshape(row_type.itemsize, -1)
    return np.frombuffer(planes.T.tobytes(), row_type)


def check_version(version: int, latest: int) -> None:
    if version > latest:
        raise StopwellError(f"it has format {version}, and this Stopwell reads up to {latest}. Upgrade Stopwell.")


def hash_files(paths: Iterable[Path]) -> str:
    """Return one SHA-256 of the contents of `paths`, in order."""
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
