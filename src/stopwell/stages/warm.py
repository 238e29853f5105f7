"""The fork server that the stages of one ``dvc repro`` share, so that each library is imported once.

It computes nothing and never imports user code. While a stage runs, it imports what later ones need. Each stage is a
fork of it, and so starts in the state of a new process. It exits when DVC does.
The docs and `STOPWELL_WARM` call it the warm process.
"""

import atexit
import gc
import json
import math
import os
import select
import signal
import socket
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import psutil

from stopwell.core import layout, user_code
from stopwell.core.process import exit_with_parent, mark_fresh, raise_gc_threshold, run_as_command
from stopwell.core.system_resources import apply_wait_policy
from stopwell.records.events import LifecycleEvent
from stopwell.records.study_paths import StudyPaths
from stopwell.stages.launch import StageRequest, is_same_user, run_stage
from stopwell.stages.lock_guard import is_alive
from stopwell.tracking.client import Tracker, Writer

if TYPE_CHECKING:
    from stopwell.stages.lookahead import Lookahead

POLL_INTERVAL_SECONDS = 0.01
EXIT_TIMEOUT_SECONDS = 1.0
"""The time that a stage has to record the signal that ended DVC, before it is killed."""
MAX_REQUEST_BYTES = 65_536
TRACKED_STAGES = ("train", "evaluate", "report")
WHOLE_RUN_OPTIONS = ("-f", "--force", "-q", "--quiet", "-v", "--verbose", "--no-run-cache", "--pull", "report")


class ForkedStage(NamedTuple):
    connection: socket.socket
    request: StageRequest
    descriptors: list[int]
    """The launcher's standard input, output and error."""


def serve_requests(listener: socket.socket, dvc: psutil.Process, paths: StudyPaths) -> ForkedStage | None:
    """Return the stage to run in each fork, and None in the server once `dvc` has exited."""
    will_run_report = _will_run_report(dvc.cmdline())
    lookahead: Lookahead | None = None
    while is_alive(dvc):
        stage = _accept_request(listener)
        if not stage:
            continue
        request = stage.request
        if lookahead:
            lookahead.kill(request["names"] if request["stage"] == "train" else None)
        # If the report is sure to follow, only it waits for MLflow. DVC runs it if one of its outputs is missing.
        is_flush_deferred = will_run_report and request["stage"] not in ("check", "report")
        if is_flush_deferred:
            paths.markdown_report_file.unlink(missing_ok=True)
        if is_flush_deferred or request["stage"] in TRACKED_STAGES:
            Tracker.shared = Tracker.shared or Writer.start(paths)
        _prepare_stage(request, paths)
        server_pid = os.getpid()
        pid = os.fork()
        if pid == 0:
            exit_with_parent(server_pid)
            listener.close()
            return stage
        with ThreadPoolExecutor(1) as executor:
            supervision = executor.submit(_supervise_stage, pid, stage, dvc, is_flush_deferred)
            if will_run_report and request["stage"] != "report":
                with suppress(Exception):  # The later stage raises the same error, and reports it.
                    lookahead = lookahead or _import_later_stages(paths)
                    if request["stage"] == "train":
                        lookahead.start_after(*request["names"])
        supervision.result()
    if lookahead:
        lookahead.kill()
    _end_stage(flush=True)
    return None


def _accept_request(listener: socket.socket) -> ForkedStage | None:
    """Return the request that arrives within one poll interval, if any does."""
    if not _is_readable(listener):
        return None
    connection, _ = listener.accept()
    if is_same_user(connection):
        message, descriptors, *_ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 3)
        if message:
            return ForkedStage(connection, json.loads(message), descriptors)
    connection.close()
    return None


def _import_later_stages(paths: StudyPaths) -> Lookahead:
    """Import the modules of all stages while the first one runs."""
    from stopwell.stages.lookahead import Lookahead

    for stage_name in layout.STAGES:
        import_module(f"stopwell.stages.{stage_name}")
    return Lookahead(paths)


def _supervise_stage(pid: int, stage: ForkedStage, dvc: psutil.Process, is_flush_deferred: bool) -> None:
    """Wait for the fork `pid`, and send its exit status to its launcher."""
    status = _wait_for_stage(pid, stage.connection, dvc)
    _end_stage(flush=bool(status) or not is_flush_deferred)
    with suppress(OSError):
        stage.connection.send(json.dumps({"status": status}).encode())
    stage.connection.close()
    for descriptor in stage.descriptors:
        os.close(descriptor)


def _is_readable(connection: socket.socket) -> bool:
    """Wait for at most one poll interval. A connection is also readable once its peer has closed it."""
    return bool(select.select([connection], [], [], POLL_INTERVAL_SECONDS)[0])


def _will_run_report(dvc_arguments: list[str]) -> bool:
    if "repro" not in dvc_arguments:
        return False
    repro_arguments = dvc_arguments[dvc_arguments.index("repro") + 1 :]
    return all(argument in WHOLE_RUN_OPTIONS or argument.endswith("dvc.yaml") for argument in repro_arguments)


def _prepare_stage(request: StageRequest, paths: StudyPaths) -> None:
    if Tracker.shared:
        Tracker.shared.send(LifecycleEvent(moment="stage begins"))
    with suppress(Exception):  # The fork raises the same error, and reports it.
        module = import_module(f"stopwell.stages.{request['stage']}")
        if hasattr(module, "list_preloadable_modules"):
            apply_wait_policy()
            for name in module.list_preloadable_modules(*request["names"], paths):
                import_module(name)
    gc.freeze()


def _wait_for_stage(pid: int, connection: socket.socket, dvc: psutil.Process) -> int:
    """Return the exit status of the fork `pid` as a shell would. Kill the fork if its launcher or `dvc` exits first."""
    deadline = math.inf
    while True:
        exited_pid, wait_status = os.waitpid(pid, os.WNOHANG)
        if exited_pid:
            exit_code = os.waitstatus_to_exitcode(wait_status)
            return exit_code if exit_code >= 0 else 128 - exit_code
        # If only DVC or its shell is killed, the launcher stays alive and keeps the connection open.
        if not is_alive(dvc):
            deadline = min(deadline, time.monotonic() + EXIT_TIMEOUT_SECONDS)
        if _is_readable(connection) or time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)


def _end_stage(flush: bool) -> None:
    """With `flush`, wait until the MLflow writer has handled all events."""
    if Tracker.shared:
        Tracker.shared.send(LifecycleEvent(moment="stage ends"))
        if flush:
            Tracker.shared.close()
            Tracker.shared = None


def _run_forked_stage(stage: ForkedStage, paths: StudyPaths) -> None:
    for standard_descriptor, descriptor in enumerate(stage.descriptors):
        os.dup2(descriptor, standard_descriptor)
        os.close(descriptor)
    request = stage.request
    sys.argv = request["argv"]
    mark_fresh()
    with run_as_command():
        os.setpgid(0, request["process_group"])
        with stage.connection:
            stage.connection.send(json.dumps({"pid": os.getpid()}).encode())
        run_stage(request["stage"], request["names"], paths)
    # Finalizing the libraries takes longer than most stages. But only a full exit flushes user code's open files.
    if not user_code.is_imported():
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)


def _reseed_numpy() -> None:
    """Give each fork a fresh seed, as Python does for its own generator."""
    if random := sys.modules.get("numpy.random"):
        random.seed()


def main() -> None:
    raise_gc_threshold()
    # The other threads are the idle pools of OpenBLAS and of Arrow's allocator, which both handle a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    os.register_at_fork(after_in_child=_reseed_numpy)
    paths = StudyPaths.from_current_directory()
    stage = None
    with suppress(psutil.NoSuchProcess):
        stage = serve_requests(socket.socket(fileno=int(sys.argv[1])), psutil.Process(int(sys.argv[2])), paths)
    if not stage:
        os._exit(0)
    _run_forked_stage(stage, paths)


if __name__ == "__main__":
    main()
