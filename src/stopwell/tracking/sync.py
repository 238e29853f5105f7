"""`stopwell sync`: make the store hold every model, sweep and run of a script in the project."""

from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from stopwell.core import git, layout
from stopwell.core.errors import StopwellError
from stopwell.core.text import format_count
from stopwell.records.results import METRICS_FILE
from stopwell.records.run import RECORD_FILE, list_trained_names
from stopwell.records.scripts import list_script_runs
from stopwell.records.study_paths import StudyPaths
from stopwell.records.trials import SWEEP_FILE
from stopwell.study.discovery import find_result_directories, is_study
from stopwell.study.locks import compute_md5, read_locked_stages
from stopwell.tracking.server import translate_mlflow_errors


def sync_project(paths: StudyPaths) -> None:
    root = paths.project_root
    if not layout.is_project(root):
        raise StopwellError("there is no project here. Run this in a study's directory, or in a script's repository.")
    with translate_mlflow_errors():
        changed_count, run_count = _sync_runs(root)
    hint = "" if run_count else " There are no models here: `dvc pull` or `dvc repro` makes them."
    runs = format_count(run_count, "run")
    print(f"MLflow holds {runs} of this project; {changed_count or 'none'} needed mending.{hint}")


def _sync_runs(root: Path) -> tuple[int, int]:
    """Return the number of runs that needed a write, and the number of all."""
    from stopwell.tracking.leaderboard_tags import update_leaderboard
    from stopwell.tracking.liveness import mark_abandoned_runs
    from stopwell.tracking.mirrors.base import Mirror
    from stopwell.tracking.mirrors.experiments import ExperimentMirror
    from stopwell.tracking.mirrors.scripts import ScriptMirror
    from stopwell.tracking.mirrors.sweeps import SweepMirror
    from stopwell.tracking.store import Store

    project_paths = StudyPaths(root)
    store = Store(project_paths)
    changes = []

    def complete_mirror(mirror: Mirror) -> None:
        with suppress(Timeout), mirror:  # A script or a sweep that is under way has its own writer.
            mirror.complete()
            changes.append(mirror.is_changed)

    for directory in list_script_runs(project_paths):
        complete_mirror(ScriptMirror(store, directory, wait=False))
    study_directories = find_result_directories(root) if git.find_repository_root(root) else [root]
    for study in study_directories:
        paths = StudyPaths(study)
        if is_study(study):
            for name in list_trained_names(paths):
                complete_mirror(ExperimentMirror.load(store, name, paths, list_current_parts(name, paths)))
        update_leaderboard(store, paths)
    for file in sorted(project_paths.sweeps_directory.glob(f"*/{SWEEP_FILE}")):
        complete_mirror(SweepMirror(store, file.parent, wait=False))
    mark_abandoned_runs(store)
    return sum(changes), len(changes)


def list_current_parts(name: str, paths: StudyPaths) -> list[str]:
    """Return which of "evaluation" and "submission" exist for `name` and belong to its current model."""
    model_directory = paths.find_model_directory(name)
    stage = read_locked_stages(paths.directory).get(f"submit@{name}", {})
    locked_hashes = [dependency.get("md5") for dependency in stage.get("deps", ())]
    is_blend = model_directory != paths.get_model_directory(name)
    if not is_blend and compute_md5((model_directory / RECORD_FILE).read_bytes()) not in locked_hashes:
        return []
    files = {
        "evaluation": paths.get_results_directory(name) / METRICS_FILE,
        "submission": paths.get_submission_file(name),
    }
    return [part for part, file in files.items() if file.exists()]
