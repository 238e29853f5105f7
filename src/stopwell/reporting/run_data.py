"""All that a report knows of one run: its committed results and, where this machine has them, its rows and record.

Git holds no row, so a clone has only the aggregates. A local file counts only if it agrees with those.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from stopwell.comparison.format2_rows import load_sample
from stopwell.core.errors import StopwellError
from stopwell.core.files import JsonObject, read_arrays, read_json
from stopwell.core.text import format_list
from stopwell.data.rows import Rows
from stopwell.evaluation.scoring import Evaluator
from stopwell.evaluation.user_predictions import UserPredictions
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.records.formats import migrate_record
from stopwell.records.results import CONFUSION_FILE, ExperimentResult, MetricValues
from stopwell.records.run import Record
from stopwell.records.sample_submission import SourceDetails
from stopwell.records.scripts import PREDICTIONS_FILE, ScriptRecord, find_seed_runs
from stopwell.records.study_paths import StudyPaths
from stopwell.reporting.confusion import ConfusionMatrix
from stopwell.reporting.history import TrainingHistory, read_record_history, read_result_history, read_script_history
from stopwell.tasks import Task
from stopwell.tasks.multilabel import NO_LABELS

RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class DatasetRows:
    evaluator: Evaluator
    """With the validation rows that the leaderboard ranks by."""
    test: Rows
    training_labels: np.ndarray
    """Those of train and valid."""
    notes: list[str]

    @classmethod
    def load(cls, name: str, out_of_fold: bool, paths: StudyPaths) -> Self | None:
        """Return None if this machine lacks the splits of the dataset `name`."""
        if not all(path.exists() for path in (*paths.get_train_valid_files(name), paths.get_split_file(name, "test"))):
            return None
        details = paths.get_source_details_file(name)
        return cls(
            Evaluator.load(name, paths, out_of_fold),
            Rows.load(paths.get_split_file(name, "test")),
            Rows.load(*paths.get_train_valid_files(name), inputs=False).labels,
            SourceDetails.read(details).notes if details.exists() else [],
        )


@dataclass(frozen=True)
class ScoredRows:
    """One model's predictions for validation rows."""

    predictions: ValidationPredictions
    names: np.ndarray | None
    """What identifies each row to the user, if that is known."""
    description: str = "validation rows"
    has_probabilities: bool = True
    is_complete: bool = True
    """Whether these are all the predictions behind the run's score."""

    @property
    def task(self) -> Task:
        return self.predictions.task

    @property
    def labels(self) -> np.ndarray:
        return self.predictions.labels

    @property
    def scores(self) -> np.ndarray:
        return self.predictions.members[0][0]

    @property
    def decisions(self) -> np.ndarray:
        return self.predictions.members[0][1]


@dataclass(frozen=True)
class RunData:
    result: ExperimentResult
    history: TrainingHistory
    record: Record | None = None
    """That of an experiment or a blend."""
    rows: ScoredRows | None = None
    test_decisions: np.ndarray | None = None
    confusion: ConfusionMatrix | None = None
    """From `rows`, or else as committed."""
    missing: list[str] = field(default_factory=list)
    """Sentences on what this machine lacks, and on what the report omits for that."""

    @property
    def name(self) -> str:
        return self.result.name


def read_summary(dataset: str, paths: StudyPaths) -> JsonObject | None:
    path = paths.get_summary_file(dataset)
    return migrate_record("summary", read_json(path)) if path.exists() else None


def get_row_names(rows: Rows) -> np.ndarray:
    """Return the ids of `rows`, or else their numbers in the source, from 1."""
    if rows.ids is not None:
        return rows.ids
    return 1 + (np.arange(len(rows)) if rows.source_indices is None else rows.source_indices)


def _is_close(first: float | None, second: float | None) -> bool:
    if first is None or second is None or not math.isfinite(first + second):
        return True
    return math.isclose(first, second, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)


def _load_record(result: ExperimentResult, paths: StudyPaths) -> Record | None:
    """Return the local record if it is that of `result`, which after a change of branch it is not."""
    try:
        record = Record.load(paths.find_model_directory(result.name))
    except StopwellError:
        return None
    local_losses = [point.get("valid_loss") for member in record.members for point in member.curve]
    losses = [float(row.get("valid_loss") or "nan") for row in result.curves]
    weights = {name: weight for name, weight in result.metrics.weights.items() if weight}
    is_same = len(losses) == len(local_losses) and all(map(_is_close, losses, local_losses, strict=True))
    return record if is_same and weights == record.weights else None


def _load_predictions(name: str, dataset: DatasetRows, scores: MetricValues) -> tuple[ScoredRows, np.ndarray] | None:
    """Return the validation rows and the test decisions of `name`, if they reproduce the loss in `scores`."""
    path = dataset.evaluator.paths.find_predictions_file(name)
    if not path.exists():
        return None
    arrays = read_arrays(path)[0]
    evaluator = dataset.evaluator
    valid = evaluator.valid
    prediction = evaluator.select_valid_rows(arrays["valid"]), evaluator.select_valid_rows(arrays["valid_decided"])
    expected_shape = evaluator.task.predict_baseline(valid.labels).shape
    if prediction[0].shape != expected_shape or len(arrays["test"]) != len(dataset.test):
        return None
    with np.errstate(all="ignore"):
        loss = evaluator.task.compute_builtin_metrics(*prediction, valid.labels, set(), valid.weights)["loss"]
    if not _is_close(loss, scores.get("loss")):
        return None
    predictions = ValidationPredictions.from_rows(evaluator.task, [prediction], valid)
    return ScoredRows(predictions, get_row_names(valid)), arrays["test_decided"]


def _load_confusion(result: ExperimentResult, rows: ScoredRows | None, paths: StudyPaths) -> ConfusionMatrix | None:
    if rows:
        return ConfusionMatrix.from_rows(rows.task, rows.decisions, rows.labels) if rows.task.classes else None
    path = paths.get_results_directory(result.name) / CONFUSION_FILE
    if not result.pairing or not path.exists():
        return None
    if result.pairing.meaning.get("task") == "multilabel":
        return ConfusionMatrix.read_csv(path, [*result.pairing.meaning["targets"], NO_LABELS], is_multilabel=True)
    return ConfusionMatrix.read_csv(path, result.pairing.classes, is_multilabel=False)


def load_experiment(
    result: ExperimentResult, scores: MetricValues, dataset: DatasetRows | None, paths: StudyPaths
) -> RunData:
    """Load an experiment or a blend. `scores` are its committed ones on the validation rows of `dataset`."""
    record = _load_record(result, paths)
    predictions = _load_predictions(result.name, dataset, scores) if dataset else None
    rows, test_decisions = predictions or (None, None)
    missing = []
    if rows is None:
        missing.append(
            "Its data or its predictions are missing here, or are not those of its results, so its mistakes, slices, "
            "explanations and calibration are not shown."
        )
    if record is None:
        missing.append(
            "Its model is missing here, or is not that of its results, so its explanations and some marks on its "
            "curves are not shown."
        )
    if missing:
        missing.append("Run `dvc pull`, `dvc checkout` or `dvc repro`.")
    history = read_record_history(record) if record else read_result_history(result)
    return RunData(result, history, record, rows, test_decisions, _load_confusion(result, rows, paths), missing)


def _load_committed_rows(result: ExperimentResult) -> ScoredRows | None:
    """Return the rows that results of format 2 hold, which have no ids."""
    pairing = result.pairing
    predictions = pairing and load_sample(pairing, pairing.positive)
    if not pairing or not predictions:
        return None
    description = "validation rows" if len(predictions) == pairing.rows else "sampled validation rows"
    if len(predictions.members) > 1:
        description += " of its first seed"
    is_complete = len(predictions) == pairing.rows and len(predictions.members) == 1
    return ScoredRows(predictions, None, description, pairing.has_probabilities, is_complete)


def load_script(result: ExperimentResult, paths: StudyPaths) -> RunData:
    """Load a tracked script. Its rows are those of the first seed that has a local run."""
    assert result.script
    seeds = result.script.seeds
    directories = find_seed_runs(result.name, result.script, paths)
    members = {seed: member for seed, path in directories.items() for member in ScriptRecord.load(path).members}
    rows = None
    for seed, directory in directories.items():
        with suppress(StopwellError):  # The script scored no rows, or the run is of a release that stored none.
            stored = UserPredictions.load(directory / PREDICTIONS_FILE)
            description = "validation rows" if len(seeds) == 1 else f"validation rows of seed {seed}"
            rows = ScoredRows(
                stored.validation, stored.row_names, description, stored.has_probabilities, len(seeds) == 1
            )
            break
    missing = []
    if rows is None and result.pairing:
        rows = _load_committed_rows(result)
        omitted = "the ids of its mistakes" if rows else "its mistakes, slices and calibration"
        missing.append(f"No run in .stopwell/runs here has its rows, and git holds no ids, so {omitted} are not shown.")
    if absent_seeds := [seed for seed, metrics in seeds.items() if metrics.stop_reason and seed not in directories]:
        subject = "it" if len(absent_seeds) == len(seeds) else f"seed {format_list(absent_seeds)}"
        missing.append(f"No run here has the record of {subject}, so the account of its stop may omit a cooldown.")
    if missing:
        missing.append("Run the script here to add that.")
    history = read_script_history(result, members)
    return RunData(result, history, rows=rows, confusion=_load_confusion(result, rows, paths), missing=missing)
