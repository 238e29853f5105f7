"""Read the stages' events from standard input, one JSON object a line, and write them to MLflow."""

import os
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from stopwell.core.process import raise_gc_threshold
from stopwell.core.secrets import redact_text
from stopwell.records.events import (
    AbortEvent,
    BeginEvent,
    ChildFinishEvent,
    ChildStartEvent,
    CurvePointEvent,
    EndEvent,
    Event,
    LifecycleEvent,
    ReconcileEvent,
    SyncEvent,
)
from stopwell.records.run import Point, Record
from stopwell.records.study_paths import StudyPaths
from stopwell.records.trials import SWEEP_FILE
from stopwell.tracking import silence_mlflow
from stopwell.tracking.server import check_reachable
from stopwell.tracking.watchdog import Watchdog

if TYPE_CHECKING:
    from stopwell.tracking.mirrors.base import Mirror

SYNC_HINT = "The files are not affected. Run `stopwell sync` to catch up."
WRITE_INTERVAL_SECONDS = 2
"""A write costs about the same for one point as for fifty, and takes a core from training."""


def _is_lifecycle_event(event: Event | None, *moments: str) -> bool:
    return isinstance(event, LifecycleEvent) and event.moment in moments


def _read_events(queue: SimpleQueue[Event], watchdog: Watchdog) -> None:
    """Fill `queue` in a thread of its own, so that no stage waits for the store. End the process if that stalls."""
    pending_events: list[Event] = []
    run_count = 1
    is_paused = False
    for line in sys.stdin:
        try:
            event = Event.parse(line)
        except ValueError:  # The line is empty, or its stage was killed while writing it.
            continue
        if _is_lifecycle_event(event, "close"):
            break
        pending_events.append(event)
        if isinstance(event, LifecycleEvent):
            run_count = max(run_count, event.runs)
            # Between these two moments DVC moves the outputs, which the next events read, into its cache.
            if event.moment == "outputs are written":
                is_paused = True
            elif event.moment == "stage begins":
                is_paused = False
        while pending_events and not is_paused:
            queue.put(pending_events.pop(0))
    for event in [*pending_events, LifecycleEvent(moment="close")]:
        queue.put(event)
    watchdog.wait_for_stall(run_count)
    _print_warning("MLflow has stopped responding, and misses some of this run.")
    os._exit(1)


class EventDispatcher:
    """Passes events to the mirror of the work that is under way.

    MLflow is imported here and not with the module, so that events are being read during that slow import.
    """

    def __init__(self, paths: StudyPaths) -> None:
        check_reachable()
        from stopwell.tracking.store import Store

        self.paths = paths
        self.store = Store(paths)
        self._mirror: Mirror | None = None
        self._mirror_context = ExitStack()
        self._is_script = False
        self._pending_points: dict[int, list[Point]] = defaultdict(list)
        self._write_time = 0.0

    def dispatch(self, event: Event | None) -> None:
        """Handle `event`, which is None when none has arrived for a while."""
        from stopwell.tracking.leaderboard_tags import update_leaderboard
        from stopwell.tracking.liveness import mark_abandoned_runs

        if isinstance(event, CurvePointEvent):
            self._pending_points[event.index].append(event.point)
            if time.monotonic() - self._write_time < WRITE_INTERVAL_SECONDS:
                return
        if self._mirror:
            self._dispatch_to_mirror(self._mirror, event)
        match event:
            case BeginEvent():
                self._mirror = self._mirror_context.enter_context(self._create_mirror(event.run))
                self._mirror.begin(event.time)
            case EndEvent() if self._is_script:
                update_leaderboard(self.store, StudyPaths(self.paths.workspace_root))
            case SyncEvent():
                from stopwell.tracking.mirrors.experiments import ExperimentMirror

                with ExperimentMirror.load(self.store, event.experiment, self.paths, event.parts) as mirror:
                    mirror.complete()
            case ReconcileEvent():
                mark_abandoned_runs(self.store)
                update_leaderboard(self.store, self.paths)

    def _create_mirror(self, source: Record | Path) -> Mirror:
        """Return the mirror of `source`. Each is imported on demand, since that of an experiment is slow to import."""
        self._is_script = isinstance(source, Path) and not (source / SWEEP_FILE).exists()
        if isinstance(source, Record):
            from stopwell.tracking.mirrors.experiments import ExperimentMirror

            return ExperimentMirror(self.store, source, self.paths)
        from stopwell.tracking.mirrors.scripts import ScriptMirror
        from stopwell.tracking.mirrors.sweeps import SweepMirror

        return ScriptMirror(self.store, source) if self._is_script else SweepMirror(self.store, source)

    def _dispatch_to_mirror(self, mirror: Mirror, event: Event | None) -> None:
        while self._pending_points:
            mirror.log_points(*self._pending_points.popitem())
            self._write_time = time.monotonic()
        match event:
            case None:
                mirror.poll()
            case ChildStartEvent():
                mirror.start_child(event)
            case ChildFinishEvent():
                mirror.finish_child(event)
            case EndEvent():
                mirror.complete(event.time)
                self.close_mirror()
            case AbortEvent() | LifecycleEvent(moment="stage ends" | "close"):
                mirror.abort(event if isinstance(event, AbortEvent) else AbortEvent(time=event.time))
                self.close_mirror()

    def close_mirror(self) -> None:
        self._mirror_context.close()
        self._mirror = None


def _print_warning(message: str) -> None:
    with suppress(OSError):
        print(f"warning: {message}\n{SYNC_HINT}", file=sys.stderr, flush=True)


def serve_events(paths: StudyPaths) -> None:
    """Handle events until the input closes. After an error, skip those of that stage, and reconnect for the next."""
    queue: SimpleQueue[Event] = SimpleQueue()
    watchdog = Watchdog()
    threading.Thread(target=_read_events, args=(queue, watchdog), daemon=True).start()
    dispatcher = None
    is_skipping = False
    event = None
    while not _is_lifecycle_event(event, "close"):
        try:
            event = queue.get(timeout=WRITE_INTERVAL_SECONDS)
        except Empty:
            event = None
        if is_skipping and not _is_lifecycle_event(event, "tracking begins"):
            continue
        is_skipping = False
        try:
            dispatcher = dispatcher or EventDispatcher(paths)
            dispatcher.dispatch(event)
        except Exception as error:
            if dispatcher:
                dispatcher.close_mirror()
            dispatcher = None
            is_skipping = True
            cause = redact_text(f"{type(error).__name__}: {error}")[:300]
            _print_warning(f"MLflow missed this run ({cause}).")
        watchdog.record_progress()


if __name__ == "__main__":
    silence_mlflow()
    raise_gc_threshold()
    serve_events(StudyPaths(Path(sys.argv[1])))
    os._exit(0)
