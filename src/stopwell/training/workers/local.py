"""Workers that are processes on this machine."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from stopwell.core import user_code
from stopwell.core.process import can_fork, run_as_command
from stopwell.core.system_resources import limit_threads
from stopwell.training.data import TrainingData
from stopwell.training.members import JobEvent
from stopwell.training.workers.base import (
    JobArguments,
    JobFunction,
    JobListener,
    WorkerLostError,
    Workers,
    run_remote_job,
)

POLL_INTERVAL_SECONDS = 0.5


def _kill_process_tree(pid: int) -> None:
    """Kill the process `pid`, and any processes that the user's code has started in it."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.Error):
                process.kill()


def _exit_after_driver() -> None:
    driver = multiprocessing.parent_process()
    assert driver
    while os.getppid() == driver.pid and driver.is_alive():
        driver.join(POLL_INTERVAL_SECONDS)
    _kill_process_tree(os.getpid())


def _serve_jobs(connection: Connection, code_directory: Path, thread_count: int) -> None:
    """Receive the data, and then run one job after another. This is the main function of a worker."""

    def forward_event(event: JobEvent) -> bool:
        connection.send(("event", event))
        return connection.recv()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver handles Ctrl-C
    multiprocessing.set_start_method(None, force=True)  # so that the user's processes get the default start method
    threading.Thread(target=_exit_after_driver, daemon=True).start()
    limit_threads(thread_count)
    user_code.make_importable(code_directory)
    with run_as_command(), suppress(EOFError, ConnectionError):  # the driver has exited
        data = connection.recv()
        while True:
            function, arguments = connection.recv()
            connection.send(("result", run_remote_job(function, data, arguments, forward_event)))


class _Worker(NamedTuple):
    process: BaseProcess
    connection: Connection

    def receive_message(self) -> tuple[Literal["event", "result"], Any]:
        # A dead worker's children may hold its end of the pipe open, so `recv` alone could block for ever.
        while not self.connection.poll(POLL_INTERVAL_SECONDS):
            if not self.process.is_alive():
                raise EOFError
        return self.connection.recv()


class ProcessWorkers(Workers):
    """One process for each thread of `map`, so that a crash loses one job and can be attributed to it."""

    def __init__(self, data: TrainingData, worker_count: int, thread_count: int, code_directory: Path) -> None:
        super().__init__(data, worker_count)
        self._thread_count = thread_count
        self._code_directory = code_directory.resolve()
        self._thread_local = threading.local()
        self._lock = threading.Lock()
        self._processes: list[BaseProcess] = []
        self._unassigned_workers = [self._start_worker("fork" if can_fork() else "spawn") for _ in range(worker_count)]

    def _start_worker(self, start_method: str) -> _Worker:
        context: Any = multiprocessing.get_context(start_method)  # the stubs give `Process` only for a literal
        driver_end, worker_end = context.Pipe()
        process = context.Process(target=_serve_jobs, args=(worker_end, self._code_directory, self._thread_count))
        process.start()
        self._processes.append(process)
        worker_end.close()
        return _Worker(process, driver_end)

    def _get_worker(self) -> _Worker:
        """Return the worker of the calling thread, which is assigned one and sent the data on first use."""
        worker = getattr(self._thread_local, "worker", None)
        if worker is None:
            with self._lock:
                if self.is_closed:
                    raise WorkerLostError
                worker = self._unassigned_workers.pop() if self._unassigned_workers else self._start_worker("spawn")
            self._thread_local.worker = worker
            worker.connection.send(self.data)
        return worker

    def _run_attempt[Result](
        self, function: JobFunction[Result], arguments: JobArguments, listener: JobListener
    ) -> Result | Exception:
        try:
            worker = self._get_worker()
            worker.connection.send((function, arguments))
            while True:
                message_type, payload = worker.receive_message()
                if message_type == "result":
                    return payload
                worker.connection.send(bool(listener(payload)))
        except EOFError, ConnectionError:
            self._thread_local.worker = None
            raise WorkerLostError from None

    def close(self) -> None:
        with self._lock:
            super().close()
            while self._processes:
                process = self._processes.pop()
                if process.is_alive():
                    assert process.pid
                    _kill_process_tree(process.pid)
                process.join()
