"""The current `dvc repro`: the time at which it started, from which `time_limit` counts, and how its stages run."""

import math
import os
import sys
import time

import psutil

from stopwell.core.errors import StopwellError

START_TIME_VARIABLE = "STOPWELL_START_TIME"
"""A Unix time. A caller of DVC sets it to count its own time; otherwise the stage launcher does."""


def uses_fork_server() -> bool:
    return sys.platform == "linux" and os.environ.get("STOPWELL_WARM", "").lower() != "off"


def get_process_start_time(process: psutil.Process) -> float:
    """Return the Unix time at which `process` started."""
    if sys.platform != "linux":
        return process.create_time()
    # `create_time` adds a boot time that Linux truncates to whole seconds.
    seconds_after_boot = process.create_time() - psutil.boot_time()
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + seconds_after_boot


def get_start_time() -> float:
    """Return the Unix time at which this run started. A stage that runs without DVC starts a run of its own."""
    value = os.environ.get(START_TIME_VARIABLE)
    if not value:
        return time.time()
    try:
        start_time = float(value)
    except ValueError:
        start_time = math.nan
    if not math.isfinite(start_time):
        raise StopwellError(f"{START_TIME_VARIABLE} must be a Unix time in seconds, got {value!r}.")
    return start_time
