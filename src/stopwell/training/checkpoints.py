"""Checkpoints of an unfinished run, in a directory named by the run's key so that no other run resumes from them."""

import hashlib
import json
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar, Self

import numpy as np
from filelock import FileLock, Timeout

from stopwell.core.errors import StopwellError
from stopwell.core.files import ARRAYS_FORMAT, Arrays, read_arrays, write_arrays
from stopwell.records.study_paths import StudyPaths

CHECKPOINT_TIME_FRACTION = 0.015
MIN_INTERVAL_SECONDS = 1.0
WEIGHT_BYTES_PER_SECOND = 10**8
"""Estimates the duration of the first save. A checkpoint holds about five copies of the weights."""
MAX_CHECKPOINTS_PER_MEMBER = 2
"""The older one is the fallback if the latest is damaged."""
MAX_AGE_SECONDS = 30 * 86_400
CUT_SHORT_PREFIX = "limit-"
COMPLETE_FILE = "complete"
"""Marks a directory that is retained only for a change of `time_limit`."""

CheckpointState = tuple[Arrays, dict[str, Any]]
"""Arrays by name, and JSON-serialisable details."""


def _compute_checksum(arrays: Arrays, details_json: str) -> int:
    checksum = zlib.crc32(details_json.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum


class CheckpointTimer:
    """A schedule under which saving checkpoints takes `CHECKPOINT_TIME_FRACTION` of the training time."""

    def __init__(self, weights: Arrays) -> None:
        self._schedule_next(sum(array.nbytes for array in weights.values()) / WEIGHT_BYTES_PER_SECOND)

    def _schedule_next(self, save_seconds: float) -> None:
        self._due_time = time.monotonic() + max(MIN_INTERVAL_SECONDS, save_seconds / CHECKPOINT_TIME_FRACTION)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_time

    @contextmanager
    def time_save(self) -> Iterator[None]:
        """Schedule the next checkpoint from the duration of the block, which saves one."""
        start_time = time.monotonic()
        yield
        self._schedule_next(time.monotonic() - start_time)


class Checkpoints:
    """The checkpoint directory of one run, which a `with` block locks. It is removed only if the block succeeds.

    Under a `time_limit` it is retained, so that a higher limit continues from it and repeats no finished member.
    """

    _retained_directories: ClassVar[dict[str, Path]] = {}
    """By experiment, the directory that this process retained with `keep` until its next attempt succeeds."""

    def __init__(self, experiment: str, key: str, paths: StudyPaths, time_limit: float | None = None) -> None:
        self._key = key
        self._time_limit = time_limit
        self._experiment_id = hashlib.sha256(f"{paths.path_in_project}/{experiment}".encode()).hexdigest()[:8]
        self.directory = paths.checkpoints_directory / f"{experiment}-{self._experiment_id}-{key}"
        self._cut_short_directory = self.directory / f"{CUT_SHORT_PREFIX}{time_limit}"
        """The members that `time_limit` has cut short, which only a run under the same limit may resume from."""
        self.keep = False
        """Set it to retain the directory although the block succeeds."""
        self._locks_directory = paths.locks_directory
        self._lock = self._create_lock(self.directory)
        self._has_warned = False

    def _create_lock(self, directory: Path) -> FileLock:
        return FileLock(self._locks_directory / directory.name)

    def __enter__(self) -> Self:
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            print("Another process is training the same run. Waiting for it.", flush=True)
            self._lock.acquire()
        return self

    def __exit__(
        self, exception_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None and self.keep:
            self._retained_directories[self._experiment_id] = self.directory
        elif error is None and self._time_limit:
            for directory in self.directory.glob(f"{CUT_SHORT_PREFIX}*"):
                shutil.rmtree(directory, ignore_errors=True)
            with suppress(OSError):
                (self.directory / COMPLETE_FILE).touch()
            self._remove_outdated()
        elif error is None:
            shutil.rmtree(self.directory, ignore_errors=True)
            self._remove_outdated()
        self._lock.release()

    def _remove_outdated(self) -> None:
        """Remove expired directories, and those of the runs that this one replaced, unless they are locked."""
        retained_directory = self._retained_directories.pop(self._experiment_id, None)
        for directory in self.directory.parent.glob("*"):
            with suppress(Timeout, OSError):
                is_replaced = f"-{self._experiment_id}-" in directory.name and (directory / COMPLETE_FILE).exists()
                is_expired = time.time() - directory.stat().st_mtime > MAX_AGE_SECONDS
                if directory == retained_directory or is_replaced or is_expired:
                    with self._create_lock(directory).acquire(timeout=0):
                        shutil.rmtree(directory)

    def _list_files(self, member_index: int) -> list[Path]:
        """Return the member's checkpoints, newest first."""
        return sorted(self.directory.glob(f"{member_index}-*.safetensors"), reverse=True)

    def save(self, member_index: int, step: int | None, state: CheckpointState, is_cut_short: bool = False) -> None:
        """Write `state`, or warn once if that fails. `step` is None for a member that has finished."""
        arrays, details = state
        details_json = json.dumps(details)
        step_label = "finished" if step is None else f"{step:012}"
        directory = self._cut_short_directory if is_cut_short else self.directory
        path = directory / f"{member_index}-{step_label}.safetensors"
        content = arrays | {"state": np.frombuffer(details_json.encode(), np.uint8)}
        try:
            write_arrays(path, content, key=self._key, checksum=_compute_checksum(arrays, details_json))
            for old_path in self._list_files(member_index)[MAX_CHECKPOINTS_PER_MEMBER:]:
                old_path.unlink()
        except OSError as error:
            if not self._has_warned:
                print(f"warning: training continues without new checkpoints: {error}", file=sys.stderr)
            self._has_warned = True

    def list_finished_files(self, member_index: int) -> list[Path]:
        name = f"{member_index}-finished.safetensors"
        return [path for path in (self.directory / name, self._cut_short_directory / name) if path.exists()]

    def load_finished(self, member_index: int) -> CheckpointState | None:
        return self._load_first_valid(self.list_finished_files(member_index))

    def load_latest(self, member_index: int) -> CheckpointState | None:
        return self._load_first_valid(self._list_files(member_index))

    def _load_first_valid(self, paths: list[Path]) -> CheckpointState | None:
        """Return the first of `paths` that passes its checksum, and delete those before it."""
        for path in paths:
            with suppress(StopwellError, KeyError, ValueError):
                arrays, metadata = read_arrays(path)
                details_json = arrays.pop("state").tobytes().decode()
                checksum = _compute_checksum(arrays, details_json)
                if metadata == {"format": ARRAYS_FORMAT, "key": self._key, "checksum": checksum}:
                    return arrays, json.loads(details_json)
            print(f"warning: the checkpoint {path} is damaged, and is skipped.", file=sys.stderr)
            path.unlink()
        return None
