"""Kill work that cannot stop by itself, such as embedding or an estimator's `fit`, when its time is over."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stopwell.core.system_resources import count_cores
from stopwell.training.data import TrainingData
from stopwell.training.workers.base import JobArguments, WorkerLostError, Workers
from stopwell.training.workers.local import ProcessWorkers


class TimeLimitError(Exception):
    """The work did not fit into its share of `time_limit`."""


@contextmanager
def close_workers_at(kill_time: float, workers: Workers) -> Iterator[None]:
    """Close `workers` at the Unix time `kill_time`, and raise `TimeLimitError` if that ends a job of the block."""
    if math.isinf(kill_time):
        yield
        return
    timer = threading.Timer(kill_time - time.time(), workers.close)
    timer.start()
    try:
        yield
    except WorkerLostError:
        raise TimeLimitError("its share of time_limit ended before it did") from None
    finally:
        timer.cancel()
        timer.join()


def _call_function[Result](
    data: TrainingData, function: Callable[..., Result], arguments: JobArguments, emit_event: object
) -> Result:
    return function(*arguments)


def call_with_timeout[Result](
    kill_time: float, code_directory: Path, function: Callable[..., Result], *arguments: object
) -> Result:
    """Return `function(*arguments)`, or raise `TimeLimitError` at the Unix time `kill_time`.

    Unless `kill_time` is infinite, the call runs in another process, which imports user code from `code_directory`.
    """
    if math.isinf(kill_time):
        return function(*arguments)
    if time.time() >= kill_time:
        raise TimeLimitError("time_limit left it no time")
    with (
        ProcessWorkers(TrainingData([]), 1, count_cores(), code_directory) as workers,
        close_workers_at(kill_time, workers),
    ):
        return workers.call(_call_function, lambda: (function, arguments), lambda event: False)
