"""Run DVC in a subprocess on behalf of a Python caller, with progress, exceptions and a clean interrupt."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import files
from pathlib import Path

from filelock import FileLock, Timeout

from stopwell.core.errors import StopwellError
from stopwell.core.process import get_subprocess_environment
from stopwell.records.study_paths import StudyPaths
from stopwell.study.clock import START_TIME_VARIABLE

LOCK_FILE = Path(".stopwell/python.lock")
STOP_TIMEOUT_SECONDS = 15
"""How long DVC has to exit after each signal, before it gets the next."""
MAX_ERROR_LINES = 40
REMOVED_VARIABLES = ("DVC_ROOT", "DVC_STAGE", "SHELL", "FORCE_COLOR", "CLICOLOR_FORCE")
"""Those of an enclosing DVC stage, a shell whose start-up files could reset PATH, and Jupyter's colour switches."""
STAGE_START = re.compile(r"Running stage '(.+)':")
DVC_BOILERPLATE = re.compile(
    r"> |Stage '|'.*' didn't change|(Updating|Generating) lock file|To track the changes|To enable auto staging|"
    r"\t(git add|dvc config)|Use `dvc push`|Verifying data sources|Data and pipelines are up to date|"
    r"WARNING: '.*' is empty"
)
REPORTED_STAGES = ("train", "blend")
"""The other stages take a moment each, so they get no line of their own."""


def _find_script_directories() -> list[str]:
    """Return the directories of this environment's `stopwell` and `python`, which dvc.yaml calls by name."""
    scripts = [file.locate() for file in files("stopwell") or () if file.name in ("stopwell", "stopwell.exe")]
    directories = [Path(sys.executable).parent, Path(sysconfig.get_path("scripts"))]
    return list(map(str, [*(Path(script).resolve().parent for script in scripts), *directories]))


def _build_environment(start_time: float) -> dict[str, str]:
    environment = {key: value for key, value in get_subprocess_environment().items() if key not in REMOVED_VARIABLES}
    # The subprocess has another working directory.
    python_paths = (str(Path(path).absolute()) for path in environment["PYTHONPATH"].split(os.pathsep))
    return environment | {
        "PATH": os.pathsep.join([*_find_script_directories(), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join(python_paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        START_TIME_VARIABLE: repr(start_time),
    }


def _stop_process_group(process: subprocess.Popen[str]) -> None:
    """Interrupt DVC and its stage as Ctrl-C does, and wait until they have recorded it."""
    try:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal_number)
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=STOP_TIMEOUT_SECONDS)
                return
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def _format_failure(stage: str, lines: list[str], paths: StudyPaths) -> str:
    """Return the stage's own error message among its last `lines`, or else all of them."""
    stage_lines = [line for line in lines if not re.match(r"ERROR: failed to reproduce .*: failed to run", line)]
    start = next((index for index, line in enumerate(stage_lines) if line.startswith("error: ")), 0)
    message = "\n".join(stage_lines[start:] or lines).removeprefix("error: ").strip()
    return f"{f'the stage {stage}' if stage else 'DVC'} failed in {paths.directory}:\n{message}"


def run_pipeline(paths: StudyPaths, start_time: float, verbose: bool) -> None:
    """Run `dvc repro` in the study, and raise `StopwellError` if it fails.

    `start_time` is the Unix time from which the study's `time_limit` counts. With `verbose`, print the stages' output.
    """
    stage = ""
    stage_lines = deque[str](maxlen=MAX_ERROR_LINES)
    # In its own session, DVC gets an interrupt exactly once, whether or not the caller's whole group got it.
    with subprocess.Popen(
        [sys.executable, "-m", "dvc", "repro"],
        cwd=paths.directory,
        env=_build_environment(start_time),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        assert process.stdout
        try:
            for raw_line in process.stdout:
                line = raw_line.rstrip()
                if match := STAGE_START.fullmatch(line):
                    stage = match[1]
                    stage_lines.clear()
                    if verbose and stage.startswith(REPORTED_STAGES):
                        print(f"[{time.time() - start_time:.0f} s] {stage.replace('@', ' ')}", flush=True)
                elif not DVC_BOILERPLATE.match(line):
                    # Only the report has paragraphs. DVC's own empty lines follow a line of the boilerplate.
                    if verbose and (line or (stage == "report" and any(list(stage_lines)[-1:]))):
                        print(line, flush=True)
                    stage_lines.append(line)
            process.wait()
        except BaseException:
            try:
                if verbose:
                    print("Stopping. The same call resumes this run.", flush=True)
            finally:  # The exception may be that of a closed standard output.
                _stop_process_group(process)
            raise
    if process.returncode:
        raise StopwellError(_format_failure(stage, list(filter(None, stage_lines)), paths))


@contextmanager
def lock_study(paths: StudyPaths) -> Iterator[None]:
    """Keep other Python callers from changing the study's inputs while this one runs it."""
    # Until a new study has its DVC project, `paths.locks_directory` is in the enclosing repository.
    lock = FileLock(paths.directory / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise StopwellError(f"another call is running the study in {paths.directory}. Wait until it ends.") from None
    try:
        yield
    finally:
        lock.release()
