"""Launch a stage. Under DVC on Linux it runs in the fork server, so this module imports as little as it can."""

import hashlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypedDict

import psutil

from stopwell.core.errors import StopwellError
from stopwell.core.process import get_subprocess_environment
from stopwell.records.study_paths import StudyPaths
from stopwell.stages.lock_guard import get_study_start_time, guard_lock_files
from stopwell.study.clock import START_TIME_VARIABLE, uses_fork_server

MAX_REPLY_BYTES = 4096
PEER_CREDENTIALS = struct.Struct("3i")
"""The pid, uid and gid that SO_PEERCRED returns."""


class StageRequest(TypedDict):
    stage: str
    names: list[str]
    """The dataset, experiment or blend, if the stage takes one."""
    process_group: int
    argv: list[str]


def launch_stage(stage: str, *names: str) -> None:
    """Run `stage` for the study in the current directory. Call it inside `run_as_command`."""
    paths = StudyPaths.from_current_directory()
    dvc = _find_dvc_process() if os.environ.pop("DVC_STAGE", None) else None
    if dvc:
        guard_lock_files(dvc, stage, paths)
        if not os.environ.get(START_TIME_VARIABLE):
            os.environ[START_TIME_VARIABLE] = repr(get_study_start_time(dvc, paths))
        if uses_fork_server():
            request = StageRequest(stage=stage, names=list(names), process_group=os.getpgrp(), argv=sys.argv)
            sys.exit(_send_request(_connect_to_server(dvc), request))
    run_stage(stage, list(names), paths)


def run_stage(stage: str, names: list[str], paths: StudyPaths) -> None:
    """Run `stage` in this process."""
    import_module(f"stopwell.stages.{stage}").run(*names, paths)


def _find_dvc_process() -> psutil.Process | None:
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if "dvc" in [Path(argument).stem for argument in parent.cmdline()[:3]]:
                return parent
    return None


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the peer runs as this user. An abstract socket has no file permissions, so both ends check."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER_CREDENTIALS.size)
    _, user_id, _ = PEER_CREDENTIALS.unpack(credentials)
    return user_id == os.geteuid()


def _compute_address(dvc: psutil.Process) -> str:
    """Hash all that a new process would start from, so that stages share a server only if all of it is equal."""
    package_directory = Path(__file__).parents[1]
    last_edit_time = max(file.stat().st_mtime_ns for file in package_directory.rglob("*.py"))
    state = [
        dvc.pid,
        dvc.create_time(),
        sys.executable,
        package_directory,
        last_edit_time,
        Path.cwd(),
        sorted(os.environ.items()),
        os.sched_getaffinity(0),
    ]
    return f"\0stopwell-{hashlib.sha256(repr(state).encode()).hexdigest()}"


def _connect_to_server(dvc: psutil.Process) -> socket.socket:
    """Return a connection to the fork server of this `dvc` run, which is started if there is none."""
    address = _compute_address(dvc)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if connection.connect_ex(address):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            subprocess.Popen(
                [sys.executable, "-P", "-m", "stopwell.stages.warm", str(listener.fileno()), str(dvc.pid)],
                env=get_subprocess_environment(),
                pass_fds=[listener.fileno()],
                process_group=0,  # Ctrl-C does not reach it, but it keeps the terminal.
            )
            connection.connect(address)
    if not is_same_user(connection):
        raise StopwellError("another user holds the warm process's address. Set STOPWELL_WARM=off.")
    return connection


def _send_request(connection: socket.socket, request: StageRequest) -> int:
    """Have the server run the stage, and return its exit status. If this process ends first, the stage is killed."""
    with connection, suppress(ConnectionError):
        socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
        while message := connection.recv(MAX_REPLY_BYTES):
            reply = json.loads(message)
            if "status" in reply:
                return reply["status"]
            # The stage has joined this process group, so Ctrl-C reaches it directly.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, partial(_forward_signal, reply["pid"]))
    raise StopwellError("the process that ran this stage was killed. Run this again.")


def _forward_signal(pid: int, signal_number: int, frame: object) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal_number)
