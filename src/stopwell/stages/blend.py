"""Fit a blend's weights to its parts' validation predictions, and write its model, results and submission."""

import shutil

import numpy as np

from stopwell.core import user_code
from stopwell.core.files import hash_files, read_arrays, read_json
from stopwell.data.forecasting.panel import Panel
from stopwell.evaluation.blending import BlendWeights, cross_fit_blend
from stopwell.evaluation.evidence import combine_run_details
from stopwell.evaluation.scoring import Evaluator
from stopwell.evaluation.submission import write_submission
from stopwell.evaluation.validation_predictions import ValidationPredictions
from stopwell.records.pairing import Pairing
from stopwell.records.placeholders import list_evaluation_files, write_placeholders
from stopwell.records.results import PAIRING_FILE, hash_results
from stopwell.records.run import HELD_OUT_FILE, RECORD_FILE, Record, get_part_directory, is_skipped
from stopwell.records.study_paths import StudyPaths
from stopwell.training.settings import Blend


def run(name: str, paths: StudyPaths) -> None:
    user_code.make_importable(paths.custom_directory)
    blend = Blend.model_validate(read_json(paths.get_plan_file("blend", name))["settings"])
    parts = [part for part in blend.of if not is_skipped(paths.get_model_directory(part))]
    if not parts:
        files = list_evaluation_files(paths.get_blend_predictions_file(name), paths.get_results_directory(name))
        write_placeholders([*files, paths.get_blend_directory(name) / RECORD_FILE, paths.get_submission_file(name)])
        print(f"{name}: skipped, like all of its parts.")
        return
    part_records = {part: Record.load(paths.get_model_directory(part)) for part in parts}
    part_arrays = [read_arrays(paths.get_predictions_file(part))[0] for part in parts]
    evaluator = Evaluator.load(blend.dataset, paths, all(record.folds for record in part_records.values()))
    members = [
        (evaluator.select_valid_rows(arrays["valid"]), evaluator.select_valid_rows(arrays["valid_decided"]))
        for arrays in part_arrays
    ]
    predictions = ValidationPredictions.from_rows(evaluator.task, members, evaluator.valid)
    mix = BlendWeights.fit(predictions)
    valid_scores = cross_fit_blend(predictions)
    test_scores = mix.blend_scores(evaluator.task, [arrays["test"] for arrays in part_arrays])
    weights = dict(zip(parts, mix.weights, strict=True))

    record = _create_record(name, blend, part_records, weights, paths)
    record.offsets = evaluator.fit_offsets(valid_scores)
    record.temperature = mix.temperature
    _write_model(record, paths)
    print(f"{name}: weights", ", ".join(f"{part} {weight:.2f}" for part, weight in weights.items()))

    valid_is_of = min(filter(None, (part_records[part].valid_is_of for part in record.weights)), default=None)
    pairings = [Pairing.read(paths.get_results_directory(part) / PAIRING_FILE) for part in record.weights]
    evaluator.write_results(
        name,
        paths.get_blend_predictions_file(name),
        [valid_scores],
        [test_scores],
        record.offsets,
        {"weights": weights, "valid_is_of": valid_is_of},
        folds=_get_backtest_windows(evaluator),
        run_details=[combine_run_details(pairings, list(record.weights.values()))],
        sources={part: hash_results(paths.get_results_directory(part)) for part in blend.of},
    )
    write_submission(name, blend.dataset, paths.get_blend_predictions_file(name), paths)


def _get_backtest_windows(evaluator: Evaluator) -> np.ndarray | None:
    """Return the window of each validation row, from 1, if there are several. A verdict must hold across them."""
    valid = evaluator.valid
    panel = Panel.from_schema(valid.schema)
    if panel is None or valid.times is None or len(valid) == evaluator.split_row_count:
        return None
    return (panel.assign_windows(valid.times) + 1).astype(np.int32)


def _create_record(
    name: str, blend: Blend, part_records: dict[str, Record], weights: dict[str, float], paths: StudyPaths
) -> Record:
    """Return the blend's record, without the parts whose weight is 0."""
    nonzero_weights = {part: weight for part, weight in weights.items() if weight}
    first_record = next(iter(part_records.values()))
    libraries: dict[str, str] = {}
    for part in nonzero_weights:
        libraries |= part_records[part].libraries
    record = Record.create(
        kind="blend",
        experiment=name,
        settings=blend.model_dump(),
        dataset=first_record.dataset,
        data_hash=first_record.data_hash,
        code_hash=read_json(paths.get_code_plan_file("blend"))["code_hash"],
        parts_hash=hash_files(paths.get_model_directory(part) / RECORD_FILE for part in blend.of),
        libraries=libraries,
    )
    record.weights = nonzero_weights
    return record


def _write_model(record: Record, paths: StudyPaths) -> None:
    """Write `record` with a copy of each part's model, so that the blend predicts on its own."""
    blend_directory = paths.get_blend_directory(record.experiment)
    for part in record.weights:
        shutil.copytree(
            paths.get_model_directory(part),
            get_part_directory(blend_directory, part),
            ignore=shutil.ignore_patterns(HELD_OUT_FILE),
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
    record.write(blend_directory / RECORD_FILE)
