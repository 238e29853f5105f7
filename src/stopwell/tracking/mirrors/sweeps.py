"""Show a sweep in MLflow: one run, with a child for each trial."""

from pathlib import Path

from stopwell.core.nested_keys import override_values
from stopwell.core.secrets import redact_text
from stopwell.core.text import escape_markdown
from stopwell.records import trials
from stopwell.records.events import ChildFinishEvent, ChildStartEvent
from stopwell.records.run import Point
from stopwell.records.study_paths import StudyPaths
from stopwell.records.trials import SWEEP_FILE, SweepRecord, Trial, get_trial_file, rank_trials, read_trials
from stopwell.tracking.liveness import claim_run
from stopwell.tracking.mirrors.base import Mirror
from stopwell.tracking.runs import FAILED, FINISHED, KILLED, TrackedRun, format_params
from stopwell.tracking.store import Store
from stopwell.tracking.tags import STUDY_TAG, TRIAL_TAG

STATE_TAG = "trial_state"


class SweepMirror(Mirror):
    CHILD_TAG = TRIAL_TAG

    def __init__(self, store: Store, directory: Path, wait: bool = True) -> None:
        self.directory = directory
        self.record = SweepRecord.read(directory / SWEEP_FILE)
        self.resume_command = f"stopwell sweep {self.record.experiment}"
        super().__init__(store, self.record, self.resume_command, StudyPaths(store.root), wait)
        self._provenance_tags[STUDY_TAG] = self.record.study

    def open_run(self, start_time: float | None) -> None:
        runs = self._find_runs()
        dataset = self.record.settings["dataset"]
        run = self._attach_run(runs[0] if runs else self._create_run(dataset, f"{self.name} sweep", start_time, {}))
        run.update(format_params({"sweep": self.record.sweep, "data": self.record.dataset}))

    def _open_trial(self, trial: Trial, start_time: float | None = None) -> TrackedRun:
        run = self._open_child(trial.number, f"trial {trial.number}", start_time)
        defaults = {key: "default" for key in self.record.sweep["space"] if key not in trial.values}
        run.update(format_params(override_values(self.record.settings, trial.values | defaults)))
        return run

    def start_child(self, event: ChildStartEvent) -> None:
        claim_run(self._open_trial(Trial.read(get_trial_file(self.directory, event.index)), event.time))

    def log_points(self, index: int, points: list[Point]) -> None:
        self.children[index].log_points(points)

    def finish_child(self, event: ChildFinishEvent) -> None:
        self._complete_trial(Trial.read(get_trial_file(self.directory, event.index)), event.time)

    def _complete_trial(self, trial: Trial, end_time: float | None = None) -> None:
        run = self._open_trial(trial)
        status = FAILED if trial.state == trials.FAILED else FINISHED
        if run.status == status and run.tags.get(STATE_TAG) == trial.state:
            return
        run.log_points(trial.curves[0] if trial.curves else [])
        run.set_description("\n\n".join(map(escape_markdown, redact_text(trial.explanation).splitlines())))
        run.update(metrics=_get_scores(trial) | {"train_seconds": trial.seconds}, tags={STATE_TAG: trial.state})
        run.set_status(status, end_time or run.start_time + trial.seconds)

    def complete(self, end_time: float | None = None) -> None:
        if not self.run:
            self.open_run(None)
        assert self.run
        all_trials = read_trials(self.directory)
        ended_trials = [trial for trial in all_trials if trial.state != trials.RUNNING]
        for trial in ended_trials:
            self._complete_trial(trial)
        ranking = rank_trials(all_trials, self.record.metric, self.record.sign)
        if len(ended_trials) < len(all_trials):
            self.run.set_status(KILLED, end_time)
        elif not ranking:
            self.run.set_status(FAILED, end_time)
        else:
            best = ranking[0]
            values = [
                f"- {escape_markdown(key)}: {escape_markdown(value)}"
                for key, value in format_params(best.values).items()
            ]
            self.run.set_description("\n".join([f"Trial {best.number} is the best of {len(all_trials)}.\n", *values]))
            self.run.update(
                metrics=_get_scores(best) | {"trials": len(all_trials)}, tags={"best_trial": str(best.number)}
            )
            self.run.set_status(FINISHED, end_time)


def _get_scores(trial: Trial) -> dict[str, float]:
    return {f"valid_{name}": value for name, value in trial.valid.items()}
