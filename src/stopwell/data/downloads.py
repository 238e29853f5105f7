"""Find a dataset's file on this machine, or download it once into the user's cache."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from stopwell.core.errors import StopwellError
from stopwell.core.files import write_atomically
from stopwell.records.study_paths import StudyPaths

ATTEMPTS_PER_URL = 3
RETRY_DELAY_SECONDS = 0.5
CONNECT_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class RemoteFile:
    directory: str
    """The subdirectory of `STOPWELL_DATA`, and of the cache, that holds the file."""
    name: str
    urls: list[str]
    is_download_intact: Callable[[Path], bool]


def _get_data_directory() -> Path | None:
    """Return the directory that `STOPWELL_DATA` names, or None if the variable is not set."""
    setting = os.environ.get("STOPWELL_DATA")
    if not setting:
        return None
    # DVC runs a stage in its study's directory, which need not be where the user typed the path.
    path = Path(setting).expanduser()
    for directory in (StudyPaths.from_current_directory().project_root / path, Path.cwd() / path):
        if directory.is_dir():
            return directory.resolve()
    raise StopwellError(f"STOPWELL_DATA is {setting!r}, which is not a directory. Correct it or unset it.")


def find_local_copy(directory: str, name: str) -> Path | None:
    """Return the file `directory/name` under `STOPWELL_DATA`, also if a browser has decompressed it."""
    root = _get_data_directory()
    if root is None:
        return None
    paths = (root / directory / name, root / directory / name.removesuffix(".gz"))
    return next((path for path in paths if path.is_file()), None)


def format_download_hint(directory: str, name: str, url: str) -> str:
    """Return instructions for downloading the file at `url` by hand, as `directory/name` under `STOPWELL_DATA`."""
    root = _get_data_directory()
    destination = root / directory / name if root else f"DIR/{directory}/{name}, then set STOPWELL_DATA=DIR"
    return f"Get it from {url}\nand save it as {destination}"


def fetch_file(file: RemoteFile) -> Path:
    """Return the copy of `file` under `STOPWELL_DATA`, else the cached one, else a new download."""
    if path := find_local_copy(file.directory, file.name):
        return path
    cache_path = user_cache_path("stopwell") / file.directory / file.name
    if cache_path.is_file() and file.is_download_intact(cache_path):
        return cache_path
    import pooch
    import requests

    timeout = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
    for url in file.urls * ATTEMPTS_PER_URL:
        try:
            with write_atomically(cache_path) as temporary_path:
                pooch.HTTPDownloader(progressbar=True, timeout=timeout)(url, str(temporary_path), None)
                if not file.is_download_intact(temporary_path):
                    raise StopwellError("the checksum did not match")
            return cache_path
        except (requests.RequestException, StopwellError) as error:
            cause = "no connection" if isinstance(error, requests.ConnectionError) else str(error)
            time.sleep(RETRY_DELAY_SECONDS)
    hint = format_download_hint(file.directory, file.name, file.urls[0])
    raise StopwellError(f"could not download {file.name} in {ATTEMPTS_PER_URL} attempts ({cause}).\n{hint}")
