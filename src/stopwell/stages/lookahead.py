"""Train the members of later experiments on idle cores, since DVC runs one stage at a time.

A lookahead process writes only checkpoints. It is killed when DVC reaches its experiment, whose stage then resumes
from them as after any interruption. So no result depends on how far it got.
"""

import os
import signal
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from filelock import FileLock

from stopwell.core.process import exit_with_parent, mark_fresh
from stopwell.core.system_resources import measure_idle_cores
from stopwell.models import frameworks
from stopwell.records.study_paths import StudyPaths
from stopwell.stages import train
from stopwell.study.overlap import list_overlapping_experiments
from stopwell.training.checkpoints import Checkpoints
from stopwell.training.members import Job
from stopwell.training.run import Observer, train_experiment
from stopwell.training.workers.factory import start_workers
from stopwell.training.workers.resources import Resources

MIN_IDLE_CORES = 0.6
MEASUREMENT_SECONDS = 0.1


class _IdleCoreObserver(Observer):
    """Delays the start of each member until a core is idle."""

    def __init__(self, paths: StudyPaths) -> None:
        self._lock_file = paths.locks_directory / "lookahead"

    def on_member_start(self, job: Job) -> None:
        with FileLock(self._lock_file):  # Otherwise all waiting members would see the same idle core.
            while measure_idle_cores(MEASUREMENT_SECONDS) < MIN_IDLE_CORES:
                pass


def _train_members(name: str, paths: StudyPaths) -> None:
    plan = train.read_plan(name, paths)
    experiment, data = train.load_experiment(plan, paths)
    record = train.create_record(name, plan, experiment, paths)
    # The workers are forked first, so that they do not inherit the lock of the checkpoints.
    with (
        start_workers(data, experiment.member_count, Resources(threads=1), record.libraries, paths) as workers,
        Checkpoints(name, record.key, paths) as checkpoints,
    ):
        checkpoints.keep = True
        train_experiment(experiment, workers, _IdleCoreObserver(paths), checkpoints)


def _fork_process(name: str, paths: StudyPaths) -> int:
    """Return the pid of a fork that trains the experiment `name`, and leads a process group with its workers."""
    parent_pid = os.getpid()
    if pid := os.fork():
        os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        exit_with_parent(parent_pid)
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), 1)
            os.dup2(null_device.fileno(), 2)
        mark_fresh()
        _train_members(name, paths)
    finally:
        os._exit(0)  # After an error too: the stage meets the same one, and reports it.


class Lookahead:
    """The lookahead processes of a fork server."""

    def __init__(self, paths: StudyPaths) -> None:
        self._paths = paths
        self._pids: dict[str, int] = {}

    def start_after(self, name: str) -> None:
        """Start a process for each experiment that can train beside the experiment `name`."""
        for other_name, experiment in list_overlapping_experiments(name, self._paths).items():
            if other_name not in self._pids:
                for module_name in frameworks.list_preloadable_modules(experiment.framework):
                    import_module(module_name)
                self._pids[other_name] = _fork_process(other_name, self._paths)

    def kill(self, names: list[str] | None = None) -> None:
        """Kill the processes of the experiments `names`, or all of them."""
        for name in self._pids.keys() & (self._pids if names is None else names):
            pid = self._pids.pop(name)
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
