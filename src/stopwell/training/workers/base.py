"""The interface between a driver and its workers. A job writes none of the driver's files: it sends all its output."""

import sys
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import TracebackType
from typing import Self

from stopwell.core.errors import StopwellError
from stopwell.training.data import TrainingData
from stopwell.training.members import JobEvent

MAX_ATTEMPTS = 3

type JobFunction[Result] = Callable[..., Result]
"""Takes the `TrainingData`, the job's arguments, and a function that emits an event."""
type JobArguments = tuple[object, ...]
type JobListener = Callable[[JobEvent], bool | None]
"""Receives a job's events in the driver, and returns True to cancel the job."""


class JobCancelled(Exception):
    """The job's listener cancelled it."""


class WorkerLostError(Exception):
    """The job's process or machine died."""


class JobFailedError(Exception):
    """The job raised an unexpected error. The message is its traceback, since the error may not survive pickling."""


def run_job[Result](
    function: JobFunction[Result], data: TrainingData, arguments: JobArguments, listener: JobListener
) -> Result:
    def emit_event(event: JobEvent) -> None:
        if listener(event):
            raise JobCancelled

    return function(data, *arguments, emit_event)


def run_remote_job[Result](
    function: JobFunction[Result], data: TrainingData, arguments: JobArguments, listener: JobListener
) -> Result | Exception:
    """Return the result of `run_job`, or its error in a form that can be sent to the driver."""
    try:
        return run_job(function, data, arguments, listener)
    except (StopwellError, JobCancelled) as error:
        return error
    except Exception:
        return JobFailedError(traceback.format_exc().strip())


class Workers:
    """A single worker, which is this process. Subclasses run jobs elsewhere."""

    def __init__(self, data: TrainingData, worker_count: int = 1) -> None:
        self.data = data
        self.worker_count = worker_count
        self.is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, exception_type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        """End the running jobs."""
        self.is_closed = True

    def _run_attempt[Result](
        self, function: JobFunction[Result], arguments: JobArguments, listener: JobListener
    ) -> Result | Exception:
        return run_job(function, self.data, arguments, listener)

    def call[Result](
        self, function: JobFunction[Result], get_arguments: Callable[[], JobArguments], listener: JobListener
    ) -> Result:
        """Run one job and wait for its result.

        If its worker is lost, it is retried with a new call of `get_arguments`, which may give a later checkpoint.
        """
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                result = self._run_attempt(function, get_arguments(), listener)
            except WorkerLostError:
                if self.is_closed:
                    raise
                if attempt < MAX_ATTEMPTS:
                    print("warning: a worker was lost, and its job is retried.", file=sys.stderr, flush=True)
                continue
            if isinstance(result, Exception):
                raise result
            return result
        raise StopwellError(f"its worker died {MAX_ATTEMPTS} times. If memory ran out, lower STOPWELL_WORKERS.")

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply `function`, which may use `call`, to `items` in one thread per worker. The first error ends all."""
        if self.worker_count == 1:
            return [function(item) for item in items]
        with ThreadPoolExecutor(self.worker_count) as executor:
            try:
                futures = [executor.submit(function, item) for item in items]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                executor.shutdown(wait=False, cancel_futures=True)
                self.close()
                raise
        return [future.result() for future in futures]
