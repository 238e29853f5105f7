"""Reload an experiment's model, run it on the raw test rows, and write its results."""

from collections.abc import Mapping

import numpy as np

from stopwell.core import user_code
from stopwell.core.files import read_arrays
from stopwell.data.rows import Rows
from stopwell.evaluation.evidence import RunDetails, select_shipped_rows
from stopwell.evaluation.results import summarize_stops, write_curves
from stopwell.evaluation.run_variance import estimate_check_deviations
from stopwell.evaluation.scoring import Evaluator
from stopwell.inference.model import EnsemblePredictor, Model
from stopwell.inference.verification import verify_stored_model
from stopwell.models import frameworks
from stopwell.records.events import SyncEvent
from stopwell.records.placeholders import list_evaluation_files, write_placeholders
from stopwell.records.results import CURVES_FILE
from stopwell.records.run import HELD_OUT_FILE, Record, is_skipped
from stopwell.records.study_paths import StudyPaths
from stopwell.tracking.client import Tracker


def list_preloadable_modules(name: str, paths: StudyPaths) -> list[str]:
    """Return the modules that the fork server imports before it runs this stage."""
    framework = Record.load(paths.get_model_directory(name)).settings["framework"]
    return ["scipy.special", *frameworks.list_preloadable_modules(framework)]


def _collect_run_details(
    predictor: EnsemblePredictor, evaluator: Evaluator, valid_scores: list[np.ndarray]
) -> list[RunDetails]:
    """Return each seed's variance between checks and, if it trained on after it was scored, what it scores now."""
    record = predictor.record
    deviations = [estimate_check_deviations(seed) for seed in predictor.experiment.group_by_seed(record.members)]
    if not record.valid_is_of:
        return [RunDetails(seed_deviations) for seed_deviations in deviations]
    indices = select_shipped_rows(len(evaluator.valid))
    rows = evaluator.valid.take(indices)
    if predictor.experiment.network.IS_TRAINED:
        seed_scores = predictor.predict_seed_scores(rows.inputs)
    else:
        seed_scores = [scores[indices] for scores in valid_scores]
    shipped_scores = [
        evaluator.task.compute_metrics(scores, rows.labels, record.offsets, weights=rows.weights)
        for scores in seed_scores
    ]
    return [RunDetails(*seed) for seed in zip(deviations, shipped_scores, strict=True)]


def run(name: str, paths: StudyPaths) -> None:
    user_code.make_importable(paths.custom_directory)
    model_directory = paths.get_model_directory(name)
    if is_skipped(model_directory):
        results_directory = paths.get_results_directory(name)
        files = list_evaluation_files(paths.get_predictions_file(name), results_directory)
        write_placeholders([*files, results_directory / CURVES_FILE])
        return
    with Tracker(paths) as tracker:
        verify_stored_model(model_directory)
        (predictor,) = Model(model_directory).parts
        record = predictor.record
        experiment = predictor.experiment
        validation_arrays, _ = read_arrays(model_directory / HELD_OUT_FILE)
        evaluator = Evaluator.load(experiment.dataset, paths, out_of_fold=bool(experiment.folds))
        test = Rows.load(paths.get_split_file(experiment.dataset, "test"))
        predictor.features[""].cache_embeddings(test.inputs)
        valid_scores = [validation_arrays[f"seed-{index}"] for index in range(experiment.seeds)]
        stops: Mapping[str, object] = summarize_stops(record.outcomes) if experiment.network.IS_TRAINED else {}
        evaluator.write_results(
            name,
            paths.get_predictions_file(name),
            valid_scores,
            predictor.predict_seed_scores(test.inputs),
            record.offsets,
            {**stops, "valid_is_of": record.valid_is_of, "is_cut_short": record.is_cut_short},
            monitor=experiment.stopping.monitor,
            folds=validation_arrays.get("folds"),
            run_details=_collect_run_details(predictor, evaluator, valid_scores),
        )
        write_curves(paths.get_results_directory(name), record.members)
        tracker.send_after_stage(SyncEvent(experiment=name, parts=["evaluation"]))
