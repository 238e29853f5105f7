"""Train an experiment's members and write its run record. The test split decides nothing here."""

import math
import shutil
import time
from pathlib import Path
from typing import cast

from stopwell.core import layout, user_code
from stopwell.core.errors import StopwellError
from stopwell.core.files import read_json, write_arrays, write_bytes, write_text
from stopwell.core.text import format_count
from stopwell.core.yaml_locations import locate_setting_errors
from stopwell.data.rows import Rows
from stopwell.data.side_tables import get_side_table_file
from stopwell.features.factory import copy_encoders, precompute_embeddings
from stopwell.features.profile import build_profile
from stopwell.models import frameworks
from stopwell.records import events
from stopwell.records.placeholders import write_placeholders
from stopwell.records.run import HELD_OUT_FILE, RECORD_FILE, SUMMARY_FILE, Record
from stopwell.records.study_paths import StudyPaths
from stopwell.study.costs import measure_slowdown
from stopwell.study.overlap import is_single_threaded
from stopwell.study.plans import TrainPlan, compute_run_identity
from stopwell.study.schedule import allocate_share
from stopwell.study.training_history import save_history
from stopwell.tracking.client import Tracker
from stopwell.training.augmentation_trial import is_augmentation_worse, remove_augmentation
from stopwell.training.checkpoints import Checkpoints
from stopwell.training.data import TrainingData
from stopwell.training.deadlines import TimeShare
from stopwell.training.members import Job, MemberResult, ProgressEvent
from stopwell.training.progress import Progress
from stopwell.training.run import Observer, TrainingResult, train_experiment
from stopwell.training.settings import Experiment
from stopwell.training.training_index import build_training_index
from stopwell.training.workers.factory import start_workers
from stopwell.training.workers.resources import Resources
from stopwell.training.workers.timeouts import TimeLimitError, call_with_timeout, close_workers_at

AUGMENTATION_CAUSE = "the default augmentation did worse on validation than none"
AUGMENTATION_CHECK_COST = 1.2
"""The time to try no augmentation and then train again, as a multiple of the time of the first training."""


def read_plan(name: str, paths: StudyPaths) -> TrainPlan:
    return cast(TrainPlan, read_json(paths.get_plan_file("train", name)))


def load_experiment(plan: TrainPlan, paths: StudyPaths) -> tuple[Experiment, TrainingData]:
    """Return the experiment of `plan` with the defaults that suit its data, and that data."""
    files = paths.get_train_valid_files(plan["settings"]["dataset"])
    experiment = Experiment.model_validate(plan["settings"]).resolve_defaults(Rows.load(files[0]))
    return experiment, TrainingData.from_files(files, experiment.folds, plan["dataset"]["seed"])


def create_record(name: str, plan: TrainPlan, experiment: Experiment, paths: StudyPaths) -> Record:
    fields = {**compute_run_identity(name, [experiment], paths), **plan, "settings": experiment.model_dump()}
    return Record.create(kind="experiment", **fields)


def list_preloadable_modules(name: str, paths: StudyPaths) -> list[str]:
    """Return the modules that the fork server imports before it runs this stage."""
    plan = read_plan(name, paths)
    measure_slowdown.cache_clear()  # The load may have changed since the previous stage.
    if "time_limit" in plan and not allocate_share(name, plan["time_limit"], paths):
        return []
    return frameworks.list_preloadable_modules(plan["settings"]["framework"])


def run(name: str, paths: StudyPaths) -> None:
    user_code.make_importable(paths.custom_directory)
    plan = read_plan(name, paths)
    # It is no part of the run's identity, so that a member which stopped by itself is reused under another limit.
    time_limit = plan.pop("time_limit", None)
    if time_limit is None:
        _prepare_and_train(name, plan, None, paths)
        return
    try:
        share = allocate_share(name, time_limit, paths)
        if share is None:
            raise TimeLimitError("time_limit leaves it too little time")
        _prepare_and_train(name, plan, share, paths)
    except TimeLimitError as error:
        print(f"{name}: skipped, because {error}.", flush=True)
        shutil.rmtree(paths.get_model_directory(name), ignore_errors=True)
        write_placeholders([paths.get_model_directory(name) / RECORD_FILE])


def _prepare_and_train(name: str, plan: TrainPlan, share: TimeShare | None, paths: StudyPaths) -> None:
    model_directory = paths.get_model_directory(name)
    files = paths.get_train_valid_files(plan["settings"]["dataset"])
    with locate_setting_errors(paths.params_file, "experiments", name):
        experiment, data = load_experiment(plan, paths)
        _copy_user_code(experiment, model_directory, plan["model_code_hash"], paths)
        if share and experiment.encoder:  # Evaluation cannot be skipped, so its embeddings are cached here too.
            all_files = [*files, paths.get_split_file(experiment.dataset, "test")]
            call_with_timeout(share.kill_time, paths.custom_directory, _cache_embeddings, experiment, all_files)
        else:
            precompute_embeddings(experiment.encoder, files)
        copy_encoders([*experiment.encoder, *experiment.network.pretrained_models], model_directory)
        unaugmented = remove_augmentation(experiment)
        has_default_augmentation = experiment != unaugmented and "augment" not in plan["settings"]
        check_augmentation = has_default_augmentation and not experiment.test_augment
        if not _train_model(name, plan, experiment, data, share, paths, check_augmentation):
            print(f"{name}: {AUGMENTATION_CAUSE.capitalize()}, so it trains again without.", flush=True)
            _train_model(name, plan, unaugmented, data, share, paths, check_augmentation=False, is_retry=True)


def _cache_embeddings(experiment: Experiment, split_files: list[Path]) -> None:
    """Download the encoders, and embed the rows of each of `split_files`, which may differ in their arrays."""
    for file in split_files:
        precompute_embeddings(experiment.encoder, [file])


def _train_model(
    name: str,
    plan: TrainPlan,
    experiment: Experiment,
    data: TrainingData,
    share: TimeShare | None,
    paths: StudyPaths,
    check_augmentation: bool,
    is_retry: bool = False,
) -> bool:
    """Train and write the model. With `check_augmentation`, return False instead if augmentation made it worse."""
    record = create_record(name, plan, experiment, paths)
    has_trial = check_augmentation or is_retry
    kill_time = share.kill_time if share else math.inf
    uses_gpu = frameworks.can_use_gpu(experiment.framework)
    is_one_thread = not uses_gpu and is_single_threaded(experiment, paths)
    resources = Resources(threads=1) if is_one_thread else Resources.from_options()
    with (
        Checkpoints(name, record.key, paths, share.time_limit if share else None) as checkpoints,
        Tracker(paths, experiment.member_count) as tracker,
        start_workers(
            data,
            experiment.member_count,
            resources,
            record.libraries,
            paths,
            isolate=math.isfinite(kill_time),
            uses_gpu=uses_gpu,
        ) as workers,
        close_workers_at(kill_time, workers),
    ):
        tracker.send(events.BeginEvent(run=record))
        observer = _StageObserver(record, experiment, tracker, paths.get_model_directory(name))
        start_time = time.time()
        result = train_experiment(experiment, workers, observer, checkpoints, share)
        check_seconds = AUGMENTATION_CHECK_COST * (time.time() - start_time)
        if check_augmentation and share and time.time() + check_seconds > share.deadline:
            check_augmentation = False
            result.members[0].member.is_cut_short = True
        if check_augmentation and is_augmentation_worse(experiment, result.members[0], workers):
            tracker.send(events.AbortEvent(cause=f"{AUGMENTATION_CAUSE}.", is_resumable=False))
            checkpoints.keep = True  # If the second run is killed, this one need not be repeated.
            return False
        _write_model(record, result, data, paths)
        if share:
            # A trial of the default augmentation leaves no checkpoint, so it would have to be repeated.
            is_complete = not record.is_cut_short and not has_trial
            save_history(record, result.prediction_seconds, is_complete, paths)
        tracker.send_after_stage(events.EndEvent())
    return True


def _write_model(record: Record, result: TrainingResult, data: TrainingData, paths: StudyPaths) -> None:
    """Complete `record`, and write it with all of the model but the weights, which the observer has written."""
    model_directory = paths.get_model_directory(record.experiment)
    final_members = result.refits or result.members
    _write_features(model_directory, final_members)
    write_text(model_directory / SUMMARY_FILE, final_members[0].summary)
    validation_arrays = {f"seed-{index}": scores for index, scores in enumerate(result.validation_scores)}
    folds = data.validation_folds
    if folds is not None:
        validation_arrays["folds"] = folds + 1
    write_arrays(model_directory / HELD_OUT_FILE, validation_arrays)
    train_rows = Rows.load(paths.get_split_file(record.dataset_name, "train"))
    source_directory = paths.get_source_file(record.dataset_name, "train").parent
    for index in range(len(train_rows.schema.joins)):
        shutil.copyfile(get_side_table_file(source_directory, index), get_side_table_file(model_directory, index))
    record.profile = build_profile(train_rows.inputs, train_rows.schema.columns)
    record.offsets = data.fit_offsets(result.validation_scores)
    record.members = [member_result.member for member_result in result.members]
    record.refits = [member_result.member for member_result in result.refits]
    build_training_index(record.dataset_name, paths).save(model_directory)
    record.write(model_directory / RECORD_FILE)  # It is written last, so a directory with a record is complete.


def _write_features(model_directory: Path, results: list[MemberResult]) -> None:
    """Write each distinct preprocessing once. That of the first member goes into `model_directory` itself."""
    for index, result in enumerate(results):
        first_index = next(other_index for other_index, other in enumerate(results) if other.files == result.files)
        result.member.features = f"features-{first_index}" if first_index else ""
        if index == first_index:
            for name, content in result.files.items():
                write_bytes(model_directory / result.member.features / name, content)


def _copy_user_code(
    experiment: Experiment, model_directory: Path, expected_hash: str | None, paths: StudyPaths
) -> None:
    code_directory = model_directory / layout.CUSTOM
    shutil.rmtree(code_directory, ignore_errors=True)
    for file in user_code.list_model_files(experiment.model_code, paths.custom_directory):
        write_bytes(code_directory / file.relative_to(paths.custom_directory), file.read_bytes())
    if user_code.hash_model_files(experiment.model_code, code_directory) != expected_hash:
        raise StopwellError(f"a file in {layout.CUSTOM}/ changed after this run began. Run it again.")


class _StageObserver(Observer):
    """Prints progress, sends events to MLflow, and writes the weights that will predict."""

    def __init__(self, record: Record, experiment: Experiment, tracker: Tracker, model_directory: Path) -> None:
        self.record = record
        self.experiment = experiment
        self.tracker = tracker
        self.model_directory = model_directory
        self.progress = Progress()

    def _format_label(self, job: Job) -> str:
        member_label = self.record.format_member_label(job.seed, refit=bool(job.epochs))
        return f"{self.record.experiment}, {member_label}" if member_label else self.record.experiment

    def on_member_start(self, job: Job) -> None:
        if not job.epochs:
            self.tracker.send(events.ChildStartEvent(index=job.index))

    def on_progress(self, job: Job, report: ProgressEvent) -> None:
        self.progress.show_status(self._format_label(job), report.status)
        self.tracker.send_point(job.index, None if job.epochs else report.point)

    def on_member_end(self, job: Job, trained: MemberResult) -> None:
        member = trained.member
        self.tracker.send(
            events.ChildFinishEvent(index=job.index, cost=trained.cost, device=trained.device, member=member)
        )
        if member.outcome:
            message = member.outcome.explanation
        else:
            length = format_count(round(member.epochs or 0, 2), self.experiment.network.EPOCH_UNIT)
            message = f"Trained again on all {member.rows or 0:,} train and valid rows, for {length}."
        self.progress.show_result(self._format_label(job), message)
        if job.epochs or not self.experiment.refit:
            member.weights = f"weights-{job.index % self.experiment.member_count}.safetensors"
            write_arrays(self.model_directory / member.weights, trained.weights)
            if trained.scored_weights:
                member.scored_weights = f"scored-{job.index}.safetensors"
                write_arrays(self.model_directory / member.scored_weights, trained.scored_weights)
