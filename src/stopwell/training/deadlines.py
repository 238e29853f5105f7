"""Divide an experiment's share of `time_limit` among its folds, seeds and refits."""

import math
import threading
import time
from dataclasses import dataclass
from statistics import fmean

REFIT_COST = 1.5
"""The duration of a refit, as a multiple of a member's. It takes as many epochs, on more rows."""
PREDICTION_COST = 0.15
"""Until it is measured: the time to predict a row, as a fraction of a member's training time for each of its rows."""


@dataclass(frozen=True)
class TimeShare:
    """An experiment's share of `time_limit`. Times are Unix times."""

    time_limit: float
    """The seconds of the whole study."""
    deadline: float
    """It should end so long before this time that the rest suffices to predict the test rows."""
    kill_time: float = math.inf
    """The time at which it is skipped if it still trains."""
    test_row_count: int = 0
    train_row_count: int = 1


def get_job_seconds(
    available_seconds: float, waiting_count: int, waiting_refit_count: int, worker_count: int, is_refit: bool
) -> float:
    """Return the seconds for a job that starts now. The counts include that job.

    Jobs run in rounds of `worker_count`, and the refits start after the last member has ended.
    """
    refit_rounds = math.ceil(waiting_refit_count / worker_count)
    if is_refit:
        return available_seconds / refit_rounds
    return available_seconds / (math.ceil(waiting_count / worker_count) + REFIT_COST * refit_rounds)


class JobDeadlines:
    """The deadlines of one experiment's jobs. A job that ends early leaves its time to those that start later."""

    def __init__(self, share: TimeShare, member_count: int, refit_count: int, worker_count: int) -> None:
        self._share = share
        self._worker_count = worker_count
        self._predictor_count = refit_count or member_count
        self._waiting_members = set(range(member_count))
        self._waiting_refits = set(range(member_count, member_count + refit_count))
        self._row_seconds: list[float] = []
        self._lock = threading.Lock()

    @property
    def prediction_seconds(self) -> float:
        """The measured time that all members together will take to predict the test rows."""
        return fmean(self._row_seconds or [0]) * self._share.test_row_count * self._predictor_count

    def remove_job(self, index: int) -> None:
        """Reserve no more time for the job `index`."""
        self._waiting_members.discard(index)
        self._waiting_refits.discard(index)

    def start_job(self, index: int, is_refit: bool) -> float:
        """Return the deadline of the job `index`, which starts now."""
        with self._lock:
            now = time.time()
            available_seconds = self._share.deadline - now - self.prediction_seconds
            if not self._row_seconds:
                row_ratio = self._share.test_row_count / self._share.train_row_count
                available_seconds /= 1 + PREDICTION_COST * row_ratio * self._worker_count
            self.remove_job(index)
            member_count = len(self._waiting_members) + (not is_refit)
            refit_count = len(self._waiting_refits) + is_refit
            return now + get_job_seconds(available_seconds, member_count, refit_count, self._worker_count, is_refit)

    def record_prediction_speed(self, row_seconds: float) -> None:
        """Record that a member takes `row_seconds` to encode and predict one row."""
        with self._lock:
            self._row_seconds.append(row_seconds)
