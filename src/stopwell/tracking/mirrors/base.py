"""The interface of the mirrors: one MLflow run, perhaps with child runs, that follows a record on disk."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import TracebackType
from typing import ClassVar, Self

from filelock import FileLock
from mlflow.entities import Run

from stopwell.records.events import AbortEvent, ChildFinishEvent, ChildStartEvent
from stopwell.records.run import Point, RunIdentity
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.liveness import claim_run
from stopwell.tracking.provenance import read_provenance_tags
from stopwell.tracking.runs import RUNNING, TrackedRun, to_milliseconds
from stopwell.tracking.store import Store
from stopwell.tracking.tags import KEY_TAG, NAME_TAG, PARENT_TAG


class Mirror(ABC):
    """While the work runs, the writer calls `begin`, the methods for its progress, and then `complete` or `abort`.

    `stopwell sync` calls only `complete`. A mirror is a context manager that holds a lock on its record, or the writer
    of a killed stage could mark the run after its successor has resumed it.
    """

    CHILD_TAG: ClassVar[str] = ""
    """The tag that holds a child run's index."""
    resume_command: str | None = None

    def __init__(self, store: Store, record: RunIdentity, source: str, paths: StudyPaths, wait: bool = True) -> None:
        """`source` is the stage or command that makes `record`. Without `wait`, a held lock raises filelock.Timeout."""
        self.store = store
        self.paths = paths
        self.name = record.experiment
        self.key = record.key
        self.run: TrackedRun | None = None
        self.children: dict[int, TrackedRun] = {}
        self._provenance_tags = read_provenance_tags(source, paths)
        self._lock = FileLock(paths.locks_directory / f"{record.key}.mlflow", timeout=-1 if wait else 0)

    def __enter__(self) -> Self:
        self._lock.acquire()
        return self

    def __exit__(
        self, exception_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._lock.release()

    @property
    def is_changed(self) -> bool:
        """Whether this mirror has written to the store."""
        return any(run.is_changed for run in self._list_runs())

    @abstractmethod
    def open_run(self, start_time: float | None) -> None:
        """Find or create `run`."""

    @abstractmethod
    def complete(self, end_time: float | None = None) -> None:
        """Make the store hold all that the record does."""

    def begin(self, start_time: float) -> None:
        self.open_run(start_time)
        if self.run:
            claim_run(self.run)

    def start_child(self, event: ChildStartEvent) -> None:  # noqa: B027
        """Handle the start of a member or a trial."""

    def log_points(self, index: int, points: list[Point]) -> None:  # noqa: B027
        """Handle new `points` on the curve of the member or trial `index`."""

    def finish_child(self, event: ChildFinishEvent) -> None:  # noqa: B027
        """Handle the end of a member or a trial."""

    def poll(self) -> None:  # noqa: B027
        """Read progress that arrives through files. The writer calls it every few seconds."""

    def abort(self, event: AbortEvent) -> None:
        """End the runs that are still running. Children that have finished stay so."""
        for run in self._list_runs():
            if run.status == RUNNING:
                run.abort(event.status, event.cause, self.resume_command if event.is_resumable else None, event.time)

    def _list_runs(self) -> list[TrackedRun]:
        return [*self.children.values(), self.run] if self.run else []

    def _find_runs(self) -> list[Run]:
        return self.store.find_runs(f"tags.`{KEY_TAG}` = '{self.key}'")

    def _create_run(self, dataset: str | None, run_name: str, start_time: float | None, tags: Mapping[str, str]) -> Run:
        tags = self._provenance_tags | {KEY_TAG: self.key, NAME_TAG: self.name} | dict(tags)
        experiment_id = self.store.open_experiment(dataset)
        return self.store.client.create_run(experiment_id, to_milliseconds(start_time), tags, run_name)

    def _attach_run(self, run: Run) -> TrackedRun:
        """Make `run` this mirror's, with the children that it has."""
        self.run = TrackedRun(self.store.client, run)
        self.run.update(tags={NAME_TAG: self.name})
        if self.CHILD_TAG:
            children = self.store.find_runs(f"tags.`{PARENT_TAG}` = '{self.run.id}' and tags.`{self.CHILD_TAG}` != ''")
            self.children = {
                int(child.data.tags[self.CHILD_TAG]): TrackedRun(self.store.client, child) for child in children
            }
        return self.run

    def _open_child(self, index: int, label: str, start_time: float | None) -> TrackedRun:
        assert self.run
        if index not in self.children:
            tags = self._provenance_tags | {PARENT_TAG: self.run.id, self.CHILD_TAG: str(index)}
            run_name = f"{self.name} {label}"
            child = self.store.client.create_run(self.run.experiment_id, to_milliseconds(start_time), tags, run_name)
            self.children[index] = TrackedRun(self.store.client, child)
        return self.children[index]
