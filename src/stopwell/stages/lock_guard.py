"""Repair DVC's files after it is killed.

DVC rewrites dvc.lock and .dvc/tmp/rwlock in place, so a kill during the write leaves a file that it refuses. Each stage
therefore backs up dvc.lock, and a watcher process waits for DVC to exit and repairs both files if needed. The stages
that the backup lacks then come from DVC's run cache.

DVC also hashes a stage's inputs only after the stage has run, so it treats an edit during `check` as checked. The
watcher then removes a plan, which makes the next run repeat `check`.
"""

import hashlib
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stopwell.core.directories import list_files
from stopwell.core.process import get_subprocess_environment
from stopwell.records.study_paths import StudyPaths
from stopwell.study.clock import get_process_start_time

POLL_INTERVAL_SECONDS = 0.02
INPUTS_HASH_SUFFIX = ".read"
START_TIME_SUFFIX = ".start"


def _get_backup_file(dvc: psutil.Process, paths: StudyPaths) -> Path:
    study_hash = hashlib.sha256(bytes(paths.directory.resolve())).hexdigest()[:8]
    return paths.locks_directory / f"{study_hash}-{dvc.pid}-{dvc.create_time():.0f}.lock"


def get_study_start_time(dvc: psutil.Process, paths: StudyPaths) -> float:
    """Return the Unix time at which `dvc` started or, if it ran another study first, began with this one."""
    start_time = get_process_start_time(dvc)
    with suppress(OSError, ValueError):
        file = _get_backup_file(dvc, paths).with_suffix(START_TIME_SUFFIX)
        if not file.exists():
            has_other_study = any(file.parent.glob(f"*-{file.name.partition('-')[2]}"))
            file.write_text(repr(time.time() if has_other_study else start_time))
        return float(file.read_text())
    return start_time


def guard_lock_files(dvc: psutil.Process, stage: str, paths: StudyPaths) -> None:
    """Back up dvc.lock before `stage`, and start the watcher for the first stage that `dvc` runs."""
    with suppress(psutil.Error, OSError):
        backup_file = _get_backup_file(dvc, paths)
        has_watcher = backup_file.exists()
        backup_file.parent.mkdir(parents=True, exist_ok=True)
        temporary_file = backup_file.with_suffix(".part")
        temporary_file.write_bytes(paths.lock_file.read_bytes() if paths.lock_file.exists() else b"")
        temporary_file.replace(backup_file)
        if stage == "check":
            backup_file.with_suffix(INPUTS_HASH_SUFFIX).write_text(_hash_check_inputs(paths))
        if not has_watcher:
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(dvc.pid), backup_file, paths.directory],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=get_subprocess_environment(),
                start_new_session=True,
            )


def _hash_check_inputs(paths: StudyPaths) -> str:
    """Return a hash of the names, sizes and modification times of the files that `check` reads."""
    files = [paths.params_file, paths.requirements_file]
    files += [*list_files(paths.custom_directory), *list_files(paths.raw_directory)]
    stats = {str(file): file.stat() for file in files if file.exists() and "__pycache__" not in file.parts}
    states = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(ascii(states).encode()).hexdigest()


def _is_corrupt(lock_file: Path) -> bool:
    """Return whether DVC refuses `lock_file`.

    DVC validates only a file with an unusual ending, since it is slow to import and the next run may start soon.
    """
    content = lock_file.read_bytes()
    if not content:
        return True
    if re.search(rb"\n +(size|nfiles): \d+\r?\n\Z", content):
        return False
    from dvc.exceptions import DvcException
    from dvc.schema import COMPILED_LOCKFILE_SCHEMA
    from dvc.utils import strictyaml

    try:
        strictyaml.load(str(lock_file), COMPILED_LOCKFILE_SCHEMA)
    except DvcException:
        return True
    return False


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _wait_for_exit(pid: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        while is_alive(process):
            time.sleep(POLL_INTERVAL_SECONDS)


def _repair_files(backup_file: Path, paths: StudyPaths) -> None:
    inputs_hash_file = backup_file.with_suffix(INPUTS_HASH_SUFFIX)
    with suppress(OSError):
        if inputs_hash_file.read_text() != _hash_check_inputs(paths):
            paths.get_plan_file("report", "study").unlink(missing_ok=True)
        inputs_hash_file.unlink()
    rwlock_file = paths.project_root / ".dvc/tmp/rwlock"
    if rwlock_file.exists() and not rwlock_file.stat().st_size:
        time.sleep(0.1)  # Another DVC process may be writing it.
        if not rwlock_file.stat().st_size:
            rwlock_file.unlink()
    if paths.lock_file.exists() and _is_corrupt(paths.lock_file):
        if backup_file.stat().st_size:
            backup_file.replace(paths.lock_file)
        else:
            paths.lock_file.unlink()
    backup_file.with_suffix(START_TIME_SUFFIX).unlink(missing_ok=True)
    backup_file.unlink(missing_ok=True)


if __name__ == "__main__":
    _wait_for_exit(int(sys.argv[1]))
    _repair_files(Path(sys.argv[2]), StudyPaths(Path(sys.argv[3])))
