"""Record a run of a user's script: its curves, its scores, its files and the events of its stoppers."""

import json
import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from stopwell.core.errors import StopwellError, format_unknown_choice
from stopwell.core.files import write_arrays
from stopwell.evaluation.evidence import RunDetails
from stopwell.evaluation.results import summarize_metrics, summarize_stops
from stopwell.evaluation.run_variance import estimate_check_deviations
from stopwell.evaluation.user_predictions import UserPredictions, read_stopper_predictions, read_user_predictions
from stopwell.metrics.formatting import format_metric
from stopwell.metrics.registry import METRICS, resolve_metric_alias
from stopwell.records.results import Metrics, MetricValues, ScriptSummary
from stopwell.records.run import BEFORE_COOLDOWN, Member
from stopwell.records.scripts import (
    ARTIFACTS_DIRECTORY,
    JOURNAL_FILE,
    MAX_CURVE_POINTS,
    PREDICTIONS_FILE,
    WEIGHTS_FILE,
    JournalEntry,
    ScriptRecord,
    build_curve,
    read_journal,
)
from stopwell.stopping.listeners import TrainingEndEvent
from stopwell.stopping.validation import normalize_metric_name
from stopwell.tracking.script_results import write_results

SPLITS = ("valid", "test")
_encode_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class ScoringOptions:
    """The arguments of `track` that say how a run is scored and compared."""

    metric: str | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.metric is not None:
            self.metric = resolve_metric_alias(str(self.metric))
            if self.metric not in METRICS:
                raise StopwellError(format_unknown_choice("metric", self.metric, METRICS))
        if self.tolerance is not None and not (isinstance(self.tolerance, int | float) and 0 < self.tolerance <= 1):
            raise StopwellError(f"tolerance must be a fraction above 0 and at most 1, got {self.tolerance!r}.")


class ScriptRecorder:
    """The state behind a `Run`, and the `Listener` of its stoppers. Without a `directory`, it writes nothing."""

    def __init__(self, directory: Path | None, scoring: ScoringOptions) -> None:
        self._directory = directory
        self._scoring = scoring
        self._is_open = True
        self._journal_descriptor = None
        if directory:
            self._journal_descriptor = os.open(directory / JOURNAL_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._scored_splits: dict[str, UserPredictions] = {}
        # The rest is about the latest stopper.
        self._checks: list[JournalEntry] = []
        self._step_offset = 0
        """The last step of the stopper before it, from which its own steps count."""
        self._end_event: TrainingEndEvent | None = None
        self._stopper_predictions: UserPredictions | None = None
        self._shipped_scores: dict[str, float] = {}

    @property
    def _has_trained_on_valid(self) -> bool:
        return self._end_event is not None and self._end_event.trained_on_valid

    def write_entry(self, step: float, values: Mapping[str, SupportsFloat], by_stopper: bool = False) -> JournalEntry:
        """Append `values` at `step` to the journal, and return the entry."""
        if not self._is_open:
            raise StopwellError("this run has ended. Log inside its `with` block.")
        try:
            numbers = {
                name: value if type(value) is float else _convert_scalar(value) for name, value in values.items()
            }
            integer_step = int(step)
            if integer_step != step or integer_step < 0 or "seed" in numbers or "step" in numbers:
                raise ValueError
        except TypeError, ValueError, RuntimeError, OverflowError:
            arguments = ", ".join(f"{name}={value!r:.40}" for name, value in values.items())
            raise StopwellError(
                "log() takes an integer step of 0 or more, and one number under each name but seed and step. "
                f"It got step={step!r}, {arguments}."
            ) from None
        entry = JournalEntry(integer_step, round(time.time(), 3), numbers, by_stopper)
        if self._journal_descriptor is not None:
            fields = entry if by_stopper else entry[:-1]  # The journal omits the default.
            os.write(self._journal_descriptor, f"{_encode_json(fields)}\n".encode())
        return entry

    def score_split(
        self,
        split: str,
        ids: ArrayLike | None,
        labels: ArrayLike | None,
        groups: ArrayLike | None,
        classes: ArrayLike | None,
        outputs: Mapping[str, ArrayLike | None],
    ) -> dict[str, float]:
        """Score the rows of `split`, and return their metrics. `outputs` are the model's, by keyword of `Run.score`."""
        if split == "valid" and self._has_trained_on_valid:
            print("The model has trained on the validation rows, so the stopper's scores from before stand.")
            return self._stopper_predictions.values if self._stopper_predictions else {}
        predictions = read_user_predictions(self._scoring.metric, ids, labels, groups, classes, keys=None, **outputs)
        self._scored_splits[split] = predictions
        return predictions.values

    def copy_artifact(self, path: str | os.PathLike[str]) -> None:
        if not self._directory:
            return
        source = Path(path).resolve()
        if not source.exists():
            raise StopwellError(f"{path} does not exist, so it cannot be kept.")
        if self._directory.is_relative_to(source):
            raise StopwellError(f"{path} holds the run itself, so it cannot be kept.")
        destination = self._directory / ARTIFACTS_DIRECTORY / source.name
        destination.parent.mkdir(exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, destination, dirs_exist_ok=True)
        else:
            shutil.copyfile(source, destination)

    def on_train_begin(self) -> None:
        if self._checks:
            self._step_offset = self._checks[-1].step
        self._checks = []

    def on_check(self, point: dict[str, float]) -> None:
        values = {name: value for name, value in point.items() if name not in ("step", "seed")}
        self._checks.append(self.write_entry(self._step_offset + point["step"], values, by_stopper=True))

    def on_train_end(self, event: TrainingEndEvent) -> None:
        if not self._directory:
            return
        self._end_event = event
        write_arrays(self._directory / WEIGHTS_FILE, event.weights)
        has_user_scores = "valid" in self._scored_splits and not event.trained_on_valid
        rows = None if has_user_scores else event.rows()
        metric = self._scoring.metric
        self._stopper_predictions = read_stopper_predictions(rows, event.temperature, metric) if rows else None
        shipped_rows = event.shipped_rows() if event.trained_on_valid and rows else None
        if shipped_rows and np.isfinite(shipped_rows.losses).all():
            shipped_predictions = read_stopper_predictions(shipped_rows, event.temperature, metric)
            self._shipped_scores = shipped_predictions.values if shipped_predictions else {}

    def close(self) -> None:
        self._is_open = False
        if self._journal_descriptor is not None:
            os.close(self._journal_descriptor)

    def finish_run(self, record: ScriptRecord, code_files: dict[str, str], results_directory: Path) -> None:
        """Complete `record`, and write the run's results. `code_files` has the hash of each file of the script."""
        assert self._directory
        all_entries, _ = read_journal(self._directory)
        entries = [entry for entry in all_entries if not entry.by_stopper or entry.step > self._step_offset]
        member = self._build_member(record.settings["seed"], entries)
        final_values = self._select_final_values(entries)
        validation = self._scored_splits.get("valid") or self._stopper_predictions
        metrics = self._build_metrics(final_values)
        record.members = [member]
        record.kept = dict(final_values)
        record.metrics = metrics

        script = ScriptSummary(
            params=record.params, code_hash=str(record.code_hash), files=code_files, seeds={member.seed: metrics}
        )
        script.tolerance = self._scoring.tolerance
        if validation:
            validation.save(self._directory / PREDICTIONS_FILE)
        details = RunDetails(estimate_check_deviations([member]), self._shipped_scores)
        pooled_metrics = write_results(results_directory, script, member, validation, details)
        record.state = "finished"
        if validation:
            metric = validation.validation.task.schema.metric
            seed_note = f", one of {pooled_metrics.seeds} seeds" if pooled_metrics.seeds > 1 else ""
            print(f"{record.experiment}: valid {metric} {format_metric(metric, metrics.valid.get(metric))}{seed_note}")

    def _build_member(self, seed: int, entries: list[JournalEntry]) -> Member:
        member = Member(seed=seed, curve=build_curve(entries, MAX_CURVE_POINTS))
        if event := self._end_event:
            member.outcome = event.outcome
            member.temperature = event.temperature
            member.weights = WEIGHTS_FILE
            # After training on the validation rows, the reported scores are from before the cooldown.
            member.cooldown_epoch = None if event.trained_on_valid else event.cooldown_epoch
        return member

    def _select_final_values(self, entries: list[JournalEntry]) -> dict[str, float]:
        """Return each curve's value that was logged nearest to the check of the restored weights, or else its last."""
        if self._has_trained_on_valid and self._checks:
            # Later validation scores are of a model that has trained on those rows.
            last_check_time = self._checks[-1].time
            entries = [entry for entry in entries if entry.time <= last_check_time or not _has_valid_metric(entry)]
        if best_check := self._find_best_check():
            # The last value of a name is returned, so the preferred entries are sorted to the end.
            entries = sorted(
                entries, key=lambda entry: (entry.by_stopper, -abs(entry.time - best_check.time), entry == best_check)
            )
        return {name: value for entry in entries for name, value in entry.values.items() if name != "epoch"}

    def _find_best_check(self) -> JournalEntry | None:
        if not self._end_event:
            return None
        best_epoch = self._end_event.outcome.best_epoch
        return next((check for check in self._checks if check.values["epoch"] == best_epoch), None)

    def _build_metrics(self, final_values: dict[str, float]) -> Metrics:
        """Return the run's metrics. Those computed from rows take precedence over the `final_values` of the curves."""
        logged_values = {normalize_metric_name(name): value for name, value in final_values.items()}
        scores = {split: _select_split_metrics(logged_values, split) for split in SPLITS}
        if self._stopper_predictions and "valid" not in self._scored_splits:
            row_scores = self._stopper_predictions.values
            # The logged loss is an exception, since it is the one that the stopper monitored.
            scores["valid"] = row_scores | {
                name: value for name, value in scores["valid"].items() if name == "loss" or name not in row_scores
            }
        for split, predictions in self._scored_splits.items():
            scores[split] |= predictions.values
        if not self._end_event:
            return Metrics.model_validate(scores)
        outcome = self._end_event.outcome
        if outcome.unreproduced_value is not None:  # The restored weights scored differently than at their check.
            monitored_metric = normalize_metric_name(str(outcome.monitor)).removeprefix("valid_")
            scores["valid"][monitored_metric] = outcome.best_value
        valid_is_of = BEFORE_COOLDOWN if self._has_trained_on_valid else None
        return Metrics.model_validate(scores | summarize_stops([outcome]) | {"valid_is_of": valid_is_of})


def _select_split_metrics(values: dict[str, float], split: str) -> MetricValues:
    prefix = f"{split}_"
    return summarize_metrics(
        [{name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}]
    )


def _has_valid_metric(entry: JournalEntry) -> bool:
    return any(normalize_metric_name(name).startswith("valid_") for name in entry.values)


def _convert_scalar(value: SupportsFloat) -> float:
    if isinstance(value, str):
        raise TypeError
    return float(value.item() if hasattr(value, "item") else value)
