"""The share of `time_limit` that a train stage gets, given the stages that this `dvc repro` has yet to run."""

import time
from dataclasses import replace

from stopwell.core.files import read_json
from stopwell.core.system_resources import count_cores
from stopwell.data.rows import Rows
from stopwell.records.formats import migrate_record
from stopwell.records.run import RECORD_FILE, is_trained
from stopwell.records.study_paths import StudyPaths
from stopwell.study import costs
from stopwell.study.allocation import Demand, allocate_time, build_demands, select_required_experiment
from stopwell.study.clock import get_start_time
from stopwell.study.locks import compute_md5, read_locked_stages
from stopwell.study.training_history import is_restorable, read_history
from stopwell.training.deadlines import TimeShare
from stopwell.training.settings import Blend, Experiment

KILL_MARGIN_FRACTION = 0.03
"""How much of the limit an experiment may overrun its time by, before it is killed."""
MIN_REQUIRED_FRACTION = 0.05
"""The part of the limit that a required experiment gets even if no time is left, so that it learns something."""
EXPLANATION_FRACTION = 0.02
"""The part of the limit that is reserved for the report's explanations."""
TEXT_EMBEDDING_SECONDS_PER_BYTE = 1e-4
MAX_EMBEDDED_BYTES = 500
IMAGE_EMBEDDING_SECONDS = 0.05
"""With the two above, the CPU time of a typical encoder."""


def _load_workload(dataset: str, paths: StudyPaths) -> costs.Workload:
    """Return the size of `dataset` without reading its features, since the fork server calls this too."""
    summary = migrate_record("summary", read_json(paths.get_summary_file(dataset)))
    train_file = paths.get_split_file(dataset, "train")
    train = Rows.load(train_file, inputs=False)
    stored_row_bytes = train_file.stat().st_size / len(train)
    workload = costs.Workload.from_rows(train, summary["valid"]["rows"], summary["test"]["rows"], stored_row_bytes)
    row_seconds = TEXT_EMBEDDING_SECONDS_PER_BYTE * min(stored_row_bytes, MAX_EMBEDDED_BYTES)
    if train.modality.is_visual or "photo" in train.schema.columns.values():
        row_seconds = IMAGE_EMBEDDING_SECONDS
    embedding_seconds = row_seconds * workload.row_count * costs.measure_slowdown() / count_cores()
    return replace(workload, embedding_seconds=embedding_seconds)


def _is_stage_current(stage_name: str, paths: StudyPaths) -> bool:
    """Return whether dvc.lock has the stage `stage_name` with the present plans and outputs of earlier stages."""
    stages = read_locked_stages(paths.directory)
    if stage_name not in stages:
        return False
    hashes = {output["path"]: output.get("md5") for stage in stages.values() for output in stage.get("outs", ())}
    for dependency in stages[stage_name].get("deps", ()):
        file = paths.directory / dependency["path"]
        md5 = hashes.get(dependency["path"]) or (file.is_file() and compute_md5(file.read_bytes()))
        if md5 != dependency.get("md5"):
            return False
    return True


def list_pending_experiments(name: str, names: list[str], paths: StudyPaths) -> list[str]:
    """Return `name`, and those of `names` that DVC will train after it. DVC trains in the order of `names`."""
    is_forced = _is_stage_current(f"train@{name}", paths)
    return [
        other_name
        for other_name in names[names.index(name) :]
        if other_name == name
        or is_forced
        or not _is_stage_current(f"train@{other_name}", paths)
        or not (paths.get_model_directory(other_name) / RECORD_FILE).exists()
    ]


def _estimate_unevaluated_seconds(
    name: str, experiment: Experiment, workloads: dict[str, costs.Workload], paths: StudyPaths
) -> float:
    """Return the time of the stages that remain for the experiment `name`, whose train stage has run."""
    if _is_stage_current(f"evaluate@{name}", paths):
        return 0.0
    seconds = (costs.STAGES_PER_EXPERIMENT - 1) * costs.estimate_stage_seconds()
    if is_trained(paths.get_model_directory(name)):
        seconds += costs.estimate_evaluation_seconds(experiment, workloads[experiment.dataset])
        seconds += read_history(name, paths).prediction_seconds
    return seconds


def _estimate_blends_seconds(
    names: list[str], experiments: dict[str, Experiment], workloads: dict[str, costs.Workload], paths: StudyPaths
) -> float:
    blends = [Blend.model_validate(read_json(paths.get_plan_file("blend", name))["settings"]) for name in names]
    return sum(
        costs.estimate_blend_seconds(workloads[blend.dataset], all(experiments[part].folds for part in blend.of))
        for blend in blends
        if blend.dataset in workloads
    )


def _mark_required(
    demands: dict[str, Demand],
    experiments: dict[str, Experiment],
    pinned_names: list[str | None],
    available_seconds: float,
    paths: StudyPaths,
) -> dict[str, Demand]:
    """Return `demands` with those required that are pinned or restorable, and one for each dataset without a model."""
    marked = dict(demands)
    for name, demand in demands.items():
        if is_restorable(name, paths):
            marked[name] = Demand(0.0, demand.overhead_seconds, costs.SETUP_SECONDS, is_required=True)
        elif name in pinned_names:
            marked[name] = replace(demand, is_required=True)
    for dataset in {experiments[name].dataset for name in demands}:
        names = [name for name, experiment in experiments.items() if experiment.dataset == dataset]
        candidates = {name: marked[name] for name in names if name in marked}
        has_model = any(is_trained(paths.get_model_directory(name)) for name in names if name not in candidates)
        if not has_model and not any(demand.is_required for demand in candidates.values()):
            name = select_required_experiment(candidates, available_seconds)
            marked[name] = replace(marked[name], is_required=True)
    return marked


def allocate_share(name: str, time_limit: float, paths: StudyPaths) -> TimeShare | None:
    """Return the share of `time_limit` of the experiment `name`, which trains now, or None if it must be skipped."""
    study = read_json(paths.get_plan_file("report", "study"))
    experiments = {
        other_name: Experiment.model_validate(read_json(paths.get_plan_file("train", other_name))["settings"])
        for other_name in study["experiments"]
    }
    pending_names = list_pending_experiments(name, study["experiments"], paths)
    # With a single stage as its target, DVC may not have split the other datasets.
    datasets = {experiment.dataset for experiment in experiments.values()}
    workloads = {
        dataset: _load_workload(dataset, paths)
        for dataset in datasets
        if paths.get_summary_file(dataset).exists() and paths.get_split_file(dataset, "train").exists()
    }
    experiments = {key: experiment for key, experiment in experiments.items() if experiment.dataset in workloads}
    pending = {key: experiment for key, experiment in experiments.items() if key in pending_names}
    demands = build_demands(experiments, pending, workloads, is_in_stage=True)

    reserved_seconds = EXPLANATION_FRACTION * time_limit + costs.estimate_report_seconds()
    reserved_seconds += _estimate_blends_seconds(study["blends"], experiments, workloads, paths)
    # These stages run even for a skipped experiment, to write its placeholders.
    reserved_seconds += (costs.STAGES_PER_EXPERIMENT * len(pending) - 1) * costs.estimate_stage_seconds()
    for key in experiments.keys() - pending.keys():
        reserved_seconds += _estimate_unevaluated_seconds(key, experiments[key], workloads, paths)

    now = time.time()
    available_seconds = get_start_time() + time_limit - now - reserved_seconds
    demands = _mark_required(demands, experiments, study["submit"], available_seconds, paths)
    allocation = allocate_time(name, demands, available_seconds)
    if allocation is None:
        return None
    seconds = max(allocation.seconds, MIN_REQUIRED_FRACTION * time_limit if demands[name].is_required else 0)
    workload = workloads[experiments[name].dataset]
    kill_time = now + allocation.timeout_seconds + KILL_MARGIN_FRACTION * time_limit
    return TimeShare(time_limit, now + seconds, kill_time, workload.test_row_count, workload.train_row_count)
