"""Send a stage's events to the process that writes them to MLflow.

With a separate process, MLflow's import overlaps the framework's, a slow store never blocks a training step, a failing
store never fails a run, and the run is still marked when the stage is killed.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from types import TracebackType
from typing import ClassVar, Self

from stopwell.core.process import get_subprocess_environment
from stopwell.records.events import AbortEvent, CurvePointEvent, Event, LifecycleEvent
from stopwell.records.study_paths import StudyPaths


class Writer:
    """A handle on the process that writes to MLflow. It accepts events at once, however far behind the store is."""

    def __init__(self, paths: StudyPaths) -> None:
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stopwell.tracking.worker", paths.directory.resolve()],
            stdin=subprocess.PIPE,
            cwd=paths.directory,
            env=get_subprocess_environment(),
            start_new_session=True,  # It must outlive Ctrl-C in order to report it.
        )

    @classmethod
    def start(cls, paths: StudyPaths) -> Self | None:
        """Start the process, unless `STOPWELL_TRACKING` is `off`."""
        return None if os.environ.get("STOPWELL_TRACKING", "").lower() == "off" else cls(paths)

    def send(self, event: Event) -> None:
        assert self._process.stdin
        # A line break comes first too, since a stage that was killed may have left half a line.
        line = f"\n{event.serialize()}\n".encode()
        with self._lock, suppress(OSError):  # A writer that has exited has already printed the reason.
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def close(self) -> None:
        """Wait until the process has written every event, or has timed out on a stalled store."""
        self.send(LifecycleEvent(moment="close"))
        self._process.communicate()


class Tracker:
    """A context manager that sends events to a writer, and reports an exception in its block as an abort."""

    shared: ClassVar[Writer | None] = None
    """The writer of all the stages of one `dvc repro`, which the warm process owns."""

    def __init__(self, paths: StudyPaths, run_count: int = 1) -> None:
        """`run_count` multiplies the timeout for a stalled store."""
        self._run_count = run_count
        self._paths = paths

    def __enter__(self) -> Self:
        self._writer = self.shared or Writer.start(self._paths)
        self.send(LifecycleEvent(moment="tracking begins", runs=self._run_count))
        return self

    def send(self, event: Event) -> None:
        if self._writer:
            self._writer.send(event)

    def send_point(self, index: int, point: dict[str, float] | None) -> None:
        """Send `point`, if there is one, for the curve of the member or trial `index`."""
        if point:
            self.send(CurvePointEvent(index=index, point=point | {"time": time.time()}))

    def send_after_stage(self, event: Event) -> None:
        """Send an `event` that reads this stage's outputs. It is held until DVC has moved them into its cache."""
        self.send(LifecycleEvent(moment="outputs are written"))
        self.send(event)

    def __exit__(
        self, exception_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            self.send(AbortEvent(status="FAILED", cause=str(error) or repr(error)))
        elif error:
            signal_name = "Ctrl-C" if exception_type is KeyboardInterrupt else "SIGTERM"
            self.send(AbortEvent(cause=f"it was ended by {signal_name}."))
        if self._writer and not self.shared:
            self._writer.close()
