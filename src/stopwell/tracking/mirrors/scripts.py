"""Show a run of a user's script in MLflow. It follows the run's directory, while that grows and afterwards."""

from pathlib import Path

from stopwell.core.secrets import redact_params
from stopwell.records.events import AbortEvent
from stopwell.records.run import RECORD_FILE
from stopwell.records.scripts import ARTIFACTS_DIRECTORY, JOURNAL_FILE, WEIGHTS_FILE, ScriptRecord, read_journal
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.mirrors.base import Mirror
from stopwell.tracking.runs import (
    FAILED,
    FINISHED,
    KILLED,
    STOP_KEYS,
    CurveValue,
    TrackedRun,
    format_explanation,
    format_params,
)
from stopwell.tracking.store import Store
from stopwell.tracking.tags import RECORD_TAG, STUDY_TAG


class ScriptMirror(Mirror):
    def __init__(self, store: Store, directory: Path, wait: bool = True) -> None:
        self.directory = directory
        self.record = ScriptRecord.read(directory / RECORD_FILE)
        super().__init__(store, self.record, self.record.source or "a script", StudyPaths(store.root), wait)
        self._journal_offset = 0
        self._stopper_values: set[tuple[str, int]] = set()

    def open_run(self, start_time: float | None) -> None:
        runs = self._find_runs()
        tags = {STUDY_TAG: ".", "code_hash": str(self.record.code_hash)}
        run = self._attach_run(runs[0] if runs else self._create_run(None, self.name, self.record.began, tags))
        # A record of an earlier release may hold a credential that it did not detect.
        run.update(format_params(redact_params(self.record.settings, ())))

    def poll(self) -> None:
        """Where the script and its stopper log one name at one step, the stopper's value holds, as in the results."""
        assert self.run
        entries, self._journal_offset = read_journal(self.directory, self._journal_offset)
        self._stopper_values |= {(name, entry.step) for entry in entries if entry.by_stopper for name in entry.values}
        self.run.log_curve_values(
            CurveValue(name, entry.step, value, entry.time)
            for entry in entries
            for name, value in entry.values.items()
            if entry.by_stopper or (name, entry.step) not in self._stopper_values
        )

    def abort(self, event: AbortEvent) -> None:
        self.complete(event.time)

    def complete(self, end_time: float | None = None) -> None:
        """A record that still says that it is running belongs to a process that has died."""
        if not self.run:
            self.open_run(None)
        assert self.run
        record = ScriptRecord.read(self.directory / RECORD_FILE)
        end_time = end_time or max((self.directory / name).stat().st_mtime for name in (RECORD_FILE, JOURNAL_FILE))
        if RECORD_TAG not in self.run.tags:
            self.poll()
        for path in sorted((self.directory / ARTIFACTS_DIRECTORY).glob("*")):
            self.run.log_artifacts([path], None, path.name)
        if record.state == "finished":
            self._log_results(self.run, record)
            self.run.set_status(FINISHED, end_time)
        else:
            status = KILLED if record.state == "interrupted" else FAILED
            self.run.abort(status, record.cause or "its process was killed.", end_time=end_time)

    def _log_results(self, run: TrackedRun, record: ScriptRecord) -> None:
        assert record.metrics
        (member,) = record.members
        scores = {f"valid_{name}": value for name, value in record.metrics.valid.items()}
        scores |= {f"test_{name}": value for name, value in record.metrics.test.items()}
        run.update(metrics=record.kept | scores)
        if outcome := member.outcome:
            stop = {name: getattr(outcome, name) for name in STOP_KEYS} | {"temperature": member.temperature}
            run.update(metrics=stop, default_tags={"stop_reason": outcome.stop_reason})
            run.log_artifacts([self.directory / WEIGHTS_FILE], "weights")
        run.set_description(format_explanation(outcome.explanation) if outcome else "The script ran to its end.")
        run.update(tags={RECORD_TAG: record.fingerprint})
