"""Record which process a running run belongs to, so that the run can be marked when that process has died."""

import os
import socket

import psutil

from stopwell.tracking.runs import KILLED, RUNNING, TrackedRun
from stopwell.tracking.store import Store
from stopwell.tracking.tags import CAUSE_TAG, HOST_TAG, PROCESS_TAG


def claim_run(run: TrackedRun) -> None:
    """Mark `run` as running in this process."""
    if CAUSE_TAG in run.tags:
        run.delete_tag(CAUSE_TAG)
        run.set_description("Resumed after an interruption.")
    run.update(tags={HOST_TAG: socket.gethostname(), PROCESS_TAG: _identify_process(os.getpid())})
    run.set_status(RUNNING)


def mark_abandoned_runs(store: Store) -> None:
    """Mark the project's runs whose process on this machine died without reporting it."""
    for run in store.find_runs(f"tags.`{HOST_TAG}` = '{socket.gethostname()}' and attributes.status = '{RUNNING}'"):
        process = run.data.tags.get(PROCESS_TAG)
        if process and _identify_process(int(process.split()[0])) != process:
            last_timestamp = max((metric.timestamp for metric in run.data.to_proto().metrics), default=0)
            end_time = max(last_timestamp, run.info.start_time) / 1000
            TrackedRun(store.client, run).abort(KILLED, "its process was killed.", end_time=end_time)


def _identify_process(pid: int) -> str:
    """Return `pid` with its start time, since pids are reused, or an empty string if it has ended."""
    try:
        process = psutil.Process(pid)
        return "" if process.status() == psutil.STATUS_ZOMBIE else f"{pid} {process.create_time():.0f}"
    except psutil.Error:
        return ""
