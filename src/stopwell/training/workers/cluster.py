"""Workers on a Ray cluster. Each job is a Ray task, which Ray schedules on a node."""

import os

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# Under `uv run`, Ray would rebuild the environment on each node from the working directory, which is only custom/.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

import logging
import socket
import tempfile
import threading
from collections import defaultdict
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError, RaySystemError, RayTaskError, RuntimeEnvSetupError

from stopwell.core import user_code
from stopwell.core.code_hash import PACKAGE_DIRECTORY, get_library_versions
from stopwell.core.errors import StopwellError
from stopwell.core.files import write_bytes
from stopwell.core.process import raise_gc_threshold
from stopwell.core.system_resources import get_thread_variables
from stopwell.features.encoders import hub
from stopwell.training.data import TrainingData
from stopwell.training.members import JobEvent
from stopwell.training.settings import Experiment
from stopwell.training.workers.base import (
    JobArguments,
    JobCancelled,
    JobFunction,
    JobListener,
    WorkerLostError,
    Workers,
    run_remote_job,
)
from stopwell.training.workers.resources import Resources

POLL_INTERVAL_SECONDS = 0.1
CONNECT_TIMEOUT_SECONDS = 10
HEAD_NODE_RESOURCE = {"node:__internal_head__": 0.001}


class EventQueue:
    """A Ray actor that buffers each job's events until the driver collects them."""

    def __init__(self) -> None:
        self._events: dict[int, list[JobEvent]] = defaultdict(list)
        self._cancelled_jobs: set[int] = set()

    def post_event(self, job_id: int, event: JobEvent) -> bool:
        """Buffer `event` unless the job is cancelled, and return whether it is."""
        if job_id in self._cancelled_jobs:
            return True
        self._events[job_id].append(event)
        return False

    def collect_events(self, job_id: int) -> list[JobEvent]:
        return self._events.pop(job_id, [])

    def cancel_job(self, job_id: int) -> None:
        self._cancelled_jobs.add(job_id)
        self._events.pop(job_id, None)


@lru_cache(maxsize=1)
def _initialize_worker(data_reference: ray.ObjectRef) -> TrainingData:
    """Set up this process once, and return the data. Ray copies it once per node, where workers share its arrays."""
    raise_gc_threshold()
    user_code.make_importable(Path.cwd())
    data, driver_versions = ray.get(data_reference)
    node_versions = get_library_versions(driver_versions)
    if node_versions != driver_versions:
        raise StopwellError(
            f"the node {socket.gethostname()} has {node_versions}, but this machine has {driver_versions}."
        )
    return data


@cache
def _receive_encoder(key: str, reference: ray.ObjectRef) -> tempfile.TemporaryDirectory[str]:
    """Write the encoder's files once per worker. The cached return value keeps them until the worker exits."""
    directory = tempfile.TemporaryDirectory(prefix="stopwell-encoder-")
    for name, content in ray.get(reference).items():
        write_bytes(Path(directory.name, name), content)
    hub.RECEIVED_DIRECTORIES[key] = Path(directory.name)
    return directory


def _run_task(
    data_references: list[ray.ObjectRef],
    encoder_references: dict[str, ray.ObjectRef],
    event_queue: ActorHandle,
    job_id: int,
    function: JobFunction[object],
    arguments: JobArguments,
) -> object:
    """Run one job on a node. `data_references` has one item: Ray would fetch a bare reference for every task."""
    for key, reference in encoder_references.items():
        _receive_encoder(key, reference)

    def post_event(event: JobEvent) -> bool:
        # Not `ray.get`, during which Ray would lend this task's CPUs to another.
        return event_queue.post_event.remote(job_id, event).future().result()

    return run_remote_job(function, _initialize_worker(data_references[0]), arguments, post_event)


def get_task_options(thread_count: int, gpus: float) -> dict[str, Any]:
    """Return the keyword arguments of `ray.remote` for a task with `thread_count` threads and `gpus` GPUs."""
    variables = get_thread_variables(thread_count)
    if not gpus:  # Ray leaves all of a node's GPUs visible to a task that asks for none
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return {
        "num_cpus": thread_count,
        "num_gpus": gpus,
        "runtime_env": {"env_vars": variables},
        # CUDA binds a process to the GPUs that it first saw, so a reused one would train on another job's.
        "max_calls": 1 if gpus else 0,
        # `Workers.call` retries, from a later checkpoint than Ray would.
        "max_retries": 0,
    }


def _check_reachable(address: str) -> None:
    """Raise unless `address` accepts a connection. Ray itself would retry for minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not url.port:
            raise ValueError("give it as HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise StopwellError(f"no Ray cluster answers at {address}: {error}.") from None


class RayWorkers(Workers):
    """Ray tasks, which receive Stopwell and `code_directory`. The nodes must have the versions in `libraries`."""

    def __init__(
        self, data: TrainingData, job_count: int, resources: Resources, code_directory: Path, libraries: dict[str, str]
    ) -> None:
        assert resources.ray
        if resources.ray != "auto":
            _check_reachable(resources.ray)
        runtime_environment = {
            "py_modules": [str(PACKAGE_DIRECTORY)],
            "working_dir": str(code_directory.resolve()),
            "excludes": ["__pycache__"],
        }
        try:
            ray.init(resources.ray, runtime_env=runtime_environment, logging_level=logging.ERROR)
        except (ConnectionError, RayError) as error:
            raise StopwellError(f"cannot use the Ray cluster at {resources.ray}: {error}") from None
        try:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            worker_count, thread_count = resources.allocate_on_nodes(job_count, nodes)
        except StopwellError:
            ray.shutdown()
            raise
        super().__init__(data, worker_count)
        self._data_reference = ray.put((data.load_into_memory(), libraries))
        self._job_ids = count()
        # The queue runs on the head node, the only one that lives as long as the cluster.
        self._event_queue = ray.remote(num_cpus=0, resources=HEAD_NODE_RESOURCE)(EventQueue).remote()
        self._remote_task = ray.remote(**get_task_options(thread_count, resources.gpus))(_run_task)
        self._encoder_references: dict[str, ray.ObjectRef] = {}
        self._encoders_lock = threading.Lock()
        print(f"Ray: {worker_count} at a time, with {thread_count} of its CPUs each.", flush=True)

    def _send_encoders(self, arguments: JobArguments) -> dict[str, ray.ObjectRef]:
        """Return, by `files_key`, references to the files of the local encoders of the experiments in `arguments`."""
        experiments = [argument for argument in arguments if isinstance(argument, Experiment)]
        encoders = [encoder for experiment in experiments for encoder in experiment.encoder if encoder.is_local]
        with self._encoders_lock:
            for encoder in encoders:
                if encoder.files_key not in self._encoder_references:
                    directory = hub.fetch_encoder(encoder)
                    files = hub.list_encoder_files(directory)
                    contents = {str(file.relative_to(directory)): file.read_bytes() for file in files}
                    self._encoder_references[encoder.files_key] = ray.put(contents)
        return {encoder.files_key: self._encoder_references[encoder.files_key] for encoder in encoders}

    def _run_attempt[Result](
        self, function: JobFunction[Result], arguments: JobArguments, listener: JobListener
    ) -> Result | Exception:
        job_id = next(self._job_ids)
        encoder_references = self._send_encoders(arguments)
        task = self._remote_task.remote(
            [self._data_reference], encoder_references, self._event_queue, job_id, function, arguments
        )
        is_done = False
        is_cancelled = False
        while not is_done:
            if self.is_closed:
                raise WorkerLostError
            ready_tasks, _ = ray.wait([task], timeout=POLL_INTERVAL_SECONDS)
            is_done = bool(ready_tasks)
            if not is_cancelled:
                events = ray.get(self._event_queue.collect_events.remote(job_id))
                is_cancelled = any(listener(event) for event in events)
                if is_cancelled:
                    self._event_queue.cancel_job.remote(job_id)
        if is_cancelled:
            return JobCancelled()
        try:
            return ray.get(task)
        except (RuntimeEnvSetupError, RaySystemError, RayTaskError) as error:  # a retry would fail in the same way
            raise RayError(str(getattr(error, "cause", None) or error)) from None
        except RayError:
            raise WorkerLostError from None

    def __exit__(
        self, exception_type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
        ray.shutdown()
        if isinstance(error, RayError):
            raise StopwellError(f"the Ray cluster cannot run the job: {error}") from None
