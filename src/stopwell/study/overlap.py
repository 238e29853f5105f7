"""Which experiments of a `dvc repro` may train on idle cores before DVC reaches their stages."""

from stopwell.core.files import read_json
from stopwell.core.system_resources import count_cores
from stopwell.data.modalities import get_modality
from stopwell.data.rows import Rows
from stopwell.models import frameworks
from stopwell.records.study_paths import StudyPaths
from stopwell.study.schedule import list_pending_experiments
from stopwell.training.settings import Experiment
from stopwell.training.workers.resources import Resources

MAX_SINGLE_THREADED_BYTES = 32 << 20
"""A member that trains on fewer bytes gains less from a second thread than another member gains from that core."""


def is_single_threaded(experiment: Experiment, paths: StudyPaths) -> bool:
    """Return whether each member of `experiment` gets one thread by default, however many cores there are."""
    if experiment.member_count == 1 or experiment.encoder or Resources.from_options() != Resources():
        return False
    files = paths.get_train_valid_files(experiment.dataset)
    is_small = sum(file.stat().st_size for file in files) <= MAX_SINGLE_THREADED_BYTES
    return is_small and not get_modality(Rows.load(files[1], inputs=False).schema).is_visual


def list_overlapping_experiments(name: str, paths: StudyPaths) -> dict[str, Experiment]:
    """Return pending experiments after `name` that can train beside it, as many as give every core a member.

    The user's code may have side effects, and a limit on time assumes that the clock runs for one experiment alone.
    """
    experiments: dict[str, Experiment] = {}
    study = read_json(paths.get_plan_file("report", "study"))
    for other_name in list_pending_experiments(name, study["experiments"], paths)[1:]:
        if sum(experiment.member_count for experiment in experiments.values()) >= count_cores():
            break
        plan = read_json(paths.get_plan_file("train", other_name))
        experiment = Experiment.model_validate(plan["settings"])
        has_clock = "time_limit" in plan or experiment.stopping.max_minutes
        if has_clock or plan["custom_code_hash"] or not frameworks.list_preloadable_modules(experiment.framework):
            continue
        if is_single_threaded(experiment, paths) and not frameworks.can_use_gpu(experiment.framework):
            experiments[other_name] = experiment
    return experiments
