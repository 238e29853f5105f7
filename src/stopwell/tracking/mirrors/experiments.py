"""Show an experiment or a blend in MLflow: one run, with a child for each member if it has several."""

import json
import socket
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Self

from mlflow.entities import Dataset, DatasetInput, InputTag

from stopwell.core.files import JsonObject
from stopwell.core.text import escape_markdown
from stopwell.evaluation.results import summarize_stops
from stopwell.records.events import AbortEvent, ChildFinishEvent, ChildStartEvent
from stopwell.records.results import METRICS_FILE, Metrics
from stopwell.records.run import (
    BEFORE_REFIT,
    SUMMARY_FILE,
    VALID_SENTENCES,
    Member,
    Point,
    Record,
    get_part_directory,
    hash_record,
)
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.figures import attach_figures
from stopwell.tracking.liveness import claim_run
from stopwell.tracking.mirrors.base import Mirror
from stopwell.tracking.mirrors.mean_curve import MemberCurve, compute_mean_curve
from stopwell.tracking.model_state import copy_scores_to_model
from stopwell.tracking.models import log_model
from stopwell.tracking.provenance import format_reproduction_steps
from stopwell.tracking.runs import (
    CURVE_PREFIX,
    FINISHED,
    RUNNING,
    STOP_KEYS,
    CurveValue,
    TrackedRun,
    format_explanation,
    format_params,
)
from stopwell.tracking.store import Store
from stopwell.tracking.tags import HOST_TAG, MEMBER_TAG, PARTS_TAG, RECORD_TAG

MEMBER_CURVE_PREFIX = "member_curve/"
SCORE_PREFIXES = ("train_", "valid_")


class ExperimentMirror(Mirror):
    """The key finds the run. One key has two runs only if its trainings ended differently, as under a time budget."""

    CHILD_TAG = MEMBER_TAG
    resume_command = "dvc repro"

    def __init__(self, store: Store, record: Record, paths: StudyPaths, parts: Sequence[str] = ()) -> None:
        """`parts` names the later outputs that `complete` logs too: "evaluation" and "submission"."""
        self.record = record
        self.parts = parts
        self.is_blend = record.kind == "blend"
        super().__init__(store, record, f"{'blend' if self.is_blend else 'train'}@{record.experiment}", paths)
        member_count = 0 if self.is_blend else record.settings.get("seeds", 1) * (record.folds or 1)
        self._has_children = member_count > 1
        self._curves = [MemberCurve() for _ in range(member_count)]
        # Then the validation scores that count are the evaluation's, and not those of the curves.
        self._is_scored_later = bool(self.is_blend or record.folds or record.settings.get("test_augment"))
        self._cost: Counter[str] = Counter()
        self._device: str | None = None
        self._start_time: float | None = None

    @classmethod
    def load(cls, store: Store, name: str, paths: StudyPaths, parts: Sequence[str]) -> Self:
        """Return the mirror of the trained experiment or blend `name`."""
        return cls(store, Record.load(paths.find_model_directory(name)), paths, parts)

    def open_run(self, start_time: float | None, fingerprint: str | None = None) -> None:
        """Use the run with this `fingerprint`, else the one that this machine left unfinished, else a new one.

        Before training there is no fingerprint, and then there is no run if a finished one may prove to be the same.
        """
        self._start_time = start_time
        runs = self._find_runs()
        hostname = socket.gethostname()
        finished_runs = [run for run in runs if RECORD_TAG in run.data.tags]
        matches = [run for run in finished_runs if run.data.tags[RECORD_TAG] == fingerprint]
        matches += [run for run in runs if RECORD_TAG not in run.data.tags and run.data.tags.get(HOST_TAG) == hostname]
        if finished_runs and not matches and not fingerprint:
            return
        dataset = self.record.settings["dataset"]
        run = matches[0] if matches else self._create_run(dataset, self.name, start_time, {HOST_TAG: hostname})
        self._log_inputs(self._attach_run(run), self.record.settings)

    def _log_inputs(self, run: TrackedRun, settings: JsonObject) -> None:
        record = self.record
        tags = {
            "data_hash": record.data_hash,
            "code_hash": record.code_hash,
            "custom_code_hash": record.custom_code_hash,
            "libraries": ", ".join(f"{name} {version}" for name, version in sorted(record.libraries.items())),
        }
        run.update(format_params({**settings, "data": record.dataset}), default_tags=tags)
        if record.data_hash and not run.has_inputs:
            source = json.dumps({"uri": record.dataset.get("source") or record.dataset["train"]})
            dataset = Dataset(settings["dataset"], record.data_hash[:8], "local", source)
            run.client.log_inputs(run.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])
            run.has_inputs = True

    def _format_label(self, index: int) -> str:
        return self.record.format_member_label(self.record.settings["seed"] + index)

    def _open_member(self, index: int, start_time: float | None = None) -> TrackedRun:
        run = self._open_child(index, self._format_label(index), start_time)
        self._log_inputs(run, {**self.record.settings, "seed": self.record.settings["seed"] + index})
        return run

    def start_child(self, event: ChildStartEvent) -> None:
        """A member that finished before an interruption is announced again, but does not train again."""
        if self.run and self._has_children:
            run = self._open_member(event.index, event.time)
            if run.status != FINISHED:
                claim_run(run)

    def log_points(self, index: int, points: list[Point]) -> None:
        if self.run and self._has_children:
            if self.children[index].status != RUNNING:
                claim_run(self.children[index])
            self._log_member_points(index, points)
            self._log_mean_curve()
        elif self.run:
            self.run.log_points(points)

    def _log_member_points(self, index: int, points: list[Point]) -> None:
        """The parent gets each member's loss too, since the mean is undetermined until the last member has begun."""
        assert self.run
        child = self.children[index]
        child.log_points(points)
        logged_epochs = child.get_curve(f"{CURVE_PREFIX}epoch")
        name = f"valid_loss {self._format_label(index)}"
        losses = []
        for point in points:
            time = logged_epochs[point["step"]].timestamp / 1000
            self._curves[index].points[point["step"]] = point | {"seconds": max(0, time - child.start_time)}
            losses.append(CurveValue(name, point["step"], point.get("valid_loss"), time))
        self.run.log_curve_values(losses, MEMBER_CURVE_PREFIX)

    def _log_mean_curve(self) -> None:
        """A point is dated by the members' mean time to reach it, so the curve compares with a lone run's."""
        assert self.run
        points = compute_mean_curve(self._curves)
        for point in points:
            point["time"] = self.run.start_time + point.pop("seconds")
        self.run.log_points(points)

    def finish_child(self, event: ChildFinishEvent) -> None:
        """The parent's cost is the sum over members and refits. A refit has no child run."""
        self._cost.update(event.cost)
        self._device = event.device
        if self.run and event.member and event.index in self.children:
            self.children[event.index].update(metrics=event.cost, default_tags={"device": event.device})
            self._complete_member(event.index, event.member, event.time)
            self._log_mean_curve()

    def _complete_member(self, index: int, member: Member, end_time: float | None = None) -> None:
        assert member.outcome
        run = self._open_member(index)
        self._curves[index] = MemberCurve(kept_step=member.outcome.best_step)
        self._log_member_points(index, member.curve)
        # Under their plain names, a member's scores would rank it among the experiments.
        metrics = {
            f"member_{name}" if name.startswith(SCORE_PREFIXES) else name: value
            for name, value in _summarize_member(member).items()
        }
        tags = {"stop_reason": member.outcome.stop_reason, "precision": member.precision}
        run.update(metrics=metrics, default_tags=tags)
        self._set_description(run, format_explanation(member.outcome.explanation))
        run.set_status(FINISHED, end_time)

    def abort(self, event: AbortEvent) -> None:
        if self.run:
            self.run.update(default_tags={"device": self._device})
        super().abort(event)

    def complete(self, end_time: float | None = None) -> None:
        directory = self.paths.find_model_directory(self.name)
        self.record = Record.load(directory)
        fingerprint = hash_record(directory)
        if not self.run:
            self.open_run(self._start_time, fingerprint)
        run = self.run
        assert run
        if self.is_blend:
            parts = {name: hash_record(get_part_directory(directory, name))[:8] for name in self.record.weights}
            run.update(tags={PARTS_TAG: json.dumps(parts)})
        else:
            self._log_training(run)
            run.log_artifacts([directory / SUMMARY_FILE], None)
        run.update(default_tags={"valid_is_of": self.record.valid_is_of})
        self._set_description(run, _describe_training(self.record))
        log_model(run, directory, self.record)
        if "evaluation" in self.parts:
            self._log_evaluation(run)
            attach_figures(run, self.record, self.paths)
        if "submission" in self.parts:
            run.log_artifacts([self.paths.get_submission_file(self.name)], "submission")
        run.update(tags={RECORD_TAG: fingerprint})
        run.set_status(FINISHED, end_time)

    def _log_training(self, run: TrackedRun) -> None:
        members = self.record.members
        is_new = RECORD_TAG not in run.tags
        if self._has_children:
            for index, member in enumerate(members):
                is_finished = index in self.children and self.children[index].status == FINISHED
                if not is_finished or (is_new and self._curves[index].kept_step is None):
                    self._complete_member(index, member)
            if is_new:
                self._log_mean_curve()
        else:
            run.log_points(members[0].curve if is_new else [])
            run.update(default_tags={"precision": members[0].precision})
        summaries = [_summarize_member(member) for member in members]
        means = {
            name: fmean(summary[name] for summary in summaries)
            for name in summaries[0]
            if all(summary[name] is not None for summary in summaries)
            and not (self._is_scored_later and name.startswith("valid_"))
        }
        if self._has_children:
            means |= {name: round(means[name], 2) for name in STOP_KEYS}
        tags = {"stop_reason": summarize_stops(self.record.outcomes)["stop_reason"], "device": self._device}
        run.update(metrics=means | dict(self._cost) if is_new else {}, default_tags=tags)

    def _set_description(self, run: TrackedRun, summary: str) -> None:
        stage = f"{'blend' if self.is_blend else 'submit'}@{self.name}"
        run.set_description(f"{summary}\n\n{format_reproduction_steps(run.tags, stage)}")

    def _log_evaluation(self, run: TrackedRun) -> None:
        directory = self.paths.get_results_directory(self.name)
        metrics = Metrics.read(directory / METRICS_FILE)
        groups = {"test": metrics.test, "weight": metrics.weights, "valid": metrics.valid}
        if not self._is_scored_later:  # The kept check has given these already, to more digits.
            groups["valid"] = {
                name: score for name, score in metrics.valid.items() if f"valid_{name}" not in run.metrics
            }
        groups |= {f"spread_{split}": scores for split, scores in metrics.spread.items()}
        groups |= {f"ensemble_{split}": scores for split, scores in metrics.ensemble.items()}
        run.update(metrics={f"{group}_{name}": scores[name] for group, scores in groups.items() for name in scores})
        copy_scores_to_model(run)
        run.log_artifacts(sorted(directory.glob("[!.]*")), "evaluation")


def _summarize_member(member: Member) -> JsonObject:
    """Return the scores of the kept weights of `member`, and where it stopped."""
    assert member.outcome
    kept_point = next(point for point in member.curve if point["step"] == member.outcome.best_step)
    summary = {name: value for name, value in kept_point.items() if name.startswith(SCORE_PREFIXES)}
    return summary | {name: getattr(member.outcome, name) for name in STOP_KEYS} | {"temperature": member.temperature}


def _describe_training(record: Record) -> str:
    """Return, as Markdown, how the training of `record` went."""
    if record.kind == "blend":
        parts = ", ".join(f"{escape_markdown(name)} ({weight:.2f})" for name, weight in record.weights.items())
        return f"A blend of {parts}. Each validation row is scored under weights that were fitted without it."
    lines = [format_explanation(outcome.explanation) for outcome in record.outcomes]
    if len(lines) > 1:
        labels = (record.format_member_label(member.seed).capitalize() for member in record.members)
        heading = f"{len(lines)} members, scored out of fold." if record.folds else f"The mean of {len(lines)} members."
        lines = [f"{heading}\n", *map("- {}: {}".format, labels, lines, strict=True)]
    if record.refits:
        lines.append(f"\n{VALID_SENTENCES[BEFORE_REFIT]}")
    return "\n".join(lines)
